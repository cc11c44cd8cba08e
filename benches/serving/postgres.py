"""A tuned and durable PostgreSQL server, and an event store on it that pgbench drives."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from measure import ROOT
from replay import CORES
from streaming.programs import output

SETTINGS = "shared_buffers=1GB wal_buffers=64MB max_wal_size=8GB checkpoint_timeout=30min jit=off"
OPEN_STREAMS = 1_000
STREAM_LENGTH = 7

TABLES = """
SET client_min_messages = warning;
DROP TABLE IF EXISTS events, outbox;
CREATE TABLE events (
    seq bigserial PRIMARY KEY, stream bigint NOT NULL, version int NOT NULL, event_id uuid NOT NULL,
    event_type text NOT NULL, occurred_at timestamptz NOT NULL, payload text NOT NULL, UNIQUE (stream, version)
);
CREATE TABLE outbox (seq bigint PRIMARY KEY, stream bigint NOT NULL, payload text NOT NULL);
CHECKPOINT"""

# A client has streams of its own, so no transaction waits for a lock or fails. It takes :open of them in turn
# until they have :length events. Two round trips are the fewest that let a client decide after it has loaded.
COMMAND = r"""
\set stream :client_id * 1000000000 + :turn / (:open * :length) * :open + :turn % :open
\set version :turn / :open % :length + 1
\set turn :turn + 1
\startpipeline
BEGIN;
SELECT version, event_type, payload FROM events WHERE stream = :stream ORDER BY version;
\endpipeline
\startpipeline
WITH event AS (
    INSERT INTO events (stream, version, event_id, event_type, occurred_at, payload)
    VALUES (:stream, :version, gen_random_uuid(), 'ItemAdded', now(), '{"sku": "S1234", "qty": 2, "price_cents": 1999}')
    RETURNING seq, stream, payload
)
INSERT INTO outbox SELECT * FROM event;
COMMIT;
\endpipeline
"""


@dataclass(frozen=True)
class Postgres:
    folder: Path
    url: str

    def sql(self, statements: str) -> str:
        return output([self.folder / "bin/psql", "-XAtq", "--command", statements, self.url])

    def commands_per_second(self, connections: int, seconds: int) -> float:
        self.sql(TABLES)
        script = self.folder / "command.sql"
        script.write_text(COMMAND)
        variables = [f"-Dopen={OPEN_STREAMS // connections}", f"-Dlength={STREAM_LENGTH}", "-Dturn=0"]
        pace = [f"--client={connections}", f"--jobs={CORES}", f"--time={seconds}"]
        pgbench = [self.folder / "bin/pgbench", "--no-vacuum", "--protocol=prepared", "--file", script]
        printed = output([*pgbench, *variables, *pace, f"{self.url}?sslmode=disable"])

        [done] = re.findall(r"actually processed: (\d+)", printed)
        stored = self.sql("SELECT (SELECT count(*) FROM events), (SELECT count(*) FROM outbox)")
        if stored != f"{done}|{done}":
            raise SystemExit(f"pgbench made {done} transactions, but the events and outbox rows number {stored}")
        [rate] = re.findall(r"tps = ([\d.]+)", printed)
        return float(rate)


@contextmanager
def private_postgres(parent: Path) -> Iterator[Postgres]:
    script = ROOT / "scripts/postgres"
    with tempfile.TemporaryDirectory(prefix="postgres-", dir=parent) as name:
        folder = Path(name)
        # The server may run as another user.
        folder.chmod(0o711)
        try:
            output([script, "start", folder], {"FOLDLINE_POSTGRES_SETTINGS": SETTINGS, **os.environ})
            [url] = re.findall(r"^FOLDLINE_POSTGRES=(.*)", (folder / "env").read_text(), re.MULTILINE)
            yield Postgres(folder, url)
        finally:
            output([script, "stop", folder])
