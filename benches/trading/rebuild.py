"""Rebuilds a table in PostgreSQL, beside a projector that upserts for each event."""

import time
from itertools import batched
from pathlib import Path

import duckdb
import psycopg
from measure import FOLDLINE, run
from serving.logs import expect

SINK = '[sinks.store]\ntype = "postgres"\nurl = "${POSTGRES}"\ntables = ["order_summary"]\n'
TABLE = "CREATE TABLE projected (aggregate_id text PRIMARY KEY, version bigint, last_event text) WITH (fillfactor = 80)"
UPSERT = """INSERT INTO projected VALUES (%b, %b, %b) ON CONFLICT (aggregate_id)
DO UPDATE SET version = excluded.version, last_event = excluded.last_event WHERE excluded.version > projected.version"""


def report_rebuild(folder: Path, url: str, orders: int) -> None:
    """The peer has the events in memory already, folds nothing, and pipelines a prepared statement."""
    run([FOLDLINE, "gen", "orders", folder, "--orders", orders])
    config = folder / "orders.toml"
    config.write_text(config.read_text().partition("[views]")[0] + SINK)
    query = "SELECT CAST(aggregate_id AS text), version, event_type FROM read_parquet(?)"
    events = duckdb.execute(query, [f"{folder}/events/**/*.parquet"]).fetchall()
    with psycopg.connect(url) as connection:
        connection.execute(TABLE)
        started = time.perf_counter()
        for batch in batched(events, 500, strict=False):
            connection.cursor().executemany(UPSERT, batch)
            connection.commit()
        theirs = len(events) / (time.perf_counter() - started)
        ours = len(events) / run([FOLDLINE, "replay", config]).seconds
        totals = "SELECT count(*), sum(version) FROM {}"
        found = [connection.execute(totals.format(name)).fetchone() for name in ["orders.order_summary", "projected"]]
        expect("the rebuilt table", *found)
    print(f"{len(events):,} events: the projector {theirs:,.0f}/s, Foldline {ours:,.0f}/s,", end=" ")
    print(f"{ours / theirs:.1f} times as many (target 10)", flush=True)
