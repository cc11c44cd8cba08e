"""Times `foldline replay` beside DuckDB, and compares their rows."""

import functools
import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
from measure import FOLDLINE, Cost, alternate, run
from replay import CORES

from breadth import minio
from breadth.bench import Bench, Race, Reading
from breadth.jobs import AVRO, JOBS, METERS, Job

SETTINGS = f"SET threads = {CORES}; SET preserve_insertion_order = false; SET enable_progress_bar = false"
# Every replay of a small archive is short, so its median needs more of them.
SMALL_ROUNDS = 3
OUT = 'type = "parquet"\nurl = "out"'


def clear(place: Path) -> None:
    for name in ("out", ".foldline"):
        shutil.rmtree(place / name, ignore_errors=True)


def expect_same(database: duckdb.DuckDBPyConnection, what: str, ours: str, theirs: str) -> None:
    if not database.sql(f"{theirs} LIMIT 1").fetchall():
        raise SystemExit(f"{what} is empty in DuckDB")
    for side, (first, second) in {"Foldline": (ours, theirs), "DuckDB": (theirs, ours)}.items():
        if rows := database.sql(f"({first}) EXCEPT ALL ({second}) LIMIT 3").fetchall():
            raise SystemExit(f"{what} has {rows} only in {side}")


@dataclass(frozen=True)
class Trial:
    """One job at one size. Its folder gets pipeline.toml and peer.sql, which both run by hand too."""

    job: Job
    place: Path

    @property
    def config(self) -> Path:
        return self.place / "pipeline.toml"

    def write_pipeline(
        self, data: object, name: str = "wide", top: str = "", source: str = "", sink: str = OUT
    ) -> None:
        """The last three are TOML for the top of the file, the source and the sink."""
        tables = [table for table in self.job.tables if not table.startswith("foldline_")]
        files = f'type = "files"\nurl = "$data/events"\nenvelope.payload = "{self.job.payload}"'
        text = f'name = "{name}"\n{top}\n[sources.events]\n{files}\n{source}\n{self.job.rules}'
        text += f"\n[sinks.out]\n{sink}\ntables = {json.dumps(tables)}\n"
        self.config.write_text(text.replace("$data", str(data)))

    def write_peer(self, data: object, first: str = "") -> None:
        (self.place / "answer").mkdir(exist_ok=True)
        copies = [
            f"COPY ({query}) TO '{self.place}/answer/{table}.parquet' (FORMAT parquet, COMPRESSION zstd)"
            for table, query in self.job.tables.items()
        ]
        statements = [first, SETTINGS, f"SET temp_directory = '{self.place}/spill'", self.job.setup, *copies]
        script = "".join(f"{statement.strip()};\n" for statement in statements if statement)
        (self.place / "peer.sql").write_text(script.replace("$data", str(data)))

    def foldline(self) -> Cost:
        clear(self.place)
        findings = 3 if "foldline_breaks" in self.job.tables else 0
        return run([FOLDLINE, "replay", self.config, "--workers", CORES], allowed=findings)

    def peer(self) -> Cost:
        printed = self.place / "peer.seconds"
        cost = run([sys.executable, Path(__file__).with_name("peer.py"), self.place / "peer.sql"], output=printed)
        return replace(cost, seconds=float(printed.read_text()))

    def compare(self) -> None:
        with duckdb.connect() as database:
            database.execute(SETTINGS)
            database.execute((self.place / "out/duckdb.sql").read_text())
            for table in self.job.tables:
                theirs = f"FROM '{self.place}/answer/{table}.parquet'"
                columns = ", ".join(database.sql(theirs).columns) if table == "foldline_breaks" else "*"
                expect_same(database, f"{self.place.name}: {table}", f"SELECT {columns} FROM {table}", theirs)


def prepare(bench: Bench, case: str, job: Job, size: str, events: int) -> Trial:
    data, trial = job.archive.make(bench.data, events), Trial(job, bench.place(case, size))
    trial.write_pipeline(data)
    trial.write_peer(data)
    return trial


def rounds(bench: Bench, size: str) -> int:
    return bench.rounds if bench.quick or size == "large" else max(bench.rounds, SMALL_ROUNDS)


def race(case: str, bench: Bench) -> None:
    job = JOBS[case]
    for size, events in bench.sizes(job.small, job.large).items():
        trial = prepare(bench, case, job, size, events)
        costs = alternate({"theirs": trial.peer, "ours": trial.foldline}, rounds(bench, size))
        trial.compare()
        bench.report(Race(case, size, events, costs["ours"].seconds, costs["theirs"].seconds, job.target))


def s3(bench: Bench) -> None:
    job = JOBS["parquet"]
    with minio.private_minio(bench.scratch) as address:
        for size, events in bench.sizes(job.small, job.large).items():
            data, trial = job.archive.make(bench.data, events), Trial(job, bench.place("s3", size))
            minio.upload(data / "events", address, f"{size}/events")
            trial.write_pipeline(f"s3://foldline/{size}")
            trial.write_peer(f"s3://foldline/{size}", minio.login(address))
            peer = functools.partial(run, [*minio.DUCKDB, "-f", trial.place / "peer.sql"])
            costs = alternate({"theirs": peer, "ours": trial.foldline}, rounds(bench, size))
            trial.compare()
            # The server is about to end, so what is kept reads the local copy.
            trial.write_pipeline(data)
            trial.write_peer(data)
            bench.report(Race("s3", size, events, costs["ours"].seconds, costs["theirs"].seconds, job.target))


def avro(bench: Bench) -> None:
    for size, events in bench.sizes(AVRO.small, AVRO.large).items():
        trial = prepare(bench, "avro", AVRO, size, events)
        trial.write_peer(METERS.make(bench.data, events))
        trial.peer()
        seconds = alternate({"ours": trial.foldline}, rounds(bench, size))["ours"].seconds
        trial.compare()
        bench.report(Reading("avro", events, "events", f"{seconds:.3f} s, {events / seconds:,.0f} events/s"))


def start_up(bench: Bench) -> None:
    trial = prepare(bench, "start-up", JOBS["parquet"], "small", 10)
    theirs = trial.peer().seconds
    ours = alternate({"ours": trial.foldline}, max(bench.rounds, 11))["ours"].seconds
    trial.compare()
    text = f"{ours * 1000:.0f} ms (target 50{', missed' if ours > 0.05 else ''}), DuckDB {theirs * 1000:.0f} ms"
    bench.report(Reading("start-up", 10, "events", text))
