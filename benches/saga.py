"""Completes checkout sagas beside the same workflow in DBOS, and leaves a million waiting. It fails on a wrong result."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from market import dbos_checkout
from market.shop import place, plain_orders, shop
from replay import CORES
from serving.logs import expect
from serving.postgres import Postgres, private_postgres
from serving.server import Server

FIRST_STEP = '[[sagas.checkout.steps]]\nname = "reserve"'
WAIT = f'[[sagas.checkout.steps]]\nname = "approve"\nwait = true\nescalate_after = "2d"\ntimeout = "7d"\n\n{FIRST_STEP}'


def await_metric(server: Server, name: str, count: int, pause: float) -> None:
    """Fails if it stands still for a minute."""
    last, changed = -1.0, time.perf_counter()
    while (now := server.metric(name)) < count:
        if now != last:
            last, changed = now, time.perf_counter()
        elif time.perf_counter() - changed > 60:
            raise SystemExit(f"{name} stays at {now:.0f} of {count}")
        time.sleep(pause)


def foldline_rate(folder: Path, roles: str, orders: int) -> float:
    with shop(folder) as market:
        market.payments()
        server = market.serve("service", roles)
        market.stock(server, 10**9)
        started = time.perf_counter()
        place(server, plain_orders(0, orders))
        await_metric(server, "sagas_completed_total", orders, 0.1)
        seconds = time.perf_counter() - started
        market.stop("service")
        expect("the number of breaks", market.rebuild()["breaks"], 0)
        expect(
            "the orders' ends", market.counts("SELECT status, count(*) FROM orders GROUP BY 1"), {"confirmed": orders}
        )
        return orders / seconds


def dbos_rate(folder: Path, postgres: Postgres, threads: int, orders: int) -> float:
    """One process for each core, timed after a tenth as many orders have warmed them up."""
    postgres.sql(dbos_checkout.TABLES)
    with shop(folder) as market, ExitStack() as stack:
        command = [sys.executable, dbos_checkout.__file__, postgres.url, str(market.payments().port), str(threads)]
        pipes = []
        for _ in range(CORES):
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            assert process.stdin and process.stdout
            expect("the peer's word", process.stdout.readline(), "ready\n")
            pipes.append((process.stdin, process.stdout))
        for first, end in [(orders, orders + orders // 10), (0, orders)]:
            listed = [{"id": name, **order} for name, order in plain_orders(first, end)]
            started = time.perf_counter()
            for index, (to, _) in enumerate(pipes):
                print(json.dumps(listed[index::CORES]), file=to, flush=True)
            expect("the peer's words", [back.readline() for _, back in pipes], ["done\n"] * CORES)
        seconds, placed = time.perf_counter() - started, orders + orders // 10
        expect("the peer's orders", postgres.sql("SELECT count(*) FROM orders WHERE status = 'confirmed'"), str(placed))
        market.await_records()
        charges = sum(file.read_text().count("captured") for file in folder.glob("payments/*.json"))
        expect("the peer's charges", charges, placed)
        return orders / seconds


def report_throughput(scratch: Path, quick: bool) -> None:
    ours, theirs, widths = (2_000, 100, [4]) if quick else (50_000, 1_000, [1, 2, 4, 16])
    with private_postgres(scratch) as postgres:
        peers = {threads: dbos_rate(scratch / f"dbos-{threads}", postgres, threads, theirs) for threads in widths}
    for threads, rate in peers.items():
        print(f"{f'DBOS, {CORES} processes of {threads} threads':44}{rate:8,.0f} sagas/s", flush=True)
    for name, roles in [
        ("commands and sagas", "command,saga"),
        ("with the tables too", "command,saga,query,projector"),
    ]:
        rate = foldline_rate(scratch / roles, roles, ours)
        print(f"{f'Foldline, {name}':44}{rate:8,.0f} sagas/s (target 1,000),", end=" ")
        print(f"{rate / max(peers.values()):.1f} times the peer's best (target 10)", flush=True)


def idle_share(server: Server, seconds: float) -> float:
    """The share of one core that the process uses."""

    def used() -> float:
        user, system = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    time.sleep(seconds / 5)
    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def report_waiting(scratch: Path, quick: bool) -> None:
    orders, seconds = (5_000, 1) if quick else (1_000_000, 20)
    with shop(scratch / "waiting", (FIRST_STEP, WAIT), ('deadline = "15m"', 'deadline = "30d"')) as market:
        market.payments()
        server = market.serve("service", "command,saga")
        market.stock(server, 10**9)
        print(f"\n{'no saga':44}{idle_share(server, seconds):8.2%} of a core", flush=True)
        place(server, plain_orders(0, orders))
        await_metric(server, "sagas_waiting", orders, 1)
        print(f"{f'{orders:,} waiting':44}{idle_share(server, seconds):8.2%} of a core,", end=" ")
        print(f"{server.anonymous_bytes() >> 20} MiB", flush=True)
        market.stop("service")
        for name in ["with its saved agenda", "from the log alone"]:
            started = time.perf_counter()
            await_metric(market.serve("service", "command,saga"), "sagas_waiting", orders, 0.5)
            print(f"{f'a restart {name}':44}{time.perf_counter() - started:8.1f} s", flush=True)
            market.kill("service")
            (market.folder / "data/sagas.agenda").unlink(missing_ok=True)


def main() -> None:
    parts = {"throughput": report_throughput, "waiting": report_waiting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="every part, at a small size")
    parser.add_argument("--only", action="extend", nargs="+", choices=parts, help="run these parts alone")
    arguments = parser.parse_args()
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(f"{CORES} cores", flush=True)
    with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
        # PostgreSQL may run as another user.
        Path(scratch).chmod(0o711)
        for name in arguments.only or parts:
            parts[name](Path(scratch).resolve(), arguments.quick)
    print("\nEvery result is right.")


if __name__ == "__main__":
    main()
