"""What snapshots save when a long aggregate is loaded, and what they cost when it is written."""

from pathlib import Path

from serving.figures import Column, Figures, Row
from serving.logs import Log, Store

# Few, so that a group of commands is short beside the shortest interval.
CONNECTIONS = 16
COLUMNS = [
    Column("Snapshot every", across=True),
    Column("Snapshots", series="{}"),
    Column("Mean load (ms)", ",.3f", plotted=True, logarithmic=True),
    Column("Uncached p99 (ms)", ",.1f", plotted=True),
    Column("Cached p99 (ms)", ",.1f"),
    Column("Write amplification", ".4f", plotted=True),
]


def point(log: Log, events: int, every: int, mode: str) -> Row:
    service = f'[service]\nsnapshot_every = {every}\nsnapshots = "{mode}"\n'
    hot = {"rate": 0, "connections": CONNECTIONS, "hot_share": 1, "stale_share": 0, "orders": 1}
    with log.serve(tables=service) as server:
        cached = log.load(server, None, commands=events, **hot)
        amplification = 1 + server.metric("snapshot_bytes_total") / server.metric("event_bytes_total")

    # A load takes longer the further it is from the last snapshot, so these commands cross whole intervals.
    commands = max(every, events // 10)
    with log.serve(tables=f"{service}cached_aggregates = 0") as server:
        uncached = log.load(server, None, commands=commands, hot_order=cached["hot_order"]["id"], **hot)
        load_ms = 1000 * server.metric("load_seconds_sum") / server.metric("load_seconds_count")
    names = [f"{every:,}", mode] if every else ["never", "none"]
    return [*names, load_ms, uncached["command_ms"]["p99"], cached["command_ms"]["p99"], amplification]


def measure(scratch: Path, quick: bool) -> Figures:
    events, intervals = (1_000, [100]) if quick else (10_000, [100, 1_000, 5_000])
    print(f"\nsnapshots: one order of {events:,} events, then more commands that each find it uncached", flush=True)
    rows = []
    for every, mode in [*((every, mode) for every in intervals for mode in ("inline", "background")), (0, "inline")]:
        with Store(scratch).log() as log:
            rows.append(point(log, events, every, mode))
    return Figures(COLUMNS, rows)
