"""Runs checkout sagas while their payment service and their runners are killed, and has the reconciliations judge."""

import argparse
import json
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from market.shop import SKUS, Shop, place, request, shop
from serving.logs import expect
from serving.server import attempts

FAULTS = ["--hang", 0.02, "--fail", 0.05, "--lose-reply", 0.02, "--garble", 0.02, "--late", 0.02, "--delay-ms", 2500]
# With few attempts, some charges are given up and land later.
CHANGES = [("attempts = 6", "attempts = 3"), ('first = "250ms" }', 'first = "250ms" }\nwatch = "6s"')]
SHORT_TIMEOUTS = [
    (f'command = "{name}"\n', f'command = "{name}"\ntimeout = "2s"\nwatch = "6s"\n')
    for name in ["stock.reserve", "order.confirm"]
]
MALFORMED = """
INSERT INTO events (stream_type, stream_id, version, event_id, event_type, event_schema, payload, metadata, occurred_at)
VALUES ('order', 'malformed', 1, 'malformed', 'OrderPlaced', 1, '{"sku": "s1", "qty": "two', ?, ?)"""
TRIGGER = {"triggers": [{"name": "checkout", "id": "malformed", "input": '{"payload.sku": "s1", "payload.qty": "two'}]}
ROUNDS = 10


def inject_malformed(market: Shop) -> None:
    """The service refuses such a payload, so one is also written into the log behind its back."""
    status = request(market.servers["commands"], "POST", "/orders", '{"sku": "s1", "qty": "two')
    expect("the answer to a malformed order", status, HTTPStatus.BAD_REQUEST)
    with closing(sqlite3.connect(market.folder / "data/log.sqlite", timeout=30)) as log, log:
        log.execute(MALFORMED, [json.dumps(TRIGGER), time.time_ns() // 1000])


def torment(market: Shop, orders: int, switches: list[object]) -> None:
    dice, commands = random.Random(1), market.serve("commands", "command")
    switches = [*FAULTS, *switches, "--notify", f"{commands.url}/commands/checkout/charge"]
    market.environment["PAYMENTS_TIMEOUT"] = "500ms"
    market.payments(*switches)
    # It runs out near the end.
    market.stock(commands, orders * 17 // 10 // SKUS)
    for index in range(2):
        market.serve(f"runner-{index}", "saga", "--share", f"{index}/2")
    for turn in range(ROUNDS):
        names = [f"o{turn}-{number}" for number in range(orders // ROUNDS)]
        fields = (
            {"sku": f"s{dice.randrange(SKUS)}", "qty": dice.randint(1, 3), "amount_cents": dice.randint(1, 105_000)}
            for _ in names
        )
        place(commands, zip(names, fields, strict=True))
        # Sagas are now between their reservation and their charge, and at every other step.
        if turn % 3 == 0:
            market.kill("payments")
            time.sleep(0.3)
            market.payments(*switches)
        elif turn % 3 == 1:
            market.kill(f"runner-{turn % 2}")
            market.serve(f"runner-{turn % 2}", "saga", "--share", f"{turn % 2}/2")
        if turn == ROUNDS // 2:
            inject_malformed(market)
        for name in dice.sample(names, len(names) // 20):
            request(commands, "POST", f"/orders/{name}/cancel", "")
        time.sleep(0.2)
    for _ in attempts("the sagas to end"):
        listed = market.ask("sagas")
        if listed["open"] == listed["counts"]["parked"]:
            break
        time.sleep(0.5)


def judge(market: Shop, orders: int) -> Counter[str]:
    """Gives the breaks by reconciliation."""
    calls = market.servers["payments"].get("/requests")["requests"]
    for name in ["runner-0", "runner-1", "commands"]:
        market.stop(name)
    summary = market.rebuild()
    expect("the provider's requests after a rebuild", market.servers["payments"].get("/requests")["requests"], calls)
    expect("the rejects", summary["unresolved_rejects"], 1)
    ends = market.counts("SELECT status, count(*) FROM checkout GROUP BY 1 ORDER BY 1")
    expect(
        "the number of sagas that ended or are parked",
        ends["completed"] + ends["compensated"] + ends["parked"],
        orders + 1,
    )
    print(f"  {dict(ends)}")
    for reason, count in market.counts(
        "SELECT reason, count(*) FROM checkout WHERE status = 'parked' GROUP BY 1"
    ).items():
        expect("whether a parked saga says why", bool(reason), True)
        print(f"  {count:6} parked: {reason}")
    events = market.counts("SELECT event_type, count(*) FROM checkout_events GROUP BY 1")
    print(f"  { ({kind: events[kind] for kind in ['AttemptFailed', 'OutcomeUnknown', 'Signalled', 'SucceededLate']}) }")
    expect("whether any outcome was in doubt", events["OutcomeUnknown"] > 0, True)
    breaks = market.counts("SELECT name, count(*) FROM foldline_breaks GROUP BY 1")
    print(f"  breaks: {dict(breaks) or 'none'}; calls during the rebuild: none", flush=True)
    return breaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="1,000 sagas in place of 10,000")
    orders = 1_000 if parser.parse_args().quick else 10_000
    # Unwinding stops the servers, and deletes the data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="foldline-", dir=os.environ.get("TMPDIR") or "/var/tmp") as scratch:
        print(f"{orders:,} sagas, and a provider that deduplicates and can be asked", flush=True)
        with shop(Path(scratch, "careful").resolve(), *CHANGES, *SHORT_TIMEOUTS) as market:
            torment(market, orders, [])
            expect("the breaks", judge(market, orders), {})
        print("The same, with both switched off", flush=True)
        with shop(Path(scratch, "careless").resolve(), *CHANGES, *SHORT_TIMEOUTS) as market:
            torment(market, orders, ["--no-deduplication", "--no-look-up"])
            expect("whether double charges are found", judge(market, orders)["double_charges"] > 0, True)
    print("\nEvery result is right.")


if __name__ == "__main__":
    main()
