"""The most commands a second on the embedded log, beside PostgreSQL with one transaction for each command."""

import socket
from pathlib import Path

from serving.logs import Store
from serving.postgres import private_postgres


def commands_per_second(scratch: Path, connections: int, seconds: int) -> float:
    # Without the relay role nothing connects to the outbox's broker, so a reserved port stands for it.
    with socket.socket() as reserved, Store(scratch).log() as log:
        reserved.bind(("127.0.0.1", 0))
        outbox = f'[outbox]\nbrokers = "127.0.0.1:{reserved.getsockname()[1]}"\ntopic = "orders"'
        with log.serve("command,query,projector", outbox) as server:
            result = log.load(server, rate=0, seconds=seconds, connections=connections, stale_share=0)
    # A refusal is an answer too, but no work.
    return float(result["commands_per_second"] - (result["conflicts"] + result["overloaded"]) / result["seconds"])


def show_best(name: str, rates: dict[int, float]) -> float:
    best = max(rates.values())
    each = ", ".join(f"{rate:,.0f} with {connections}" for connections, rate in rates.items())
    print(f"{name:26}{best:8,.0f} commands/s ({each} connections)", flush=True)
    return best


def report(scratch: Path, quick: bool) -> None:
    seconds = 1 if quick else 10
    print(f"\nthroughput: load the stream, append an event and its outbox row; {seconds} s a run", flush=True)
    with private_postgres(scratch) as postgres:
        rates = {count: postgres.commands_per_second(count, seconds) for count in ([16] if quick else [8, 32, 128])}
    peer = show_best("PostgreSQL", rates)
    rates = {count: commands_per_second(scratch, count, seconds) for count in ([64] if quick else [64, 256])}
    own = show_best("Foldline (aim 20,000)", rates)
    print(f"{'ratio':26}{own / peer:8.2f} (target 2)", flush=True)
