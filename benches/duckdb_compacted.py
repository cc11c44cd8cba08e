"""The tables of duckdb_orders.py from a compacted archive's typed copies: duckdb_compacted.py ARCHIVE OUT --threads N

Both ways leave out the files of the records behind a gap, so the compaction has done most of their sequencing.
"""

import duckdb_orders

COPIES = """
SELECT aggregate_id, version, event_type, CAST(occurred_at AS DATE) AS day,
    foldline_payload_customer_id AS customer_id, foldline_payload_currency AS currency,
    CASE event_type WHEN 'OrderRefunded' THEN -1 ELSE 1 END * foldline_payload_amount_cents AS paid,
    coalesce(foldline_payload_qty, list_sum(list_transform(foldline_payload_items, lambda line: line.qty))) AS qty,
    coalesce(foldline_payload_qty * foldline_payload_price_cents,
             list_sum(list_transform(foldline_payload_items, lambda line: line.qty * line.price_cents))) AS cost
FROM read_parquet(replace(?, '*.parquet', '_compacted/*/*[0-9].parquet'))
"""

WAYS = {
    "distinct": f"CREATE TEMP TABLE events AS SELECT DISTINCT ON (aggregate_id, version) * FROM ({COPIES})",
    # A repeat follows its original.
    "sorted": f"""CREATE TEMP TABLE events AS SELECT * FROM ({COPIES})
        QUALIFY version IS DISTINCT FROM lag(version) OVER () OR aggregate_id <> lag(aggregate_id) OVER ()""",
}

if __name__ == "__main__":
    duckdb_orders.main(WAYS)
