"""The latency of each HTTP route, for one client that waits for each answer."""

import http.client
import json
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import duckdb
from serving.logs import expect
from serving.server import PATIENCE, Server, attempts, serve

from breadth.bench import Bench, Reading
from breadth.jobs import JOBS
from breadth.replays import prepare

MOST_REQUESTS = 2_000

# Beside the meters from files, which make the table large: claims in the log, each with a saga that waits.
SERVICE = """
[sources.log]
type = "log"

[aggregates.claim]
from = ["log"]
state = { cents = "bigint default 0" }
events.Filed = { fields = { cents = "bigint" }, set.cents = "payload.cents" }
events.Raised = { fields = { cents = "bigint" }, set.cents = "state.cents + payload.cents" }
commands.file = { route = "/claims/{id}", creates = true, fields = { cents = "bigint" }, emit = "Filed" }
commands.raise = { fields = { cents = "bigint" }, emit = "Raised" }

[sagas.review]
on = "claim.Filed"
id = "aggregate_id"
steps = [{ name = "approve", wait = true, result = { yes = "boolean" } }]

[queries.meter]
route = "/meters/{id}"
"""

PLAIN = [
    "/staleness",
    "/audit",
    "/console",
    "/console/api/flow",
    "/openapi.json",
    "/health",
    "/ready",
    "/status",
    "/metrics",
]


@dataclass(frozen=True)
class Route:
    """`path` and `right` take the number of the request; the latter also the answer."""

    path: Callable[[int], str]
    right: Callable[[int, Any], bool] | None = None
    body: str | None = None


def measure(server: Server, route: Route, seconds: float, most: int) -> list[float]:
    waits: list[float] = []
    method, deadline = "POST" if route.body else "GET", time.perf_counter() + seconds
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
        connection.connect()
        for number in range(most):
            path, started = route.path(number), time.perf_counter()
            connection.request(method, path, route.body)
            response = connection.getresponse()
            answer = response.read()
            waits.append(time.perf_counter() - started)
            if response.status not in (200, 201) or (route.right and not route.right(number, json.loads(answer))):
                raise SystemExit(f"{method} {path} answered {response.status}: {answer[:500]!r}")
            if time.perf_counter() > deadline:
                break
    return waits


def reads(first: list[dict[str, Any]], sample: list[dict[str, Any]]) -> dict[str, Route]:
    """The arguments are DuckDB's rows: the first by key, and some from all over the table."""

    def row(number: int) -> dict[str, Any]:
        return sample[number % len(sample)]

    def by_key(prefix: str, right: Callable[[dict[str, Any], Any], bool]) -> Route:
        return Route(lambda n: f"{prefix}/{row(n)['aggregate_id']}", lambda n, answer: right(row(n), answer))

    def page(limit: int) -> Route:
        return Route(lambda _: f"/tables/meter?limit={limit}", lambda _, answer: answer["rows"] == first[:limit])

    return {
        "GET /tables/TABLE/KEY": by_key("/tables/meter", lambda row, answer: answer["row"] == row),
        "GET a query's route": by_key("/meters", lambda row, answer: row.items() <= answer.items()),
        "GET /tables/TABLE, 100 rows": page(100),
        "GET /tables/TABLE, 1,000 rows": page(1000),
        "GET /history, from files": by_key(
            "/history/meter", lambda row, answer: answer["events"][-1]["state"]["watt_hours"] == row["watt_hours"]
        ),
        "GET /history, from the log": Route(
            lambda _: "/history/claim/c0", lambda _, answer: answer["events"][-1]["state"]["cents"] == 105
        ),
        **{f"GET {path}": Route(path.format) for path in PLAIN},
    }


def rows(query: str) -> list[dict[str, Any]]:
    with duckdb.connect() as database:
        relation = database.sql(query)
        return [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]


def at_size(bench: Bench, size: str, events: int) -> None:
    trial = prepare(bench, "http", JOBS["parquet"], size, events)
    trial.config.write_text(trial.config.read_text() + SERVICE)
    trial.peer()
    answer = f"FROM '{trial.place}/answer/meter.parquet'"
    first, sample = (rows(f"{answer} ORDER BY {order} LIMIT 1000") for order in ("aggregate_id", "hash(aggregate_id)"))
    seconds = (0.1 if bench.quick else 0.3) * bench.rounds

    with serve(trial.config, trial.place / ".foldline/wide", None) as server:

        def report(name: str, route: Route, most: int = MOST_REQUESTS * bench.rounds) -> int:
            waits = measure(server, route, seconds, most)
            text = (
                f"{name}: median {statistics.median(waits) * 1000:,.2f} ms, {len(waits) / sum(waits):,.1f} requests/s"
            )
            bench.report(Reading("http", events, "events", text))
            return len(waits)

        for _ in attempts("the archive to be committed"):
            if server.metric("applied_total") >= events:
                break
        filed = report("POST a command's route", Route("/claims/c{}".format, body='{"cents": 100}'))
        raised = report("POST /commands", Route("/commands/claim/raise/c{}".format, body='{"cents": 5}'), filed)
        for _ in attempts("the sagas to start"):
            if len(table(server, "review")) == filed:
                break
        report("POST a saga's approval", Route("/commands/review/approve/c{}".format, body='{"yes": true}'), filed)
        for name, route in reads(first, sample).items():
            report(name, route)
        expect("the sum of the claims", sum(row["cents"] for row in table(server, "claim")), 100 * filed + 5 * raised)


def table(server: Server, name: str) -> list[dict[str, Any]]:
    pages = [server.get(f"/tables/{name}", limit=1000)]
    while pages[-1]["next"]:
        pages.append(server.get(f"/tables/{name}", limit=1000, after=pages[-1]["next"]))
    return [row for page in pages for row in page["rows"]]


def routes(bench: Bench) -> None:
    job = JOBS["parquet"]
    for size, events in bench.sizes(job.small, job.large).items():
        at_size(bench, size, events)
