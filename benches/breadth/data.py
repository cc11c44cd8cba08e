"""Seeded archives. Each value is a hash of its event's number, so a duplicate is an exact copy."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from breadth import avro

# So many aggregates take turns at a time.
OPEN = 20_000
EVENTS_IN_A_FILE = 250_000

MACROS = """
SET enable_progress_bar = false;
CREATE MACRO draw(i, salt, n) AS CAST(hash(i * 1024 + salt) % CAST(n AS UBIGINT) AS BIGINT);
CREATE MACRO pick(i, salt, choices) AS choices[1 + draw(i, salt, len(choices))];
CREATE MACRO money(cents) AS CAST(cents * 0.01 AS DECIMAL(18, 2));
"""

# One event in a hundred comes twice, and one in fifty is late by up to three turns of its aggregate.
DELIVERIES = """
CREATE TABLE deliveries AS SELECT i FROM (
    SELECT i, i + if(draw(i, 1000, 50) = 0, draw(i, 1001, 3 * {open}), 0) AS position FROM range({size}) AS t(i)
    UNION ALL
    SELECT i, i + draw(i, 1002, 3 * {open}) FROM range({size}) AS t(i) WHERE draw(i, 1003, 100) = 0 OR i = 0
) ORDER BY position, i"""

# Each turn takes the open aggregates in another order. 7919 is a prime.
EVENTS = """
SELECT CAST(CAST(md5(CAST(i AS TEXT)) AS UUID) AS TEXT) AS event_id,
    '{name}-' || a * 2654435761 % 4294967296 AS aggregate_id, version, {event_type} AS event_type,
    TIMESTAMP '2026-01-01' + to_milliseconds(i * 250) AS occurred_at, {payload}
FROM (
    SELECT i, i // {open} % {length} + 1 AS version,
        i // ({open} * {length}) * {open} + (i * 7919 + draw(i // {open}, 1004, {open})) % {open} AS a, {size} AS size
    FROM deliveries WHERE rowid >= {start} AND rowid < {end}
)"""

OPTIONS = {"parquet": "FORMAT parquet, COMPRESSION zstd", "json": "FORMAT json", "csv": "FORMAT csv"}


@dataclass(frozen=True)
class Archive:
    """The SQL reads the event's number `i`, its aggregate's number `a`, its `version`, and the archive's `size`."""

    name: str
    # The events of each aggregate.
    length: int
    event_type: str
    payload: str
    format: str = "parquet"
    # Queries for reference tables, which may read `events` and have `{size}`.
    references: dict[str, str] = field(default_factory=dict)

    def folder(self, parent: Path, size: int) -> Path:
        return parent / f"{self.name}-{self.format}-{size}"

    def make(self, parent: Path, size: int) -> Path:
        """The folder with `events/` and a Parquet file for each reference table."""
        folder, unfinished = self.folder(parent, size), parent / "unfinished"
        if folder.exists():
            return folder
        shutil.rmtree(unfinished, ignore_errors=True)
        (unfinished / "events").mkdir(parents=True)
        shape = {**vars(self), "size": size, "open": max(1, min(OPEN, size // self.length // 4))}
        with duckdb.connect(config={"temp_directory": str(parent / "spill")}) as database:
            database.execute(MACROS)
            database.execute(DELIVERIES.format_map(shape))
            [(count,)] = database.sql("SELECT count(*) FROM deliveries").fetchall()
            files = 2 * (1 + size // (2 * EVENTS_IN_A_FILE))
            for part in range(files):
                events = EVENTS.format(start=count * part // files, end=count * (part + 1) // files, **shape)
                file = unfinished / f"events/{part:03}.{self.format}"
                if self.format == "avro":
                    avro.write(database.sql(events), file)
                else:
                    database.execute(f"COPY ({events}) TO '{file}' ({OPTIONS[self.format]})")
            for name, query in self.references.items():
                database.execute(f"CREATE OR REPLACE VIEW events AS FROM '{unfinished}/events/*.{self.format}'")
                database.execute(
                    f"COPY ({query.format(size=size)}) TO '{unfinished}/{name}.parquet' ({OPTIONS['parquet']})"
                )
        return unfinished.rename(folder)
