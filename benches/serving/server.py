"""Runs `foldline serve`, and asks it questions."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from measure import FOLDLINE

PATIENCE = 120


def attempts(what: str) -> Iterator[None]:
    """Goes on, with pauses, until the caller leaves the loop or has waited too long for `what`."""
    deadline = time.perf_counter() + PATIENCE
    while time.perf_counter() < deadline:
        yield
        time.sleep(0.02)
    raise SystemExit(f"waited {PATIENCE} s for {what}")


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def text(self, path: str, not_yet: HTTPStatus = HTTPStatus.ACCEPTED) -> str:
        for _ in attempts(f"GET {path}"):
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                body = response.read().decode()
            if response.status != not_yet:
                break
        if response.status != HTTPStatus.OK:
            raise SystemExit(f"GET {path} answered {response.status}: {body}")
        return body

    def get(self, path: str, **query: object) -> dict[str, Any]:
        return dict(json.loads(self.text(f"{path}?{urlencode(query)}" if query else path)))

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series of foldline_NAME, or of those with this label."""
        series = re.findall(rf"^foldline_{name}\{{(.*?)\}} (\S+)", self.text("/metrics"), re.MULTILINE)
        if not series and not label:
            raise SystemExit(f"GET /metrics has no foldline_{name}")
        return sum(float(value) for labels, value in series if label in labels)

    def anonymous_bytes(self) -> int:
        """Resident memory without mapped files, which the kernel can take back."""
        [kibibytes] = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kibibytes) * 1024


@contextmanager
def serve(config: Path, data: Path, roles: str | None, *options: str) -> Iterator[Server]:
    """A server that is ready. If anything fails while it runs, the end of its log is printed."""
    command = [str(FOLDLINE), "serve", str(config), "--listen", "127.0.0.1:0", "--data", str(data), "--json"]
    command += [*options, "--role", roles] if roles else options
    # The address is logged at this level.
    environment = {**os.environ, "FOLDLINE_LOG": "info"}
    with (
        tempfile.NamedTemporaryFile(dir=config.parent) as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        logged = Path(log.name)
        try:
            for _ in attempts("foldline serve to listen"):
                if address := re.search(rb'"address":"127\.0\.0\.1:(\d+)"', logged.read_bytes()):
                    break
                if process.poll() is not None:
                    raise SystemExit(f"foldline serve exited with {process.returncode} before it listened")
            assert address
            server = Server(process.pid, int(address[1]))
            server.text("/health", not_yet=HTTPStatus.SERVICE_UNAVAILABLE)
            yield server
            process.terminate()
            if process.wait(PATIENCE) != 0:
                raise SystemExit(f"foldline serve exited with {process.returncode}")
        except Exception, SystemExit:
            print(*logged.read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.kill()
