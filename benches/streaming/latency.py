"""Feeds a running Foldline at a fixed rate, and reads how long events took to reach its tables."""

import os

from streaming.broker import Broker
from streaming.deliveries import Deliveries
from streaming.engine import Pipeline, kafka_source
from streaming.programs import java, output

RATE = 100_000
WARM_UP_SECONDS = 10
# A small young generation keeps the producer's pauses near a millisecond.
JVM = ["-XX:+UseSerialGC", "-Xms256m", "-Xmx256m", "-Xmn32m", "-XX:+AlwaysPreTouch"]


def report(broker: Broker, deliveries: Deliveries, seconds: int) -> None:
    count = min(RATE * seconds, deliveries.count)
    topic, warm_up = deliveries.topic("latency"), deliveries.topic("warm-up")
    answer = deliveries.answer(count)
    broker.topics("renew", topic, warm_up)
    pipeline = Pipeline.of(deliveries.workload, "latency", kafka_source(broker.address, topic))
    pipeline.clear()
    os.sync()

    print(f"\nlatency: {count:,} uncompressed events at {RATE:,} a second", flush=True)
    with pipeline.serve() as service:
        service.ready()
        feeds = [warm_up, min(RATE * WARM_UP_SECONDS, count), topic, count]
        printed = output([*java("clients"), *JVM, "Pace", broker.address, deliveries.lines, RATE, *feeds])
        service.wait("the last delivery", lambda: service.status()["counts"]["deliveries"] >= count)
        status = service.status()
    broker.topics("drop", topic, warm_up)
    if status["counts"]["deliveries"] != count:
        raise SystemExit(f"Foldline counted {status['counts']['deliveries']} deliveries of {count}")
    pipeline.check(answer)

    rate, acknowledged = map(int, printed.split())
    print(f"{'producer':26}{rate:,} events/s, p99 {acknowledged} ms until the broker's answer")
    figures = "p50 {p50:.1f} ms, p99 {p99:.1f} ms (target 50), max {max:.1f} ms, of {count:,} measured"
    print(f"{'Foldline':26}{figures.format_map(status['latency_ms'])}", flush=True)
