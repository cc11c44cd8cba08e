"""Reads by key, and the time from a command's acknowledgement until a read shows it."""

from pathlib import Path

from serving.logs import Store

RATE = 5_000


def report(scratch: Path, quick: bool) -> None:
    orders, seconds = (2_000, 1) if quick else (100_000, 8)
    print(f"\nreads: of {orders:,} orders by key, then after writes at {RATE:,} commands a second", flush=True)
    with Store(scratch).log() as log, log.serve() as server:
        result = log.load(server, rate=0, seconds=seconds, connections=64, read_share=1, orders=orders, preload=True)
    latency = "p50 {p50:.1f} ms, p99 {p99:.1f} ms".format_map(result["read_ms"])
    print(f"{'by key':26}{result['reads_per_second']:,.0f} reads/s (target 50,000), {latency}", flush=True)

    with Store(scratch).log() as log, log.serve() as server:
        result = log.load(server, rate=RATE, seconds=seconds, connections=256, probe="min-version")
    latency = "p50 {p50:.1f} ms, p99 {p99:.1f} ms (target 20), of {count:,} measured".format_map(result["probe_ms"])
    print(f"{'acknowledged to visible':26}{latency}, at {result['commands_per_second']:,.0f} commands/s", flush=True)
