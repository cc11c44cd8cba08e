"""How far the projection is behind the log, and what a read sees right after a write."""

import math
from pathlib import Path
from typing import Any

from serving.figures import Column, Figures, Row
from serving.logs import Store, Watch

CONNECTIONS = 256
LAG = [
    Column("Offered commands/s", ",d", across=True),
    Column("Achieved", ",.0f"),
    Column("Median lag (events)", ",.0f", plotted=True),
    Column("p99 lag (events)", ",.0f", plotted=True),
    Column("Median lag (ms)", ",.1f", plotted=True),
    Column("p99 lag (ms)", ",.1f", plotted=True),
]
STALENESS = [
    Column("Read", series="{}"),
    Column("Offered commands/s", ",d", across=True),
    Column("Achieved", ",.0f"),
    Column("Reads", ",d"),
    Column("Stale (%)", ".1f", plotted=True),
    Column("Read p50 (ms)", ",.2f", plotted=True),
    Column("Read p99 (ms)", ",.2f", plotted=True),
]


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def lag(scratch: Path, rate: int, seconds: int) -> Row:
    samples: list[dict[str, Any]] = []
    with Store(scratch).log() as log, log.serve() as server:
        watch = Watch(lambda: samples.append(server.get("/staleness")), 0.01)
        result = log.load(server, watch, rate=rate, seconds=seconds, connections=CONNECTIONS)
    # The load is still connecting during the first samples.
    steady = samples[len(samples) // 10 :]
    lags = ([sample[unit] for sample in steady] for unit in ("lag_events", "lag_ms"))
    return [rate, result["commands_per_second"], *(percentile(each, share) for each in lags for share in (0.5, 0.99))]


def measure_lag(scratch: Path, quick: bool) -> Figures:
    rates, seconds = ([1_000, 5_000], 1) if quick else ([1_000, 2_000, 5_000, 10_000, 20_000, 30_000], 3)
    print(f"\nlag: GET /staleness during writes, {seconds} s a point", flush=True)
    return Figures(LAG, [lag(scratch, rate, seconds) for rate in rates])


def staleness(scratch: Path, probe: str, rate: int, seconds: int) -> Row:
    # As many reads at every rate, which is enough for a p99 and little beside the writes.
    share = 500 / rate
    with Store(scratch).log() as log, log.serve() as server:
        result = log.load(server, rate=rate, seconds=seconds, connections=CONNECTIONS, probe=probe, probe_share=share)
    stale, latency = 100 * result["stale_probes"] / result["probes"], result["probe_ms"]
    return [probe, rate, result["commands_per_second"], result["probes"], stale, latency["p50"], latency["p99"]]


def measure_staleness(scratch: Path, quick: bool) -> Figures:
    rates, seconds = ([1_000], 1) if quick else ([1_000, 5_000, 10_000], 3)
    print(f"\nstaleness: a read right after an acknowledgement, {seconds} s a point", flush=True)
    rows = [staleness(scratch, probe, rate, seconds) for probe in ("plain", "min-version") for rate in rates]
    return Figures(STALENESS, rows)
