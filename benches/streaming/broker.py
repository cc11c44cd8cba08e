"""The broker and its topics."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from measure import ROOT

from streaming.programs import java, output

# As in Kafka's own start script.
JVM = "-Xms1g -Xmx1g -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35"


@dataclass(frozen=True)
class Broker:
    address: str

    def topics(self, action: str, *names: str) -> str:
        return output([*java("clients"), "-XX:TieredStopAtLevel=1", "Topics", self.address, action, *names])

    def holding(self, topic: str, records: int) -> str | None:
        """The topic's id, if it has just so many records."""
        identity, _, found = self.topics("describe", topic).partition(" ")
        return identity if found == str(records) else None

    def load(self, topic: str, lines: Path, records: int, padded_to: int = 0) -> None:
        print(f"loading {topic}", file=sys.stderr)
        jvm = [*java("clients"), "-XX:+UseParallelGC", "-Xmx512m"]
        output([*jvm, "Load", self.address, topic, lines, records, padded_to])
        # Otherwise the kernel writes the topic out during a timed run.
        os.sync()


@contextmanager
def private_broker(parent: Path) -> Iterator[Broker]:
    script = ROOT / "scripts/kafka"
    with tempfile.TemporaryDirectory(prefix="broker-", dir=parent) as folder:
        try:
            output([script, "start", folder], {"FOLDLINE_KAFKA_JVM": JVM, **os.environ})
            variables = dict(line.split("=", 1) for line in Path(folder, "env").read_text().splitlines())
            yield Broker(variables["FOLDLINE_KAFKA"])
        finally:
            output([script, "kill", folder])
