"""How long a command takes to show in each store, as that store's own clients see it."""

import http.client
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

import psycopg
import valkey
from market.shop import request
from serving.server import PATIENCE, Server

# Each gives the number of shares that the probe's account has received.
Reader = Callable[[], int]
SIGNATURE = (
    "AWS4-HMAC-SHA256 Credential=foldline/20270101/us-east-1/dynamodb/aws4_request, SignedHeaders=host, Signature=0"
)


def post(url: str, path: str, body: object, headers: Mapping[str, str]) -> dict[str, Any]:
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json", **headers})
        return dict(json.load(connection.getresponse()))


def postgres_reader(url: str) -> Reader:
    connection = psycopg.connect(url, autocommit=True)
    query = "SELECT qty FROM brokerage.portfolio WHERE account = 'probe'"
    return lambda: sum(qty for (qty,) in connection.execute(query))


def valkey_reader(url: str) -> Reader:
    client: Any = valkey.Valkey.from_url(url)
    return lambda: int(json.loads(client.hget("brokerage:portfolio", '["probe","PROBE"]') or '{"qty": 0}')["qty"])


def opensearch_reader(url: str) -> Reader:
    def read() -> int:
        found = post(url, "/brokerage-holdings/_search", {"query": {"term": {"instrument": "PROBE"}}}, {})
        return sum(hit["_source"]["qty"] for hit in found["hits"]["hits"])

    return read


def dynamodb_reader(url: str) -> Reader:
    def item(table: str, key: str) -> dict[str, Any]:
        headers = {"X-Amz-Target": "DynamoDB_20120810.GetItem", "Authorization": SIGNATURE}
        headers["Content-Type"] = "application/x-amz-json-1.0"
        return dict(post(url, "/", {"TableName": table, "Key": {"foldline_key": {"S": key}}}, headers).get("Item", {}))

    table = item("brokerage.foldline_sink", "control")["tables"]["M"]["holdings"]["S"]
    return lambda: int((item(table, "PROBE") or {"qty": {"N": 0}})["qty"]["N"])


READERS = {
    "postgres": postgres_reader,
    "valkey": valkey_reader,
    "opensearch": opensearch_reader,
    "dynamodb": dynamodb_reader,
}


def p95(seconds: list[float]) -> float:
    return statistics.quantiles(seconds, n=20)[-1] * 1000


@contextmanager
def probing(server: Server, readers: Mapping[str, Reader], pause: float) -> Iterator[dict[str, list[float]]]:
    """Sends a command twenty times a second. A sample runs from before that until a read, one of which follows each
    `pause`, has shown it."""
    sent: list[float] = []
    samples: dict[str, list[float]] = {name: [] for name in readers}
    ending, ended = threading.Event(), threading.Event()
    request(server, "POST", "/accounts/probe/open", '{"risk_limit": 0}')

    def send() -> None:
        try:
            while not ending.wait(0.05):
                sent.append(time.perf_counter())
                if request(server, "POST", "/accounts/probe/shares", '{"instrument":"PROBE","qty":1,"cost":0}') != 200:
                    raise SystemExit("a probe was refused")
        finally:
            ended.set()

    def watch(name: str) -> None:
        own = samples[name]
        while not ended.is_set() or len(own) < len(sent):
            seen, now = readers[name](), time.perf_counter()
            own.extend(now - began for began in sent[len(own) : seen])
            if len(own) < len(sent) and now - sent[len(own)] > PATIENCE:
                raise SystemExit(f"a probe has not reached {name}")
            time.sleep(pause)

    with ThreadPoolExecutor(len(readers) + 1) as pool:
        tasks = [pool.submit(send), *(pool.submit(watch, name) for name in readers)]
        try:
            yield samples
        finally:
            ending.set()
        for task in tasks:
            task.result()
