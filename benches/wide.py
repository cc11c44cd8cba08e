"""Times each feature, small and large, and beside DuckDB where that can do the job. It fails on a wrong result."""

import argparse
import functools
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import duckdb
from breadth import change, page, replays, routes, sinks
from breadth.bench import Bench
from breadth.jobs import JOBS
from breadth.minio import use_dummy_keys
from replay import CORES
from serving.figures import DOCS

CASES: dict[str, Callable[[Bench], None]] = {
    **{name: functools.partial(replays.race, name) for name in JOBS},
    "s3": replays.s3,
    "avro": replays.avro,
    "start-up": replays.start_up,
    "change": change.one_change,
    **{f"sink-{kind}": functools.partial(sinks.sink, kind) for kind in sinks.SIZES},
    "http": routes.routes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the small sizes, without the servers that need Java")
    parser.add_argument("--only", action="extend", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="take the median of so many runs")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the data and CASE-SIZE/pipeline.toml here")
    parser.add_argument("--write-docs", action="store_true", help="write the figures into docs/wide-figures.md")
    arguments = parser.parse_args()
    if arguments.write_docs and (arguments.quick or arguments.only):
        parser.error("--write-docs needs a whole run")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    use_dummy_keys()
    left_out = [f"sink-{kind}" for kind in sinks.IN_JAVA if arguments.quick]
    print(f"{CORES} cores, DuckDB {duckdb.__version__}", flush=True)
    with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
        # Some servers run as another user.
        Path(scratch).chmod(0o711)
        folder = Path(arguments.keep or scratch).resolve()
        bench = Bench(folder, Path(scratch).resolve(), arguments.quick, arguments.rounds)
        for name in dict.fromkeys(arguments.only or [name for name in CASES if name not in left_out]):
            CASES[name](bench)
            if not arguments.keep:
                for place in set(folder.iterdir()) - {bench.data}:
                    shutil.rmtree(place)
    if arguments.write_docs:
        page.write(bench.figures, DOCS)
    print("Every result is right.")


if __name__ == "__main__":
    main()
