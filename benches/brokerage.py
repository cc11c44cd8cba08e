"""Runs each profile of the brokerage under load, and then kills its stores. It fails on a finding or a wrong result."""

import argparse
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import FOLDLINE
from replay import CORES
from serving.logs import expect
from serving.postgres import Postgres
from serving.server import attempts
from streaming.broker import Broker
from streaming.programs import output
from trading.desk import beside, desk
from trading.probes import READERS, p95, probing
from trading.rebuild import report_rebuild
from trading.services import private_services

QUERY = "\\set n random(0, :last)\nSELECT * FROM brokerage.portfolio WHERE account = 'a' || :n;"
# DynamoDB's stand-in takes any keys.
DUMMIES = {"AWS_ACCESS_KEY_ID": "foldline", "AWS_SECRET_ACCESS_KEY": "foldline-dummy", "AWS_REGION": "us-east-1"}


def rate(report: dict[str, Any], name: str) -> str:
    return f"{report[name] / report['seconds']:,.0f}"


def read_backs(sinks: dict[str, tuple[str, str]]) -> str:
    """For each sink, a table and its key. Whole rows are compared, so they agree only at rest."""
    return "".join(
        f"""
[tables.{sink}_back]
sink = "{sink}"
table = "{table}"
[reconcile.{sink}]
expected = "SELECT * FROM {table}"
actual = "SELECT * FROM {sink}_back"
key = {key}
"""
        for sink, (table, key) in sinks.items()
    )


def portfolio(folder: Path, quick: bool) -> None:
    orders, queries, seconds, accounts = (500, 200, 2, 200) if quick else (5050, 2020, 30, 10_000)
    with (
        private_services(folder, "postgres", "kafka") as services,
        desk(
            folder, services, "portfolio", accounts, "--role=command,query,projector,relay", "--table=portfolio"
        ) as market,
    ):
        url = services.url("postgres")
        database = Postgres(folder / "postgres", url)
        market.trade(rate=orders // 2, seconds=seconds // 3)
        market.settle()
        (folder / "query.sql").write_text(QUERY)
        pgbench: list[object] = [folder / "postgres/bin/pgbench", "--no-vacuum", "--protocol=prepared", "--client=4"]
        pgbench += [f"--rate={queries}", f"--time={seconds}", f"-Dlast={accounts - 1}", "--file", folder / "query.sql"]
        with beside([*pgbench, url]) as reads:
            with probing(market.server, {"postgres": READERS["postgres"](url)}, 0.01) as samples:
                report = market.trade(rate=orders, seconds=seconds, connections=1024, rest_share=0.6)
            [answered] = re.findall(r"tps = (\d+)", reads.communicate()[0])
        print(f"{rate(report, 'orders')} orders/s (target 5,000) in {rate(report, 'commands')} commands/s,", end=" ")
        print(
            f"acknowledged p95 {report['order_ms']['p95']:.0f} ms; {int(answered):,} queries/s in PostgreSQL (target 2,000)"
        )
        print(f"freshness in PostgreSQL p95 {p95(samples['postgres']):.0f} ms (target 300)", flush=True)
        market.kill_stores(rate=orders // 5)
        market.settle()
        for _ in attempts("the outbox to drain"):
            if database.sql("SELECT count(*) FROM events_outbox") == "0":
                break
        published = int(Broker(services.url("kafka")).topics("describe", "brokerage.events").split()[1])
        expect("all events published", published >= int(database.sql("SELECT count(*) FROM events")), True)
        for change, breaks in [("+", {"served_rows": 1}), ("-", {})]:
            database.sql(
                f"UPDATE brokerage.portfolio SET cost = cost {change} 0.01 WHERE account = 'a0' AND instrument = 'I000'"
            )
            for _ in attempts(f"the breaks to be {breaks}"):
                if market.breaks() == breaks:
                    break
    print("No finding after PostgreSQL and Kafka were killed, and a cent that was changed by hand was a break.")


def read_heavy(folder: Path, quick: bool) -> None:
    # An order and its fill are two commands, and some have a cancellation too.
    orders, seconds, accounts = (100, 2, 50) if quick else (480, 60, 10_000)
    stores = ["postgres", "valkey", "dynamodb", "opensearch"]
    with private_services(folder, *stores) as services, desk(folder, services, "read-heavy", accounts) as market:
        market.trade(rate=orders, seconds=seconds // 3)
        market.settle()
        with probing(market.server, {name: READERS[name](services.url(name)) for name in stores}, 0.05) as samples:
            report = market.trade(rate=orders, seconds=seconds, read_share=1)
        print(
            f"{rate(report, 'commands')} commands/s (target 1,000) and {rate(report, 'reads')} reads/s; freshness p95"
        )
        print(", ".join(f"{name} {p95(own):.0f} ms" for name, own in samples.items()), "(target 2,000)", flush=True)
        market.kill_stores(rate=orders)
        market.settle()
        config = folder / "configs/brokerage.toml"
        by_order, by_position = ("orders", '["order_id"]'), ("portfolio", '["account", "instrument"]')
        sinks = {
            "reports": by_order,
            "cache": by_position,
            "search": by_order,
            "risk": ("holdings", '["instrument"]'),
        }
        # The rebuild reads each store before it writes to it.
        config.write_text(config.read_text() + read_backs(sinks))
    print("No finding after all four were killed: each then served exactly what a rebuild gives.")


def write_heavy(folder: Path, quick: bool) -> None:
    orders, seconds, accounts = (300, 2, 100) if quick else (4300, 30, 10_000)
    mix = {"member_share": 0.95, "book_share": 1, "memo": 680, "connections": 1024}
    with private_services(folder, "kafka") as services:
        with (
            desk(folder, services, "write-heavy", accounts) as market,
            beside([FOLDLINE, "archive", *market.file]),
        ):

            def events() -> int:
                rows = market.server.get("/tables/books", limit=1000)["rows"]
                return sum(book["version"] for book in rows)

            market.trade(rate=orders // 2, seconds=seconds // 3, **mix)
            market.settle()
            before = events(), market.server.metric("event_bytes_total"), market.server.metric("applied_total")
            report = market.trade(rate=orders, seconds=seconds, **mix)
            market.settle()
            matched, applied = events() - before[0], market.server.metric("applied_total") - before[2]
            size = (market.server.metric("event_bytes_total") - before[1]) / applied
            print(f"{matched / report['seconds']:,.0f} events/s through the matcher (target 8,000),", end=" ")
            print(f"{applied / report['seconds']:,.0f} in all, of {size:.0f} bytes on average (target 700)")
            print(f"status p95 {report['member_status_ms']['p95']:.0f} ms for other members,", end=" ")
            print(f"{report['customer_status_ms']['p95']:.0f} ms through an account (target 500)", flush=True)
            market.kill_stores(rate=orders // 5, **mix)
            market.settle()
        for words in [["archive", "--once"], ["verify"]]:
            output([FOLDLINE, *words, *market.file])
    print("No finding after Kafka was killed, and the archive is whole.")


def rebuild(folder: Path, quick: bool) -> None:
    with private_services(folder, "postgres") as services:
        report_rebuild(folder / "orders", services.url("postgres"), 2_000 if quick else 200_000)


def main() -> None:
    parts = {"portfolio": portfolio, "read-heavy": read_heavy, "write-heavy": write_heavy, "rebuild": rebuild}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="every part, at a small size")
    parser.add_argument("--only", action="extend", nargs="+", choices=parts, help="run these parts alone")
    arguments = parser.parse_args()
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(DUMMIES)
    print(f"{CORES} cores", flush=True)
    for name in arguments.only or parts:
        with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
            # Some servers run as another user.
            Path(scratch).chmod(0o711)
            print(f"\n{name}", flush=True)
            parts[name](Path(scratch).resolve(), arguments.quick)
    print("\nEvery result is right.")


if __name__ == "__main__":
    main()
