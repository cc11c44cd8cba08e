"""Reads a loaded topic to its end: Foldline, two peers that do the same job, and consumers that only count."""

import functools
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb
from measure import Cost, alternate, run
from replay import CORES, apart

from streaming.broker import Broker
from streaming.deliveries import Deliveries
from streaming.engine import Pipeline, kafka_source
from streaming.programs import java, librdkafka_counter

# An order takes about 300 bytes. The rest keeps full collections rare; Streams' cache leaves more old garbage.
HEAP_PER_ORDER = {"streams": 600, "flink": 450}

TOTALS = """
FROM (SELECT count(*), sum(version), sum(total_cents), sum(item_count), sum(paid_cents) FROM read_parquet($orders)),
     (SELECT count(*), sum(gross_cents), sum(refunds_cents) FROM read_parquet($days))"""


@dataclass(frozen=True)
class Heaps:
    """In MiB. None is a heap that fits the number of orders."""

    streams: int | None
    flink: int | None


def check_totals(peer: str, printed: str, answer: Path) -> None:
    files = {"orders": f"{answer}/order_summary.parquet", "days": f"{answer}/finance_daily.parquet"}
    [totals] = duckdb.execute(TOTALS, files).fetchall()
    if printed.split() != [str(total) for total in totals]:
        raise SystemExit(f"{peer} gave the totals {printed}, and DuckDB {totals}")


@dataclass(frozen=True)
class Race:
    broker: Broker
    topic: str
    deliveries: Deliveries
    answer: Path

    def timed(self, command: Callable[[str], Sequence[object]]) -> tuple[Cost, str]:
        """What a command costs and prints. It is given an empty folder."""
        with tempfile.TemporaryDirectory(prefix="peer-", dir=self.deliveries.workload.data) as folder:
            printed = Path(folder, "printed")
            return run(command(folder), output=printed), printed.read_text().strip()

    def jvm(self, peer: str, heap: int | None) -> list[str]:
        """The young generation is fixed, so that the rest of the heap is for state."""
        heap = heap or 256 + self.deliveries.workload.orders * HEAP_PER_ORDER[peer] // 2**20
        sizes = [f"-Xms{heap}m", f"-Xmx{heap}m", "-Xmn160m", "-XX:MetaspaceSize=128m"]
        return [*java(peer, "orders"), "-XX:+UseParallelGC", *sizes]

    def streams(self, heap: int | None) -> Cost:
        application = f"{self.topic}-{uuid.uuid4().hex}"
        words = [*self.jvm("streams", heap), "StreamsOrders", self.broker.address, self.topic, self.deliveries.count]
        cost, printed = self.timed(lambda folder: [*words, CORES, folder, application, self.deliveries.workload.orders])
        self.broker.topics("drop", f"{application}-orders-changelog", f"{application}-days-changelog")
        apart(check_totals, "Kafka Streams", printed, self.answer)
        return cost

    def flink(self, heap: int | None) -> Cost:
        words = [*self.jvm("flink", heap), "FlinkOrders", self.broker.address, self.topic, CORES]
        cost, printed = self.timed(lambda folder: [*words, folder])
        apart(check_totals, "Flink", printed, self.answer)
        return cost

    def count(self, program: Sequence[object]) -> Cost:
        cost, printed = self.timed(lambda _: [*program, self.broker.address, self.topic, CORES])
        if printed.split()[:1] != [str(self.deliveries.count)]:
            raise SystemExit(f"{program[-1]} counted {printed}, not {self.deliveries.count} records")
        return cost


def report(broker: Broker, deliveries: Deliveries, heaps: Heaps | None, rounds: int) -> None:
    """Without `heaps`, Kafka Streams and Flink are left out."""
    topic = deliveries.topic("drain")
    if not broker.holding(topic, deliveries.count):
        broker.topics("renew", topic)
        broker.load(topic, deliveries.lines, deliveries.count)
    race = Race(broker, topic, deliveries, deliveries.answer(deliveries.count))
    pipeline = Pipeline.of(deliveries.workload, "drain", kafka_source(broker.address, topic))

    counters: dict[str, list[object]] = {
        "bare Java consumer": [*java("clients"), "-XX:+UseParallelGC", "-Xms256m", "-Xmx256m", "Count"]
    }
    if program := librdkafka_counter():
        counters["bare librdkafka consumer"] = [program]
    ceilings = {name: functools.partial(race.count, words) for name, words in counters.items()}
    peers: dict[str, Callable[[], Cost]] = {}
    if heaps:
        peers = {"Kafka Streams": lambda: race.streams(heaps.streams), "Flink": lambda: race.flink(heaps.flink)}

    print(f"\ndrain: {deliveries.count:,} events, medians of {rounds} alternating runs", flush=True)
    # Untimed, so that the first runner does not meet a cold broker.
    race.count(counters["bare Java consumer"])
    costs = alternate({"Foldline": pipeline.replay_afresh, **ceilings, **peers}, rounds)
    pipeline.check(race.answer)
    for name, cost in costs.items():
        print(f"{name:26}{cost} {deliveries.count / cost.seconds:12,.0f} events/s")

    ours = costs["Foldline"]
    if peers:
        peer = min(peers, key=lambda name: costs[name].seconds)
        print(f"Foldline has {costs[peer].seconds / ours.seconds:.2f} times the speed of {peer} (target 5),", end=" ")
        print(f"in {ours.mebibytes / costs[peer].mebibytes:.2f} of its memory (target 0.33)")
    ceiling = min(ceilings, key=lambda name: costs[name].seconds)
    print(f"Foldline has {costs[ceiling].seconds / ours.seconds:.2f} of the speed of the {ceiling}", flush=True)
