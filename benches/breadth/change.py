"""The time from one new event's file until `foldline run` has published it in large views."""

import json
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import duckdb
from measure import FOLDLINE
from replay import CORES
from serving.logs import expect
from serving.server import PATIENCE

from breadth.bench import Bench, Reading
from breadth.jobs import CHANGE
from breadth.replays import Trial

INTERVAL = "10ms"
CHANGES = 9


def await_applied(process: subprocess.Popen[bytes], manifest: Path, events: int) -> None:
    deadline = time.perf_counter() + PATIENCE
    while not manifest.exists() or json.loads(manifest.read_bytes())["counts"]["applied"] < events:
        if process.poll() is not None or time.perf_counter() > deadline:
            raise SystemExit(f"foldline run has not published {events} events")
        time.sleep(0.002)


def one_change(bench: Bench) -> None:
    for size, events in bench.sizes(CHANGE.small, CHANGE.large).items():
        trial = Trial(CHANGE, bench.place("change", size))
        data, manifest = trial.place / "data", trial.place / "out/manifest.json"
        shutil.copytree(CHANGE.archive.make(bench.data, events), data, copy_function=os.link)
        trial.write_pipeline(data, top=f'commit_interval = "{INTERVAL}"', source=f'poll_interval = "{INTERVAL}"')
        trial.write_peer(data)
        # Each becomes its driver's dearest ride, and so changes every view.
        changes = f"""SELECT * REPLACE (event_id || '-again' AS event_id, version + 1 AS version, cents + 50000 AS cents)
            FROM '{data}/events/000.parquet' WHERE version = 2 QUALIFY row_number() OVER (PARTITION BY aggregate_id) = 1
            ORDER BY event_id LIMIT 1"""
        for number in range(CHANGES):
            duckdb.execute(f"COPY ({changes} OFFSET {number}) TO '{data}/change-{number}.parquet'")

        waits = []
        command = [str(FOLDLINE), "run", str(trial.config), "--workers", str(CORES)]
        environment = {**os.environ, "FOLDLINE_LOG": "warn"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                await_applied(process, manifest, events)
                for number in range(CHANGES):
                    time.sleep(0.1)
                    started = time.perf_counter()
                    (data / f"change-{number}.parquet").rename(data / f"events/change-{number}.parquet")
                    await_applied(process, manifest, events + number + 1)
                    waits.append(time.perf_counter() - started)
                process.terminate()
                expect("the exit status of foldline run", process.wait(PATIENCE), 0)
            finally:
                process.kill()
        anew = trial.peer().seconds
        trial.compare()
        text = f"median {statistics.median(waits) * 1000:,.0f} ms, worst {max(waits) * 1000:,.0f} ms"
        bench.report(Reading("change", events, "events", f"{text}; DuckDB computes anew in {anew * 1000:,.0f} ms"))
