"""Runs Foldline on Kafka, beside Kafka Streams and Flink, and fails unless every answer equals DuckDB's."""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from measure import FOLDLINE
from replay import BESIDE, CORES, Workload
from streaming import backlog, drain, latency, recovery
from streaming.broker import Broker, private_broker
from streaming.deliveries import Deliveries

PARTS = ["drain", "latency", "backlog", "checkpoints", "restart"]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="20,000 orders, one round, and short feeds")
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part alone; may be repeated")
    parser.add_argument("--brokers", metavar="HOST:PORT", help="use this broker, and topics already loaded there")
    parser.add_argument("--no-peers", action="store_true", help="leave out Kafka Streams and Flink")
    parser.add_argument("--rounds", type=int, help="runs for each median; 3 for the drain, else 5")
    parser.add_argument("--streams-heap", type=int, metavar="MIB", help="Kafka Streams' heap")
    parser.add_argument("--flink-heap", type=int, metavar="MIB", help="Flink's heap")
    parser.add_argument("--own", action="store_true", help="use Foldline's own generator and pipeline")
    parser.add_argument(
        "--workload",
        type=Path,
        default=BESIDE if BESIDE.exists() else None,
        help="a folder with make_orders.py, duckdb_orders.py and orders.toml",
    )
    return parser.parse_args()


def main() -> None:
    arguments = options()
    parts, quick = arguments.only or PARTS, arguments.quick
    folder = None if arguments.own or not arguments.workload else arguments.workload.resolve()
    orders = 20_000 if quick else 1_000_000
    data = (FOLDLINE.parent.parent / f"bench/{'workload' if folder else 'own'}-{orders}").resolve()
    workload = Workload(folder, orders, data)
    rounds = arguments.rounds or (1 if quick else None)
    # Unwinding stops the broker.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    print(f"{orders:,} orders, {CORES} cores, which the broker and the producer share", flush=True)
    if {"drain", "latency", "backlog"} & set(parts):
        deliveries = Deliveries(workload)
        given = contextlib.nullcontext(Broker(arguments.brokers))
        with given if arguments.brokers else private_broker(data.parent) as broker:
            if "drain" in parts:
                heaps = None if arguments.no_peers else drain.Heaps(arguments.streams_heap, arguments.flink_heap)
                drain.report(broker, deliveries, heaps, rounds or 3)
            if "latency" in parts:
                latency.report(broker, deliveries, seconds=2 if quick else 60)
            if "backlog" in parts:
                backlog.report(broker, deliveries, outage=18 if quick else 900)
    if "checkpoints" in parts:
        recovery.report_checkpoints(workload, rounds or 5)
    if "restart" in parts:
        recovery.report_restart(workload, rounds or 5)
    print(f"Every answer equals DuckDB's. The data stays in {data}")


if __name__ == "__main__":
    main()
