"""Conflicts and retries as more of the commands go to one order, with one writer and with two."""

from contextlib import ExitStack
from pathlib import Path

from serving.figures import Column, Figures, Row
from serving.logs import Log, private_store

RATE = 5_000
NAMES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
COLUMNS = [
    Column("Log", series="{}"),
    Column("Writers", "d", series="writers: {}"),
    Column("Hot share", "g", across=True),
    Column("Commands/s", ",.0f"),
    Column("Conflicts per command", ".3f", plotted=True),
    Column("Retried and accepted (%)", ".2f"),
    Column("Gave up", ",.0f"),
    Column("Succeeded (%)", ".2f", plotted=True),
    Column("p99 (ms)", ",.1f", plotted=True),
]


def point(log: Log, writers: int, share: float, seconds: int) -> Row:
    with ExitStack() as stack:
        servers = [stack.enter_context(log.serve("command")) for _ in range(writers)]
        result = log.send(servers, rate=RATE, seconds=seconds, connections=128, hot_share=share, stale_share=0)
        commands, conflicts, retried, exhausted = (
            sum(server.metric(f"{name}_total") for server in servers)
            for name in ["commands", "conflicts", "retried_commands", "exhausted_commands"]
        )
    with log.serve() as reader:
        log.check(reader)
    succeeded = 1 - (result["conflicts"] + result["overloaded"]) / result["commands"]
    outcomes = [conflicts / commands, 100 * retried / commands, exhausted, 100 * succeeded]
    return [NAMES[log.kind], writers, share, result["commands_per_second"], *outcomes, result["command_ms"]["p99"]]


def measure(scratch: Path, quick: bool, kinds: list[str]) -> Figures:
    shares, seconds = ([0.5], 1) if quick else ([0, 0.05, 0.2, 0.5, 0.9], 3)
    print(f"\ncontention: {RATE:,} commands a second, {seconds} s a point", flush=True)
    rows = []
    for kind in filter(NAMES.__contains__, kinds):
        with private_store(scratch, kind) as store:
            for writers in (1, 2):
                for share in shares:
                    with store.log() as log:
                        rows.append(point(log, writers, share, seconds))
    return Figures(COLUMNS, rows)
