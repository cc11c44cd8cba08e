"""Starts Foldline behind the events that an outage left, and times it until it is ready."""

import shutil

from streaming.broker import Broker
from streaming.deliveries import Deliveries
from streaming.engine import Pipeline, kafka_source

RATE = 8_000
SIZE = 700


def report(broker: Broker, deliveries: Deliveries, outage: int) -> None:
    count = min(RATE * outage, deliveries.count)
    topic = deliveries.topic("backlog")
    answer = deliveries.answer(count)
    pipeline = Pipeline.of(deliveries.workload, "backlog", kafka_source(broker.address, topic))

    # The state from before the outage is kept under the topic's id, so that a loaded topic can be used again.
    saved = pipeline.state.with_name("before")
    identity = broker.holding(topic, count)
    if not identity or not (saved / identity).exists():
        broker.topics("renew", topic)
        pipeline.replay_afresh()
        broker.load(topic, deliveries.lines, count, SIZE)
        identity = broker.holding(topic, count)
        if not identity:
            raise SystemExit(f"{topic} does not hold the {count} records that were sent")
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(pipeline.state, saved / identity)
    pipeline.clear()
    shutil.copytree(saved / identity, pipeline.state)

    print(f"\nbacklog: {count:,} events of {SIZE} bytes, from {outage} s at {RATE:,} a second", flush=True)
    with pipeline.serve() as service:
        cost = service.ready()
        # Before it stops, since ready means that the backlog is published.
        pipeline.check(answer)
    print(f"{'until ready':26}{cost} {count / cost.seconds:12,.0f} events/s (target 30 s)", flush=True)
