"""The marketplace's processes, which can be killed and started again, and the orders that are sent to them."""

import http.client
import json
import os
import re
import selectors
import socket
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import duckdb
from measure import FOLDLINE, ROOT, run
from serving.server import Server, attempts

SKUS, CONNECTIONS = 100, 64
SINK = '\n[sinks.lake]\ntype = "parquet"\nurl = "out"\ntables = ["orders", "checkout", "checkout_events", "paid"]\n'


def request(server: Server, method: str, path: str, body: str) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(method, path, body)
        return connection.getresponse().status


def place(server: Server, orders: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Places the orders over several connections, and fails unless each is created."""
    waiting = iter(orders)

    def send_next(connection: socket.socket) -> bool:
        for name, order in waiting:
            body = json.dumps(order)
            head = f"POST /commands/order/place/{name} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            return True
        return False

    with selectors.DefaultSelector() as selector:
        for _ in range(CONNECTIONS):
            connection = socket.create_connection(("127.0.0.1", server.port))
            if send_next(connection):
                selector.register(connection, selectors.EVENT_READ, connection)
            else:
                connection.close()
        while selector.get_map():
            for key, _ in selector.select():
                answer = key.data.recv(4096)
                if not answer.startswith(b"HTTP/1.1 201") or not answer.endswith(b"}"):
                    raise SystemExit(f"an order was answered with {answer!r}")
                if not send_next(key.data):
                    selector.unregister(key.data)
                    key.data.close()


def plain_orders(first: int, end: int) -> Iterator[tuple[str, dict[str, Any]]]:
    return (
        (f"o{n}", {"sku": f"s{n % SKUS}", "qty": 1 + n % 3, "amount_cents": 100 + n % 9000}) for n in range(first, end)
    )


@dataclass
class Shop:
    folder: Path
    environment: dict[str, str] = field(default_factory=dict)
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)

    @property
    def file(self) -> list[object]:
        return [self.folder / "marketplace.toml", "--data", self.folder / "data"]

    def start(self, name: str, words: Sequence[object]) -> Server:
        """One that has run before gets its port again."""
        port, log = self.servers[name].port if name in self.servers else 0, self.folder / f"{name}.log"
        command = [str(word) for word in [FOLDLINE, *words, "--json", "--listen", f"127.0.0.1:{port}"]]
        with log.open("wb") as file:
            variables = {**os.environ, **self.environment, "FOLDLINE_LOG": "info"}
            process = self.processes[name] = subprocess.Popen(command, env=variables, stderr=file)
        for _ in attempts(f"{name} to listen"):
            if address := re.search(rb'"address":"127\.0\.0\.1:(\d+)"', log.read_bytes()):
                self.servers[name] = Server(process.pid, int(address[1]))
                break
            if process.poll() is not None:
                raise SystemExit(f"{name} has ended: {log.read_text()}")
        return self.servers[name]

    def payments(self, *switches: object) -> Server:
        server = self.start("payments", ["payments", self.folder / "payments", *switches])
        self.environment |= {"PAYMENTS_URL": server.url, "PAYMENTS_RECORDS": str(self.folder / "payments")}
        return server

    def serve(self, name: str, roles: str, *options: object) -> Server:
        server = self.start(name, ["serve", *self.file, "--role", roles, *options])
        server.text("/health", not_yet=HTTPStatus.SERVICE_UNAVAILABLE)
        return server

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    def stop(self, name: str) -> None:
        self.processes[name].terminate()
        if self.processes[name].wait() != 0:
            raise SystemExit(f"{name} did not stop cleanly: {(self.folder / f'{name}.log').read_text()[-2000:]}")

    def stock(self, server: Server, qty: int) -> None:
        for sku in range(SKUS):
            if request(server, "POST", f"/stock/s{sku}", json.dumps({"qty": qty})) != HTTPStatus.OK:
                raise SystemExit("stock was refused")

    def ask(self, command: str, *options: object) -> dict[str, Any]:
        printed = self.folder / "printed.json"
        run([FOLDLINE, command, *self.file, "--json", *options], self.environment, allowed=3, output=printed)
        return dict(json.loads(printed.read_text()))

    def await_records(self) -> None:
        for _ in attempts("the provider's records"):
            if not (self.folder / "payments/.open").exists():
                break

    def rebuild(self) -> dict[str, Any]:
        """Makes all tables from event 0, and gives the summary."""
        self.await_records()
        config = self.folder / "marketplace.toml"
        config.write_text(config.read_text().replace(SINK, "") + SINK)
        return self.ask("replay", "--rebuild")

    def counts(self, query: str) -> Counter[str]:
        """A query of the rebuilt tables, with a name and a number in each row."""
        with duckdb.connect() as database:
            database.execute((self.folder / "out/duckdb.sql").read_text())
            return Counter(dict(database.sql(query).fetchall()))


@contextmanager
def shop(folder: Path, *changes: tuple[str, str]) -> Iterator[Shop]:
    """`changes` are replacements in the pipeline file."""
    folder.mkdir()
    text = (ROOT / "configs/marketplace.toml").read_text()
    for old, new in changes:
        if old not in text:
            raise SystemExit(f"marketplace.toml has no {old}")
        text = text.replace(old, new, 1)
    (folder / "marketplace.toml").write_text(text)
    opened = Shop(folder)
    try:
        yield opened
    finally:
        for name in opened.processes:
            opened.kill(name)
