"""Promotes a rebuild and rolls it back under load, checking every read; and plants faults that must block it."""

import http.client
import json
import random
import re
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

import duckdb
from measure import FOLDLINE, ROOT, run
from serving.logs import CONFIG, expect
from serving.server import PATIENCE, Server, attempts, serve

CLIENTS = 4
# For each client. A turn is one command and three reads.
TURNS_A_SECOND = 50
FIRST, CANDIDATE = "g1", "currency"
TABLES = ["order_summary", "past_summary"]
NEW_COLUMNS = [f"new-column:{table}.currency" for table in TABLES]

Json = dict[str, Any]


def edited(text: str, old: str, new: str) -> str:
    changed, count = re.subn(old, new, text, flags=re.MULTILINE)
    if not count:
        raise SystemExit(f"the example pipelines no longer have {old}")
    return changed


def rules(has_currency: bool) -> str:
    """The example service and, beside its orders, past ones from an archive that has both schemas."""
    live, past = CONFIG.read_text(), (ROOT / "configs/orders-archive.toml").read_text()
    past = past[past.index("[sources.") : past.index("[views]")]
    past = past.replace("aggregates.order", "aggregates.past").replace("order_summary", "past_summary")
    if has_currency:
        return live + past
    live = edited(live, r'^(schema|upcast\.1\.currency) = .*\n|, currency = "text default \'USD\'"', "")
    past = edited(past, r"^upcast\.1\.currency = .*", "upcast.1 = {}")
    return edited(live + past, r"^currency = .*\n", "")


def make_archive(folder: Path, orders: int) -> int:
    """Gives its number of deliveries. The file one.parquet holds just one event, from the middle of its order."""
    run([FOLDLINE, "gen", "orders", folder / "generated", "--orders", orders, "--house-accounts", 0])
    (folder / "events").mkdir()
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.read_parquet(f"{folder}/generated/events/**/*.parquet", hive_partitioning=False).create_view("events")
        chosen = "(SELECT min(event_id) FROM events WHERE event_type = 'ItemAdded' AND version = 2)"
        for name, test in {"most": "<>", "one": "="}.items():
            database.sql(f"FROM events WHERE event_id {test} {chosen}").to_parquet(f"{folder}/events/{name}.parquet")
        return len(database.table("events"))


@dataclass
class Order:
    id: str
    # The row that each acknowledged command has left, from version 1 on.
    rows: list[Json]
    latest_read: int = 0


@dataclass
class Client:
    """The only writer of its orders, so it knows each row that they have ever had."""

    dice: random.Random
    orders: list[Order] = field(default_factory=list)
    reads: Counter[str] = field(default_factory=Counter)
    generations: list[str] = field(default_factory=list)
    commands: int = 0
    paid_cents: int = 0
    position: str = ""
    slowest: float = 0

    def ask(self, connection: http.client.HTTPConnection, path: str, body: Json | None = None) -> Json:
        started = time.perf_counter()
        connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None)
        response = connection.getresponse()
        text = response.read().decode()
        if response.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
            raise SystemExit(f"{path} answered {response.status}: {text}")
        if not body:
            generation = response.headers["foldline-generation"]
            self.slowest = max(self.slowest, time.perf_counter() - started)
            self.reads[generation] += 1
            if [generation] != self.generations[-1:]:
                self.generations.append(generation)
        return dict(json.loads(text))

    def command(self, connection: http.client.HTTPConnection) -> Order:
        qty, price = self.dice.randint(1, 5), self.dice.randint(1, 9999)
        item = {"sku": "S1", "qty": qty, "price_cents": price}
        if not self.orders or self.orders[-1].rows[-1]["status"] == "paid":
            receipt = self.ask(connection, "/orders", {"items": [item]})
            self.orders.append(Order(receipt["order_id"], []))
            row: Json = {"status": "placed", "total_cents": qty * price, "item_count": qty, "paid_cents": 0}
        else:
            path, row = f"/orders/{self.orders[-1].id}", dict(self.orders[-1].rows[-1])
            if len(self.orders[-1].rows) > 1 and self.dice.random() < 0.3:
                receipt = self.ask(connection, f"{path}/pay", {"amount_cents": row["total_cents"]})
                row.update(status="paid", paid_cents=row["total_cents"])
                self.paid_cents += row["total_cents"]
            else:
                receipt = self.ask(connection, f"{path}/items", item)
                row.update(total_cents=row["total_cents"] + qty * price, item_count=row["item_count"] + qty)
        order = self.orders[-1]
        order.rows.append(row)
        expect(f"the version in a receipt for {order.id}", receipt["version"], len(order.rows))
        self.commands, self.position = self.commands + 1, receipt["position"]
        return order

    def read(self, connection: http.client.HTTPConnection, order: Order, least: int = 0) -> None:
        """The row must be one that was acknowledged, and no older than any that was read before."""
        query = f"?min_version={least}" if least else ""
        row = self.ask(connection, f"/tables/order_summary/{order.id}{query}")["row"]
        what, least = f"{order.id} in {self.generations[-1]}", max(least, order.latest_read)
        if not least <= row["version"] <= len(order.rows):
            raise SystemExit(f"{what} has version {row['version']}, and should have {least} to {len(order.rows)}")
        expected = {**order.rows[row["version"] - 1], "currency": None if self.generations[-1] == FIRST else "USD"}
        expect(what, {name: row.get(name) for name in expected}, expected)
        order.latest_read = row["version"]

    def work(self, server: Server, ending: threading.Event) -> None:
        due = time.perf_counter()
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
            while not ending.wait(max(due - time.perf_counter(), 0)):
                due += 1 / TURNS_A_SECOND
                order = self.command(connection)
                self.read(connection, order, len(order.rows))
                self.read(connection, order)
                self.read(connection, self.dice.choice(self.orders))


@dataclass(frozen=True)
class Load:
    clients: list[Client]
    work: list[Future[None]]

    def attempts(self, what: str) -> Iterator[None]:
        for _ in attempts(what):
            for failed in filter(Future.done, self.work):
                failed.result()
            yield

    def hold(self, generation: str, seconds: float) -> None:
        """Waits until every client has read from this generation for so long."""
        since = None
        for _ in self.attempts(f"{generation} to answer"):
            if all(client.generations[-1:] == [generation] for client in self.clients):
                since = since or time.perf_counter()
                if time.perf_counter() - since >= seconds:
                    break


@contextmanager
def steady_load(server: Server) -> Iterator[Load]:
    clients, ending = [Client(random.Random(seed)) for seed in range(CLIENTS)], threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:
        work = [pool.submit(client.work, server, ending) for client in clients]
        try:
            yield Load(clients, work)
        finally:
            ending.set()
        for each in work:
            each.result()


@dataclass(frozen=True)
class Operator:
    folder: Path

    def write(self, name: str, text: str) -> Path:
        config = self.folder / f"{name}.toml"
        config.write_text(text)
        return config

    def do(self, verb: str, name: str, *words: str, status: int = 0) -> Json:
        """Runs a command with the pipeline file of this name."""
        command = [str(FOLDLINE), verb, f"{self.folder}/{name}.toml", "--data", f"{self.folder}/data", "--json", *words]
        ran = subprocess.run(command, capture_output=True, check=False, text=True, timeout=PATIENCE)
        if ran.returncode != status:
            raise SystemExit(f"{verb} of {name} exited with {ran.returncode}, not {status}:\n{ran.stdout}{ran.stderr}")
        return dict(json.loads(ran.stdout.splitlines()[-1])) if ran.stdout else {}

    def generations(self) -> Json:
        return self.do("generations", FIRST)

    def rebuild(self, name: str, text: str, status: int = 0) -> Json:
        self.write(name, text)
        return self.do("rebuild", name, "--name", name, status=status)

    def promote(self, name: str, status: int = 0) -> Json:
        return self.do("promote", name, name, *(f"--accept={column}" for column in NEW_COLUMNS), status=status)

    def refuse(self, what: str, name: str, cause: str) -> Json:
        """Fails unless the promotion is refused for an obstacle whose name starts with `cause`."""
        diff = self.promote(name, status=1)
        names = [obstacle["name"] for obstacle in diff["obstacles"] if not obstacle["is_accepted"]]
        if not any(own.startswith(cause) for own in names):
            raise SystemExit(f"{what} was refused for {names}, and not for {cause}")
        expect(f"the list of switches after {what}", self.generations()["switches"], [])
        print(f"{what:26}not promoted: {', '.join(names)}", flush=True)
        return diff


def plant_faults(operator: Operator, order: Order, one_event: Path) -> None:
    cent = f"CASE WHEN aggregate_id = '{order.id}' AND version = 2 THEN 1 ELSE 0 END"
    operator.rebuild("cent", rules(True).replace('"state.total_cents + ', f'"{cent} + state.total_cents + ', 1))
    diff = operator.refuse("a one-cent error", "cent", "changed:order_summary.total_cents")
    expect("the number of rows that a cent has changed", sum(table["changed"] for table in diff["tables"]), 1)

    aside = one_event.rename(operator.folder / one_event.name)
    operator.rebuild("hole", rules(True), status=3)
    operator.refuse("a hole in the archive", "hole", "new-gap:past/")
    aside.rename(one_event)


def compare(operator: Operator) -> None:
    built = operator.rebuild(CANDIDATE, rules(True))
    diff = operator.do("diff", CANDIDATE, CANDIDATE, status=3)
    expect("the list of differences", [obstacle["name"] for obstacle in diff["obstacles"]], NEW_COLUMNS)
    for table in diff["tables"]:
        expect(f"the rows of {table['name']} that differ", table["missing"] + table["extra"] + table["changed"], 0)
        if table["name"] in TABLES and not {"total_cents", "paid_cents", "status"} <= set(table["identical_columns"]):
            raise SystemExit(f"of {table['name']}, only {table['identical_columns']} are identical")
    identical = sum(len(table["identical_columns"]) for table in diff["tables"])
    print(f"{'the upcaster':26}{built['deliveries']:,} events rebuilt; currency is new, {identical} columns identical")


def report(scratch: Path, quick: bool) -> None:
    orders, seconds = (2_000, 0.5) if quick else (100_000, 5)
    print(f"\ncut-over: a service with {orders:,} archived orders, under commands and reads", flush=True)
    with tempfile.TemporaryDirectory(prefix="cutover-", dir=scratch) as name:
        operator = Operator(Path(name))
        archived, one_event = make_archive(operator.folder, orders), operator.folder / "events/one.parquet"
        with serve(operator.write(FIRST, rules(False)), operator.folder / "data", None) as server:
            started = time.perf_counter()
            with steady_load(server) as load:
                load.hold(FIRST, seconds)
                # A comparison is made at a commit, which must have the event that gets the wrong cent.
                order = load.clients[0].orders[0]
                needed = archived + server.get(f"/orders/{order.id}", min_version=2)["as_of_seq"]
                for _ in load.attempts("a commit with the first order's second event"):
                    if any(own["counts"]["deliveries"] >= needed for own in operator.generations()["generations"]):
                        break
                plant_faults(operator, order, one_event)
                compare(operator)
                for what, generation in {"promoted": CANDIDATE, "rolled back": FIRST}.items():
                    asked = time.perf_counter()
                    operator.promote(CANDIDATE) if generation == CANDIDATE else operator.do("rollback", FIRST)
                    load.hold(generation, 0)
                    print(f"{what:26}{generation} answers after {time.perf_counter() - asked:.1f} s", flush=True)
                    load.hold(generation, seconds)
            took, clients = time.perf_counter() - started, load.clients

            for client in clients:
                expect("the order of the generations that answered", client.generations, [FIRST, CANDIDATE, FIRST])
            positions = "&".join(f"min_position={client.position}" for client in clients)
            gross = sum(day["gross_cents"] for day in server.get(f"/tables/finance_daily?{positions}")["rows"])
            expect("the sum of gross_cents", gross, sum(client.paid_cents for client in clients))

    commands, reads = sum(client.commands for client in clients), sum((own.reads for own in clients), Counter[str]())
    print(
        f"{'the load':26}{commands:,} commands and {reads.total():,} reads in {took:.0f} s,",
        f"{reads[CANDIDATE]:,} of them from {CANDIDATE}; none failed or wrong,",
        f"the slowest read {max(client.slowest for client in clients) * 1000:,.0f} ms",
        flush=True,
    )
