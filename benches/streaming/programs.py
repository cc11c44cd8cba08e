"""Builds the programs in benches/peers on first use, and gives their command lines."""

import functools
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from measure import ROOT

PEERS = ROOT / "benches/peers"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foldline"
EVERY_JVM = [
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
    "-Djava.net.preferIPv4Stack=true",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:+DisplayVMOutputToStderr",
]


def output(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} exited with {done.returncode}")
    return done.stdout.strip()


@functools.cache
def java(*folders: str) -> tuple[str, ...]:
    """To be followed by JVM options and a class. The first folder has the pom.xml."""
    classpath = output([ROOT / "scripts/classpath", *(PEERS / folder for folder in folders)])
    return ("java", "-cp", classpath, *EVERY_JVM)


def librdkafka_counter() -> Path | None:
    """None without a C compiler, or without micromamba to install librdkafka."""
    prefix, source = CACHE / "librdkafka", PEERS / "count.c"
    installed, program = (prefix / "include/librdkafka").exists(), prefix / "count"
    if not shutil.which("cc") or not (installed or shutil.which("micromamba")):
        return None
    if not installed:
        channel = ["--override-channels", "--channel", "conda-forge"]
        output(["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *channel, "librdkafka"])
    if not program.exists() or program.stat().st_mtime < source.stat().st_mtime:
        library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lrdkafka"]
        output(["cc", "-std=gnu23", "-O2", "-pthread", source, "-o", program, *library])
    return program
