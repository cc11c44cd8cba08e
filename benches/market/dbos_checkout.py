"""The checkout saga as a DBOS workflow. Run as a program, it is one process of the peer.

Each workflow is called directly, which is DBOS's fastest way: it needs no queue and no HTTP server.
"""

import argparse
import http.client
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from sqlalchemy import text

TABLES = """
SET client_min_messages = warning;
DROP SCHEMA IF EXISTS dbos CASCADE;
DROP TABLE IF EXISTS stock, orders;
CREATE TABLE stock (sku text PRIMARY KEY, available bigint NOT NULL);
CREATE TABLE orders (id text PRIMARY KEY, qty bigint NOT NULL, amount_cents bigint NOT NULL, status text NOT NULL);
INSERT INTO stock SELECT 's' || n, 1000000000 FROM generate_series(0, 99) n"""
RESERVE = text("UPDATE stock SET available = available - :qty WHERE sku = :sku AND available >= :qty RETURNING 1")
RELEASE = text("UPDATE stock SET available = available + :qty WHERE sku = :sku")
CONCLUDE = text("INSERT INTO orders VALUES (:id, :qty, :amount_cents, :status)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("payments", type=int)
    parser.add_argument("threads", type=int)
    arguments = parser.parse_args()
    url, threads, local = f"{arguments.url}?sslmode=disable", arguments.threads, threading.local()
    pool = {"pool_size": threads + 4, "max_overflow": 0, "pool_pre_ping": False}
    DBOS(config={"name": "checkout", "system_database_url": url, "log_level": "ERROR", "db_engine_kwargs": pool})
    source = SQLAlchemyDatasource.create(url.replace("postgres://", "postgresql://"), engine_kwargs=pool)
    transaction = source.transaction(isolation_level="READ COMMITTED")

    @transaction
    def reserve(order: dict[str, Any]) -> bool:
        return source.sql_session().execute(RESERVE, order).scalar() is not None

    @transaction
    def release(order: dict[str, Any]) -> None:
        source.sql_session().execute(RELEASE, order)

    @transaction
    def conclude(order: dict[str, Any], status: str) -> None:
        source.sql_session().execute(CONCLUDE, {**order, "status": status})

    @DBOS.step(retries_allowed=True, max_attempts=6)
    def charge(order: dict[str, Any]) -> bool:
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection("127.0.0.1", arguments.payments)
        body = json.dumps({"order_id": order["id"], "amount_cents": order["amount_cents"]}).encode()
        local.connection.request("POST", "/charges", body, {"Idempotency-Key": order["id"]})
        return bool(json.load(local.connection.getresponse())["status"] == "captured")

    @DBOS.workflow()
    def checkout(order: dict[str, Any]) -> None:
        is_reserved = reserve(order)
        is_paid = is_reserved and charge(order)
        if is_reserved and not is_paid:
            release(order)
        conclude(order, "confirmed" if is_paid else "cancelled")

    def place(order: dict[str, Any]) -> None:
        with SetWorkflowID(order["id"]):
            checkout(order)

    DBOS.launch()
    print("ready", flush=True)
    with ThreadPoolExecutor(threads) as executor:
        for line in sys.stdin:
            list(executor.map(place, json.loads(line)))
            print("done", flush=True)
    DBOS.destroy()


if __name__ == "__main__":
    main()
