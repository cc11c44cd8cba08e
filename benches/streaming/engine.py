"""Runs Foldline, as a replay or as a service."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from measure import FOLDLINE, Cost, run
from replay import CORES, Workload, apart, compare

FINDINGS = 3
PATIENCE = 600
FILES = 'type = "files"\nurl = "${ARCHIVE}"'


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen[bytes]
    port: int
    started: float

    def get(self, path: str) -> bytes | None:
        """The body, if the answer is 200."""
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
        except ConnectionError:
            return None

    def status(self) -> dict[str, Any]:
        body = self.get("/status")
        if body is None:
            raise SystemExit("foldline run did not answer GET /status")
        return dict(json.loads(body))

    def wait(self, what: str, reached: Callable[[], bool]) -> None:
        deadline = time.perf_counter() + PATIENCE
        while not reached():
            if self.process.poll() is not None:
                raise SystemExit(f"foldline run exited with {self.process.returncode} before {what}")
            if time.perf_counter() > deadline:
                raise SystemExit(f"waited {PATIENCE} s for {what}")
            time.sleep(0.02)

    def ready(self) -> Cost:
        """The time and the peak memory from the start until GET /ready answers 200."""
        self.wait("readiness", lambda: self.get("/ready") is not None)
        seconds = time.perf_counter() - self.started
        [peak] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return Cost(seconds, int(peak) / 1024)


@dataclass(frozen=True)
class Pipeline:
    """The workload's pipeline with another source. Its checkpoints and output are both under `state`."""

    file: Path
    state: Path

    @classmethod
    def of(cls, workload: Workload, name: str, source: str, checkpoints: bool = True) -> Self:
        folder = workload.data / "runs" / name
        folder.mkdir(parents=True, exist_ok=True)
        pipeline = cls(folder / "orders.toml", folder / "state")
        text = workload.pipeline().read_text()
        if FILES not in text:
            raise SystemExit(f"{workload.pipeline()} has no source with {FILES!r}")
        text = text.replace(FILES, source).replace('"${OUT}"', quoted(pipeline.state / "out"))
        first = f"checkpoints = {quoted(pipeline.state / 'checkpoints')}\n" if checkpoints else ""
        pipeline.file.write_text(first + text)
        return pipeline

    def clear(self) -> None:
        shutil.rmtree(self.state, ignore_errors=True)

    def replay(self) -> Cost:
        return run([FOLDLINE, "replay", self.file, "--workers", CORES], allowed=FINDINGS)

    def replay_afresh(self) -> Cost:
        self.clear()
        return self.replay()

    @contextmanager
    def serve(self) -> Iterator[Service]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [str(FOLDLINE), "run", str(self.file), "--listen", f"127.0.0.1:{port}"]
        started = time.perf_counter()
        quiet = {**os.environ, "FOLDLINE_LOG": "warn"}
        with subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL) as process:
            try:
                yield Service(process, port, started)
                process.terminate()
                if process.wait(PATIENCE) not in (0, FINDINGS):
                    raise SystemExit(f"foldline run exited with {process.returncode}")
            finally:
                process.kill()

    def check(self, answer: Path) -> None:
        apart(compare, self.state / "out", [answer])


def quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def kafka_source(brokers: str, topic: str) -> str:
    return f'type = "kafka"\nbrokers = {quoted(brokers)}\ntopics = [{quoted(topic)}]'


def files_source(archive: Path) -> str:
    return f'type = "files"\nurl = {quoted(archive)}'
