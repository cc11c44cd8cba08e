"""The tables of configs/orders-archive.toml, computed by DuckDB: duckdb_orders.py ARCHIVE OUT --threads N

It keeps one delivery of each version, and stops each order before its first missing one. It does
not look for forks or repeated ids, and keeps no evidence.
"""

import argparse
from pathlib import Path

import duckdb

EVENTS = """
CREATE TEMP TABLE events AS
SELECT * FROM (
    SELECT DISTINCT ON (aggregate_id, version)
        aggregate_id, version, event_type, CAST(occurred_at AS DATE) AS day, fields.customer_id, fields.currency,
        CASE event_type WHEN 'OrderRefunded' THEN -fields.amount_cents ELSE fields.amount_cents END AS paid,
        coalesce(list_sum(list_transform(fields.items, lambda line: line.qty)), fields.qty) AS qty,
        coalesce(list_sum(list_transform(fields.items, lambda line: line.qty * line.price_cents)),
                 fields.qty * fields.price_cents) AS cost
    FROM (
        SELECT *, json_transform(payload, '{"customer_id": "VARCHAR", "currency": "VARCHAR", "amount_cents": "BIGINT",
            "qty": "BIGINT", "price_cents": "BIGINT", "items": [{"qty": "BIGINT", "price_cents": "BIGINT"}]}') AS fields
        FROM read_parquet(?)
    )
)
QUALIFY version = row_number() OVER (PARTITION BY aggregate_id ORDER BY version)
"""

TABLES = {
    "order_summary": """
        SELECT aggregate_id, max(version) AS version,
            coalesce(lower(substr(max_by(event_type, version) FILTER (event_type <> 'ItemAdded'), 6)), 'placed') AS status,
            max(customer_id) AS customer_id, coalesce(max(currency), 'USD') AS currency,
            CAST(coalesce(sum(cost), 0) AS BIGINT) AS total_cents, CAST(coalesce(sum(qty), 0) AS BIGINT) AS item_count,
            CAST(coalesce(sum(paid), 0) AS BIGINT) AS paid_cents
        FROM events GROUP BY ALL""",
    "finance_daily": """
        SELECT day, CAST(sum(greatest(paid, 0)) AS BIGINT) AS gross_cents,
            CAST(sum(greatest(-paid, 0)) AS BIGINT) AS refunds_cents
        FROM events WHERE paid IS NOT NULL GROUP BY ALL""",
}


def main(ways: dict[str, str]) -> None:
    """Each of `ways` makes the table `events`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--way", choices=ways, default=next(iter(ways)))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as database:
        database.execute(f"SET threads = {arguments.threads}; SET preserve_insertion_order = false")
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        database.execute(ways[arguments.way], [f"{arguments.archive}/*.parquet"])
        for name, query in TABLES.items():
            database.sql(query).write_parquet(f"{arguments.out}/{name}.parquet", compression="zstd")


if __name__ == "__main__":
    main({"raw": EVENTS})
