"""Event logs that start empty, the loads on them, and the check of every load."""

import json
import os
import subprocess
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure import FOLDLINE, ROOT
from streaming.broker import private_broker
from streaming.engine import quoted

from serving.postgres import private_postgres
from serving.server import Server, attempts, serve

KINDS = ["sqlite", "postgres", "kafka"]
CONFIG = ROOT / "configs/orders.toml"
SOURCE = '\ntype = "log"\n'

# What `foldline load --json` prints.
Result = dict[str, Any]


@dataclass(frozen=True)
class Watch:
    """Something to do at intervals during a load."""

    sample: Callable[[], None]
    seconds: float


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"{what} is {found}, and should be {expected}")


@dataclass
class Log:
    """A log, and what the loads on it were told that it holds."""

    kind: str
    folder: Path
    settings: str
    results: list[Result] = field(default_factory=list)

    def serve(self, roles: str | None = None, tables: str = "") -> AbstractContextManager[Server]:
        """A server with all roles unless told otherwise. `tables` is TOML to add to the pipeline."""
        text = CONFIG.read_text()
        if SOURCE not in text:
            raise SystemExit(f"{CONFIG} has no source with {SOURCE.strip()}")
        config = self.folder / CONFIG.name
        config.write_text(f"{text.replace(SOURCE, SOURCE + self.settings)}\n{tables}\n")
        return serve(config, self.folder / "data", roles)

    def send(self, servers: Sequence[Server], watch: Watch | None = None, **options: object) -> Result:
        """Runs `foldline load` with these options, of which True is a flag. `check` must follow."""
        command = [str(FOLDLINE), "load", *(server.url for server in servers), "--json"]
        # With an earlier load's seed, it would name the same orders.
        for name, value in {"seed": len(self.results) + 1, **options}.items():
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        with tempfile.TemporaryFile() as printed, subprocess.Popen(command, stdout=printed) as process:
            try:
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(watch.seconds if watch else None)
                    if watch and process.returncode is None:
                        watch.sample()
            finally:
                process.kill()
            expect("the exit status of foldline load", process.returncode, 0)
            printed.seek(0)
            result: Result = json.loads(printed.readlines()[-1])
        expect("the number of errors", result["errors"], 0)
        expect("the number of unexpected answers", result["unexpected"], 0)
        if options.get("probe") == "min-version":
            expect("the number of stale reads with min_version", result["stale_probes"], 0)
        self.results.append(result)
        return result

    def check(self, server: Server) -> None:
        """Fails unless this server, which has the query role, shows all that the loads were told."""
        last = self.results[-1]
        if (hot := last["hot_order"]) and hot["version"]:
            totals = Counter[str]()
            for order in filter(None, (result["hot_order"] for result in self.results)):
                totals[order["id"]] += order["total_cents"]
            shown = server.get(f"/orders/{hot['id']}", min_version=hot["version"])
            expect("the hot order's version", shown["version"], hot["version"])
            expect("the hot order's total", shown["total_cents"], totals[hot["id"]])

        days = server.get("/tables/finance_daily", min_position=last["position"])["rows"]
        paid = sum(result["paid_cents"] for result in self.results)
        expect("the sum of gross_cents", sum(day["gross_cents"] for day in days), paid)

        # Kafka's offsets also count records that are not events.
        if self.kind != "kafka":
            accepted = sum(result["accepted"] for result in self.results)
            for _ in attempts(f"write_head_seq to reach the {accepted} accepted commands"):
                if (head := server.get("/staleness")["write_head_seq"]) >= accepted:
                    break
            expect("write_head_seq", head, accepted)

    def load(self, server: Server, watch: Watch | None = None, **options: object) -> Result:
        result = self.send([server], watch, **options)
        self.check(server)
        return result


@dataclass(frozen=True)
class Store:
    """Where logs of one kind are kept. `settings` is TOML that lacks the log's name at its end."""

    scratch: Path
    kind: str = "sqlite"
    settings: str = ""

    @contextmanager
    def log(self) -> Iterator[Log]:
        settings = f'{self.settings}"bench_{uuid.uuid4().hex}"\n' if self.settings else ""
        with tempfile.TemporaryDirectory(prefix="log-", dir=self.scratch) as folder:
            # Otherwise the kernel writes out the last run's files during this one.
            os.sync()
            yield Log(self.kind, Path(folder), settings)


@contextmanager
def private_store(scratch: Path, kind: str) -> Iterator[Store]:
    """Its data is deleted afterwards."""
    if kind == "postgres":
        with private_postgres(scratch) as postgres:
            yield Store(scratch, kind, f"url = {quoted(postgres.url)}\nschema = ")
    elif kind == "kafka":
        with private_broker(scratch) as broker:
            yield Store(scratch, kind, f"brokers = {quoted(broker.address)}\ntopic = ")
    else:
        yield Store(scratch)
