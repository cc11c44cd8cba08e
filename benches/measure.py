"""Times whole processes."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDLINE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/foldline"


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:6.2f} s {self.mebibytes:6.0f} MiB"


def run(
    command: Sequence[object],
    environment: Mapping[str, object] | None = None,
    allowed: int = 0,
    output: Path = Path(os.devnull),
) -> Cost:
    """The wall time and peak memory of a command, which must exit with 0 or `allowed`. It prints to `output`."""
    variables = {**os.environ, **{name: str(value) for name, value in (environment or {}).items()}}
    started = time.perf_counter()
    with output.open("wb") as printed:
        process = subprocess.Popen([str(word) for word in command], env=variables, stdout=printed)
    try:
        _, status, usage = os.wait4(process.pid, 0)
    except BaseException:
        process.kill()
        raise
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, allowed):
        raise SystemExit(f"{command[0]} exited with {process.returncode}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def alternate(runners: Mapping[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """Each runner's median over `rounds`, taking turns so that all meet the same machine."""
    costs = [{name: runner() for name, runner in runners.items()} for _ in range(rounds)]
    return {
        name: Cost(
            statistics.median(turn[name].seconds for turn in costs),
            statistics.median(turn[name].mebibytes for turn in costs),
        )
        for name in runners
    }
