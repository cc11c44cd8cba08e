"""A steady rate of commands for a long time, with a hot order, and how the server's memory grows."""

import statistics
from pathlib import Path

from serving.logs import Log, Watch, private_store

RATE = 5_000
HOT_SHARE = 0.2
SHORTEST = 2
SAMPLES = 200


def soak(log: Log, seconds: int) -> str:
    samples: list[tuple[float, int]] = []
    with log.serve() as server:

        def sample() -> None:
            samples.append((server.metric("commands_total", 'outcome="accepted"'), server.anonymous_bytes()))

        watch = Watch(sample, max(seconds / SAMPLES, 0.1))
        result = log.load(server, watch, rate=RATE, seconds=seconds, connections=256, hot_share=HOT_SHARE)
    # The first tenth fills the caches.
    events, memory = zip(*samples[len(samples) // 10 :], strict=True)
    growth = statistics.linear_regression(events, memory).slope
    latency = "p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {max:.1f} ms".format_map(result["command_ms"])
    return (
        f"{result['commands_per_second']:,.0f} commands/s, {latency}, "
        f"{result['conflicts'] + result['overloaded']:,} refused; "
        f"memory grew {growth:,.1f} bytes an event, to {memory[-1] / 2**20:,.0f} MiB"
    )


def report(scratch: Path, kinds: list[str], seconds: int) -> None:
    print(f"\nsoak: {RATE:,} commands a second for {seconds:,} s, {HOT_SHARE:.0%} of them to one order", flush=True)
    for kind in kinds:
        with private_store(scratch, kind) as store, store.log() as log:
            print(f"{kind:26}{soak(log, seconds)}", flush=True)
