"""Checks Foldline against public data whose answers were computed elsewhere: check_public_data.py FOLDER

FOLDER/road-fines holds the Road Traffic Fine Management Process log (M. de Leoni and F. Mannhardt,
Eindhoven University of Technology) as CSV, with a pipeline for it. FOLDER/parquet holds files of the
Apache Parquet project's parquet-testing. FOLDER/debezium holds change events from the tests of Apache
Flink's Kafka connector, which are read by the manual's recipe.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import duckdb

FOLDLINE = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parent.parent / "target")) / "release/foldline"
DECLARED = {"BLOB": "text", "VARCHAR": "text", "FLOAT": "double", "INTEGER[]": "int[]"}
SPARK_MICROSECONDS = [1704070800000000, 1704141296123456, 1735599600000000, 253402225200000000, 9089380393200000000]


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise SystemExit(f"{what}: {actual!r}, and not {expected!r}")


def replay(pipeline: Path, status: int, out: Path) -> tuple[dict[str, int], duckdb.DuckDBPyConnection]:
    command = [str(FOLDLINE), "replay", str(pipeline), "--json"]
    done = subprocess.run(command, env={"OUT": str(out)}, stdout=subprocess.PIPE, check=False)
    expect(f"exit status of {pipeline}, {done.stdout!r}", done.returncode, status)
    database = duckdb.connect()
    database.execute((out / "duckdb.sql").read_text())
    return json.loads(done.stdout), database


def check_fines(folder: Path, out: Path) -> None:
    summary, database = replay(folder / "fines.toml", 3, out)
    counts = [summary[name] for name in ("deliveries", "applied", "gaps", "rejected", "breaks")]
    expect("counts", counts, [561_470, 561_470, 0, 0, 50])
    expect(
        "fines", database.sql("SELECT count(*), sum(paid) FROM fine").fetchall()[0], (150_370, Decimal("3601464.53"))
    )
    known = database.read_csv(str(folder / "known_mismatches.csv"), all_varchar=True).fetchall()
    expect(
        "breaks", sorted(database.sql("SELECT key, actual, expected FROM foldline_breaks").fetchall()), sorted(known)
    )


def check_parquet(file: Path, scratch: Path) -> None:
    described = duckdb.execute("DESCRIBE FROM read_parquet(?)", [str(file)]).fetchall()
    columns = ", ".join(
        f'"{name}" = "{DECLARED.get(kind, kind).replace("UBIG", "BIG")}"' for name, kind, *_ in described
    )
    pipeline = scratch / f"{file.stem}.toml"
    pipeline.write_text(
        f'name = "check"\ntables.t = {{ url = {json.dumps(str(file))}, columns = {{ {columns} }} }}\n'
        'sinks.out = { type = "parquet", url = "${OUT}", tables = ["t"] }\n'
    )
    _, database = replay(pipeline, 0, scratch / file.stem)
    stated = duckdb.execute("SELECT num_rows FROM parquet_file_metadata(?)", [str(file)]).fetchall()[0]
    expect(f"rows of {file.name}", database.sql("SELECT count(*) FROM t").fetchall()[0], stated)
    if "decimal" in file.name:
        expect(file.name, database.sql("SELECT sum(value) FROM t").fetchall()[0], (Decimal("300.00"),))
    if "int96" in file.name:
        times = database.sql("SELECT list(epoch_us(a) ORDER BY a) FROM t").fetchall()[0]
        expect(file.name, times, ([*SPARK_MICROSECONDS, None],))


def check_debezium(folder: Path, scratch: Path) -> None:
    recipes = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
    text = re.findall(r'name = "products".*?(?=```)', recipes, re.DOTALL)[0]
    text = text.replace('name = "text"', 'name = "text", description = "text"')
    text = text.replace("set = {", 'set = { description = "payload.description",')
    text = re.sub('"s3://.*"', lambda _: json.dumps(str(folder / "changes.json")), text)
    pipeline = scratch / "products.toml"
    pipeline.write_text(text.replace('"out"', '"${OUT}"'))
    _, database = replay(pipeline, 0, scratch / "products")
    rows = database.sql("SELECT aggregate_id::BIGINT, name, description, round(weight, 3) FROM product").fetchall()
    expect("products", sorted(rows), database.read_csv(str(folder / "expected_final_table.psv"), sep="|").fetchall())


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    files = sorted((folder / "parquet").glob("*.parquet"))
    with tempfile.TemporaryDirectory() as scratch:
        check_fines(folder / "road-fines", Path(scratch) / "fines")
        check_debezium(folder / "debezium", Path(scratch))
        for file in files:
            check_parquet(file, Path(scratch))
    print(f"The road fines, Debezium's changes and {len(files)} Parquet files give their stated answers.")


if __name__ == "__main__":
    main()
