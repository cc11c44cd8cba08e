"""Sends commands and reads to `foldline serve`, and fails unless its answers agree with what was acknowledged."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from replay import CORES
from serving import contention, freshness, reads, snapshots, soak, throughput
from serving.figures import Figures
from serving.logs import KINDS

PARTS = ["throughput", "reads", "contention", "snapshots", "lag", "staleness", "soak"]


def kinds(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(KINDS)}")
    return names


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few points, of a second or two each")
    parser.add_argument("--only", action="extend", nargs="+", choices=PARTS, help="run these parts alone")
    parser.add_argument("--minutes", type=float, help="the soak's length on each log; 20 unless --quick")
    parser.add_argument(
        "--logs", type=kinds, default=KINDS, metavar=",".join(KINDS), help="the logs for the soak and for contention"
    )
    parser.add_argument("--write-docs", action="store_true", help="replace the plots and tables under docs/")
    arguments = parser.parse_args()
    if arguments.minutes is not None and arguments.minutes * 60 < soak.SHORTEST:
        parser.error(f"the soak takes at least {soak.SHORTEST} seconds")
    return arguments


def main() -> None:
    arguments = options()
    parts, quick = arguments.only or PARTS, arguments.quick
    # Unwinding stops the servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    # /tmp may be in memory, where commits cost nothing, and PostgreSQL's user may not reach the checkout.
    with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as name:
        scratch = Path(name).resolve()
        scratch.chmod(0o711)
        print(f"{CORES} cores, which the servers and the load share", flush=True)
        if "throughput" in parts:
            throughput.report(scratch, quick)
        if "reads" in parts:
            reads.report(scratch, quick)
        curves: dict[str, Callable[[], Figures]] = {
            "contention": lambda: contention.measure(scratch, quick, arguments.logs),
            "snapshots": lambda: snapshots.measure(scratch, quick),
            "lag": lambda: freshness.measure_lag(scratch, quick),
            "staleness": lambda: freshness.measure_staleness(scratch, quick),
        }
        for part, measure in curves.items():
            if part in parts and (figures := measure()).rows:
                print(figures.table(), flush=True)
                if arguments.write_docs:
                    figures.write(part)
        if "soak" in parts:
            usual = soak.SHORTEST if quick else 20 * 60
            soak.report(scratch, arguments.logs, round(arguments.minutes * 60) if arguments.minutes else usual)
    print("\nEvery answer agrees with what was acknowledged.")


if __name__ == "__main__":
    main()
