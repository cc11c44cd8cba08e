"""Rebuilds at sizes beyond the memory, switches generations and runs a cluster, and fails on a wrong result."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import FOLDLINE
from replay import BESIDE, CORES, Workload
from scaling import cluster, compacted, cutover, large

PARTS = ["compacted", "cutover", "cluster", "stored", "generated"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="every part, at a small size")
    parser.add_argument("--only", action="extend", nargs="+", choices=PARTS, help="run these parts alone")
    parser.add_argument("--own", action="store_true", help="use Foldline's own generator and pipeline throughout")
    arguments = parser.parse_args()
    quick, folder = arguments.quick, BESIDE if BESIDE.exists() and not arguments.own else None
    orders = 20_000 if quick else 1_000_000
    data = FOLDLINE.parent.parent / f"bench/{'workload' if folder else 'own'}-{orders}"
    usual = Workload(folder, orders, data.resolve())
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    parts: dict[str, Callable[[Path, bool], None]] = {
        "compacted": lambda scratch, quick: compacted.report(scratch, quick, usual),
        "cutover": cutover.report,
        "cluster": cluster.report,
        "stored": lambda scratch, quick: large.report_stored(scratch, quick, usual),
        "generated": large.report_generated,
    }
    print(f"{CORES} cores", flush=True)
    for name in arguments.only or PARTS:
        # /tmp may be in memory.
        with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
            parts[name](Path(scratch).resolve(), quick)
    print("\nEvery result is right.")


if __name__ == "__main__":
    main()
