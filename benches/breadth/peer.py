"""Runs a file of SQL in DuckDB, and prints the seconds that it took, without Python's start: peer.py FILE"""

import sys
import time
from pathlib import Path

import duckdb

if __name__ == "__main__":
    script = Path(sys.argv[1]).read_text()
    started = time.perf_counter()
    with duckdb.connect() as database:
        database.execute(script)
        print(time.perf_counter() - started)
