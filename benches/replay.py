"""Replays archives of orders beside DuckDB, and fails unless both give the same rows."""

import argparse
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import duckdb
from measure import FOLDLINE, ROOT, Cost, alternate, run

CORES = len(os.sched_getaffinity(0))
BESIDE = ROOT.parent / "shared/workload"

NUMBERED = "SELECT *, row_number() OVER () AS position FROM read_parquet($files)"
REVERSED = f"SELECT * EXCLUDE (position) FROM ({NUMBERED}) ORDER BY position DESC"
# The deliveries of a fifth of the orders become the events of one.
HOT = f"""
SELECT event_id, aggregate_id, version, event_type, schema_version, occurred_at, payload FROM (
    SELECT * FROM ({NUMBERED}) WHERE hash(aggregate_id) % 5 <> 0
    UNION ALL BY NAME
    SELECT position, occurred_at, md5(position::TEXT)::UUID::TEXT AS event_id, 'hot' AS aggregate_id,
        row_number() OVER (ORDER BY position) AS turn, turn AS version, 1 AS schema_version,
        if(turn = 1, 'OrderPlaced', 'ItemAdded') AS event_type,
        if(turn = 1, '{{"customer_id":"hot","items":[]}}',
           '{{"sku":"S' || turn % 50000 || '","qty":2,"price_cents":' || turn % 9973 || '}}') AS payload
    FROM ({NUMBERED}) WHERE hash(aggregate_id) % 5 = 0
) ORDER BY position"""

ANSWERS = {
    "order_summary": "SELECT * FROM read_parquet($files)",
    "finance_daily": "SELECT day, sum(gross_cents), sum(refunds_cents) FROM read_parquet($files) GROUP BY day",
}


def apart(work: Callable[..., None], *arguments: object) -> None:
    """Runs `work` in another process, since a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(work, *arguments).result()


def rewrite(query: str, source: Path, target: Path) -> None:
    target.mkdir()
    files = {"files": f"{source}/*.parquet", "target": f"{target}/part.parquet"}
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute(f"COPY ({query}) TO $target (FORMAT parquet, COMPRESSION zstd)", files)


def compare(out: Path, answers: list[Path]) -> None:
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.execute((out / "duckdb.sql").read_text())
        for table, query in ANSWERS.items():
            files = [f"{answer}/{table}.parquet" for answer in answers]
            database.execute(f"CREATE OR REPLACE TABLE answer AS {query}", {"files": files})
            differing = f"(FROM answer EXCEPT ALL FROM {table}) UNION ALL (FROM {table} EXCEPT ALL FROM answer) LIMIT 4"
            if rows := database.sql(differing).fetchall():
                raise SystemExit(f"{out}: {table} differs from DuckDB's, as in {rows}")


@dataclass(frozen=True)
class Workload:
    """Without a folder, Foldline's generator and example pipeline and the peer beside this file."""

    folder: Path | None
    orders: int
    data: Path

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        archive, unfinished = self.data / "archives" / name, self.data / "unfinished"
        if not archive.exists():
            print(f"making {archive}", file=sys.stderr)
            shutil.rmtree(unfinished, ignore_errors=True)
            archive.parent.mkdir(parents=True, exist_ok=True)
            make(unfinished)
            unfinished.rename(archive)
        return archive

    def generate(self, seed: int, target: Path) -> None:
        size = ["--orders", self.orders, "--seed", seed]
        if self.folder:
            run([sys.executable, self.folder / "make_orders.py", target, *size])
            return
        whole = self.data / f"generated-{seed}"
        run([FOLDLINE, "gen", "orders", whole, *size, "--lost", 0.0001])
        (whole / "events").rename(target)
        shutil.rmtree(whole)

    def part(self, seed: int) -> Path:
        return self.cached(f"seeds/{seed:02}", functools.partial(self.generate, seed))

    def pipeline(self) -> Path:
        if self.folder:
            return self.folder / "orders.toml"
        text = (ROOT / "configs/orders-archive.toml").read_text()
        text = re.sub(r"\[tables\..*(?=\[sinks\.)", "", text, flags=re.DOTALL)
        path = self.data / "orders.toml"
        path.write_text(text.replace('"events"', '"${ARCHIVE}"').replace('"out"', '"${OUT}"'))
        return path

    def foldline(self, archive: Path) -> Cost:
        out = self.data / "out" / archive.name
        shutil.rmtree(out, ignore_errors=True)
        command = [FOLDLINE, "replay", self.pipeline(), "--workers", CORES]
        return run(command, {"ARCHIVE": archive, "OUT": out}, allowed=3)

    def peer(self, archive: Path) -> Cost:
        script = (self.folder or ROOT / "benches") / "duckdb_orders.py"
        return run([sys.executable, script, archive, self.data / "answers" / archive.name, "--threads", CORES])

    def check(self, archive: Path, parts: list[Path]) -> None:
        for part in parts:
            self.peer(part)
        apart(compare, self.data / "out" / archive.name, [self.data / "answers" / part.name for part in parts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="20,000 orders, one round, and twice for ten times")
    parser.add_argument("--own", action="store_true", help="use Foldline's own generator and pipeline")
    parser.add_argument(
        "--workload",
        type=Path,
        default=BESIDE if BESIDE.exists() else None,
        help="a folder with make_orders.py, duckdb_orders.py and orders.toml",
    )
    arguments = parser.parse_args()
    folder = None if arguments.own or not arguments.workload else arguments.workload.resolve()
    orders, rounds, scale = (20_000, 1, 2) if arguments.quick else (1_000_000, 5, 10)
    data = FOLDLINE.parent.parent / f"bench/{'workload' if folder else 'own'}-{orders}"
    workload = Workload(folder, orders, data.resolve())

    parts = [workload.part(seed) for seed in range(1, scale + 1)]
    usual = parts[0]
    shapes = {
        f"{scale} times the orders": (usual.parent, parts, 1.2 * scale),
        "a fifth in one aggregate": (
            hot := workload.cached("hot", lambda to: apart(rewrite, HOT, usual, to)),
            [hot],
            3,
        ),
        "in reverse order": (
            back := workload.cached("back", lambda to: apart(rewrite, REVERSED, usual, to)),
            [back],
            3,
        ),
    }

    print(f"{orders:,} orders, {CORES} cores, DuckDB {duckdb.__version__}, medians of {rounds} alternating runs")
    race = alternate({"DuckDB": lambda: workload.peer(usual), "Foldline": lambda: workload.foldline(usual)}, rounds)
    workload.check(usual, [usual])
    ours, theirs = race["Foldline"], race["DuckDB"]
    print(f"{'DuckDB':26}{theirs}")
    print(f"{'Foldline':26}{ours}  {ours.seconds / theirs.seconds:.2f} of its time,", end=" ")
    print(f"{ours.mebibytes / theirs.mebibytes:.2f} of its memory (targets 0.5)", flush=True)

    for name, (archive, pieces, target) in shapes.items():
        turns = {"usual": usual, name: archive}
        costs = alternate({key: functools.partial(workload.foldline, path) for key, path in turns.items()}, rounds)
        workload.check(archive, pieces)
        ratio = costs[name].seconds / costs["usual"].seconds
        print(f"{name:26}{costs[name]}  {ratio:.2f} times the usual (target {target:g})", flush=True)
    print(f"Every table equals DuckDB's. The data stays in {data}")


if __name__ == "__main__":
    main()
