"""Times each feature, small and large, and beside DuckDB where that can do the job. It fails on a wrong result."""

import argparse
import functools
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import duckdb
from breadth import replays
from breadth.bench import Bench
from breadth.jobs import JOBS
from replay import CORES

CASES: dict[str, Callable[[Bench], None]] = {
    **{name: functools.partial(replays.race, name) for name in JOBS},
    "avro": replays.avro,
    "start-up": replays.start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the small sizes, without the servers that need Java")
    parser.add_argument("--only", action="extend", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="take the median of so many runs")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the data and CASE-SIZE/pipeline.toml here")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(f"{CORES} cores, DuckDB {duckdb.__version__}", flush=True)
    with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
        folder = Path(arguments.keep or scratch).resolve()
        bench = Bench(folder, bool(arguments.keep), arguments.quick, arguments.rounds)
        for name in arguments.only or CASES:
            CASES[name](bench)
    print("Every result is right.")


if __name__ == "__main__":
    main()
