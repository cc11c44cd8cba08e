"""The workload as Kafka records, and DuckDB's answer for them."""

from pathlib import Path

import duckdb
from replay import Workload, apart, rewrite

LINES = """
COPY (
    SELECT aggregate_id, json_object(
        'event_id', event_id, 'aggregate_id', aggregate_id, 'version', version, 'event_type', event_type,
        'schema_version', schema_version, 'occurred_at', strftime(occurred_at::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%gZ'),
        'payload', payload::JSON)
    FROM read_parquet($files)
) TO $target (FORMAT csv, DELIMITER '\t', QUOTE '', ESCAPE '', HEADER false)"""


def export(archive: Path, target: Path) -> None:
    target.mkdir()
    files = f"{archive}/*.parquet"
    duckdb.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    duckdb.execute(LINES, {"files": files, "target": f"{target}/deliveries.tsv"})
    [(count,)] = duckdb.execute("SELECT count(*) FROM read_parquet(?)", [files]).fetchall()
    (target / "count").write_text(str(count))


def answer(workload: Workload, archive: Path) -> Path:
    workload.peer(archive)
    return workload.data / "answers" / archive.name


class Deliveries:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.archive = workload.part(1)
        folder = workload.cached("lines", lambda to: apart(export, self.archive, to))
        self.lines = folder / "deliveries.tsv"
        self.count = int((folder / "count").read_text())

    def topic(self, purpose: str) -> str:
        return f"foldline-bench-{self.workload.data.name}-{purpose}"

    def answer(self, count: int) -> Path:
        """The folder of DuckDB's tables for the first `count` deliveries."""
        if count >= self.count:
            return answer(self.workload, self.archive)
        query = f"FROM read_parquet($files) LIMIT {count}"
        prefix = self.workload.cached(f"first-{count}", lambda to: apart(rewrite, query, self.archive, to))
        return answer(self.workload, prefix)
