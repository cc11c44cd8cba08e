"""Rows a second into each sink, over a whole replay with one event for each row."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import FOLDLINE, Cost, alternate, run
from serving.logs import expect
from streaming.programs import output
from trading.services import private_services

from breadth import minio
from breadth.bench import Bench, Reading
from breadth.jobs import ROWS
from breadth.replays import Trial, prepare

# The small and the large number of rows. DynamoDB's stand-in is far slower than the sink.
SIZES = {
    "parquet": (20_000, 2_000_000),
    "s3": (20_000, 2_000_000),
    "postgres": (10_000, 300_000),
    "valkey": (10_000, 300_000),
    "dynamodb": (100, 1_000),
    "kafka": (10_000, 500_000),
    "opensearch": (2_000, 50_000),
}
IN_JAVA = ("kafka", "opensearch")

READ_BACK = """
[tables.served]
sink = "out"
table = "meter"

[tables.answer]
url = "answer/meter.parquet"
columns = { aggregate_id = "text", version = "bigint", watt_hours = "bigint", peak = "bigint", alarms = "bigint", tariff = "text" }

[reconcile.served]
expected = "SELECT * FROM answer"
actual = "SELECT * FROM served"
key = ["aggregate_id"]
"""

# Each message becomes a row again.
CONSUME = """
name = "consume"
sinks.out = { type = "parquet", url = "out" }

[sources.topic]
type = "kafka"
brokers = "$brokers"
topics = ["$topic"]
envelope = { event_type = "'Row'", payload = "*" }

[aggregates.meter]
from = ["topic"]
state = { watt_hours = "bigint", peak = "bigint", alarms = "bigint", tariff = "text" }

[aggregates.meter.events.Row]
fields = { watt_hours = "bigint", peak = "bigint", alarms = "bigint", tariff = "text null" }
set = { watt_hours = "payload.watt_hours", peak = "payload.peak", alarms = "payload.alarms", tariff = "payload.tariff" }
"""


@contextmanager
def server(kind: str, scratch: Path) -> Iterator[str]:
    """Its address."""
    if kind == "parquet":
        yield ""
    elif kind == "s3":
        with minio.private_minio(scratch) as address:
            yield address
    else:
        with private_services(scratch, kind) as services:
            yield services.url(kind)


def settings(kind: str, address: str, name: str) -> str:
    if kind in ("parquet", "s3"):
        return f'type = "parquet"\nurl = "{f"s3://foldline/{name}" if kind == "s3" else "out"}"'
    return f'type = "{kind}"\n{"brokers" if kind == "kafka" else "url"} = "{address}"'


def check(kind: str, address: str, name: str, trial: Trial) -> None:
    trial.peer()
    config = trial.place / "read-back.toml"
    if kind == "parquet":
        trial.compare()
    elif kind == "s3":
        script = output([*minio.CURL, f"http://{address}/foldline/{name}/duckdb.sql"])
        answer = f"FROM '{trial.place}/answer/meter.parquet'"
        differing = (
            f"SELECT count(*) FROM ((FROM meter EXCEPT ALL {answer}) UNION ALL ({answer} EXCEPT ALL FROM meter))"
        )
        printed = output([*minio.DUCKDB, "-csv", "-c", f"{minio.login(address)};\n{script}\n{differing}"])
        expect("the number of rows that differ on S3", printed.splitlines()[-1], "0")
    elif kind == "kafka":
        config.write_text(CONSUME.replace("$brokers", address).replace("$topic", f"{name}.meter"))
        run([FOLDLINE, "replay", config])
        trial.compare()
    else:
        # A replay reads the store before it writes to it, and a break makes it exit with 3.
        config.write_text(trial.config.read_text() + READ_BACK)
        run([FOLDLINE, "replay", config])


def sink(kind: str, bench: Bench) -> None:
    case = f"sink-{kind}"
    # Under a new name, each replay finds the sink empty.
    names = (f"wide{number}" for number in itertools.count())
    with server(kind, bench.scratch) as address:
        name = ""

        def replay(trial: Trial, data: Path) -> Cost:
            nonlocal name
            name = next(names)
            trial.write_pipeline(data, name=name, sink=settings(kind, address, name))
            return trial.foldline()

        for size, rows in bench.sizes(*SIZES[kind]).items():
            trial = prepare(bench, case, ROWS, size, rows)
            runner = functools.partial(replay, trial, ROWS.archive.folder(bench.data, rows))
            seconds = alternate({case: runner}, bench.rounds)[case].seconds
            check(kind, address, name, trial)
            bench.report(Reading(case, rows, "rows", f"{seconds:.3f} s, {rows / seconds:,.0f} rows/s"))
