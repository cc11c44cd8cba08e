"""More events than the memory holds: stored as Parquet and then used as a service's past, and generated on the way."""

import functools
import json
import re
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
from measure import FOLDLINE, ROOT, alternate, run
from replay import CORES, Workload, apart
from serving.logs import Log
from serving.server import serve

from scaling.compacted import deliveries

# Of free disk, for each order.
STORED_BYTES, GENERATED_BYTES = 1100, 280
TOTALS = "SELECT count(*), sum(total_cents), sum(paid_cents), sum(hash({}, total_cents, paid_cents)) FROM {}"


def need_disk(scratch: Path, size: int) -> None:
    if (free := shutil.disk_usage(scratch).free) < size:
        raise SystemExit(f"this needs {size / 1e9:.0f} GB, and {scratch} has {free / 1e9:.0f}; set TMPDIR")


def generate(scratch: Path, orders: int) -> None:
    def shop(seed: int) -> None:
        folder = scratch / f"shop-{seed}"
        run([FOLDLINE, "gen", "orders", folder, "--orders", orders // CORES, "--seed", seed, "--house-accounts", 0])
        (folder / "events").rename(scratch / f"events/{seed}")

    (scratch / "events").mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(shop, range(1, CORES + 1)))


def check(scratch: Path, old_orders: int) -> None:
    """Compares every order with the generator's own account of it, and lists some that can be cancelled."""
    with duckdb.connect(config={"memory_limit": "2GB"}) as database:
        database.execute("SET enable_progress_bar = false")
        database.execute((scratch / "out/duckdb.sql").read_text())
        files = [f"{scratch}/shop-*/authority/*.parquet"]
        expected = database.execute(TOTALS.format("order_id", "read_parquet(?)"), files).fetchall()
        if (found := database.sql(TOTALS.format("aggregate_id", "order_summary")).fetchall()) != expected:
            raise SystemExit(f"order_summary adds up to {found}, and the generator's orders to {expected}")
        query = "SELECT aggregate_id FROM order_summary WHERE status <> 'cancelled' ORDER BY hash(aggregate_id) LIMIT ?"
        ids = database.execute(query, [old_orders]).fetchall()
        (scratch / "old-orders").write_text("".join(f"{row[0]}\n" for row in ids))


def service_config() -> str:
    """The example service, behind the archive and with the rules that only the archive's events need."""
    rules = (ROOT / "configs/orders-archive.toml").read_text()
    older = re.findall(r"\[aggregates\.order\.events\.Order(?:Refunded|Shipped)\].*?\n\n", rules, flags=re.DOTALL)
    text = (ROOT / "configs/orders.toml").read_text().replace('from = ["log"]', 'from = ["archive", "log"]')
    return "\n".join([text, *older, '[sources.archive]\ntype = "files"\nurl = "events"\n'])


def command_rates(scratch: Path, seconds: int) -> None:
    config, ids = scratch / "service.toml", (scratch / "old-orders").read_text().splitlines(keepends=True)
    config.write_text(service_config())
    log = Log("sqlite", scratch, "")
    with serve(config, scratch / "data", "command") as server:
        for turn, (rate, share) in enumerate([(5000, 0.25), (5000, 0.5), (0, 0.5), (0, 1.0)]):
            (own := scratch / "own-orders").write_text("".join(ids[turn::4]))
            count = 5000 * seconds
            result = log.send([server], rate=rate, commands=count, old_orders=own, old_share=share, stale_share=0)
            if result["overloaded"] or abs(result["old_accepted"] / count - share) > 0.05:
                raise SystemExit(f"the commands were not all accepted: {result}")
            name = f"{share:.0%} on old orders, {f'at {rate:,}/s' if rate else 'unpaced'}"
            print(f"{name:32}{result['commands_per_second']:8,.0f} commands/s (target 5,000),", end=" ")
            print(f"p99 {result['command_ms']['p99']:.0f} ms, {server.anonymous_bytes() >> 20} MiB", flush=True)


def report_stored(scratch: Path, quick: bool, usual: Workload) -> None:
    orders, mebibytes, seconds = (200_000, 320, 1) if quick else (50_000_000, 4096, 20)
    need_disk(scratch, orders * STORED_BYTES)
    print(f"\nstored: {orders:,} orders under --memory {mebibytes}MiB", flush=True)
    config, printed = Workload(None, orders, scratch).pipeline(), scratch / "printed.json"
    places, raw = {"ARCHIVE": scratch / "events", "OUT": scratch / "out"}, usual.part(1)
    small = alternate({"usual": functools.partial(usual.foldline, raw)}, 1 if quick else 5)["usual"]
    run([FOLDLINE, "replay", usual.pipeline(), "--json"], {**places, "ARCHIVE": raw}, allowed=3, output=printed)
    usual_rate = deliveries(printed) / small.seconds
    print(f"{f'{usual.orders:,} orders':32}{small}  {usual_rate:12,.0f} events/s", flush=True)
    generate(scratch, orders)

    def replay(name: str, limit: int, target: str) -> None:
        shutil.rmtree(scratch / "out")
        cost = run([FOLDLINE, "replay", config, "--memory", f"{limit}MiB", "--json"], places, output=printed)
        apart(check, scratch, 21_000 * seconds)
        rate = deliveries(printed) / cost.seconds
        print(f"{name:32}{cost}  {rate:12,.0f} events/s, {rate / usual_rate:.2f} of that ({target})", flush=True)

    replay("raw", mebibytes, f"targets 0.5, and {mebibytes * 1.1:.0f} MiB")
    cost = run([FOLDLINE, "compact", config, "--memory", f"{mebibytes}MiB", "--remove-originals"], places)
    print(f"{f'compact {deliveries(printed):,} events':32}{cost}", flush=True)
    replay("compacted", mebibytes, "target 1024 MiB")

    times = []
    for order in (scratch / "old-orders").read_text().split()[: 3 if quick else 50]:
        times.append(run([FOLDLINE, "history", config, "order", order, "--json"], places, output=printed).seconds)
        versions = [event["version"] for event in json.loads(printed.read_text())["events"]]
        if not versions or versions != list(range(1, len(versions) + 1)):
            raise SystemExit(f"the history of {order} has the versions {versions}")
    middle, most = statistics.median(times) * 1000, max(times) * 1000
    print(f"{'history':32}median {middle:.0f} ms, slowest {most:.0f} ms (target 100)", flush=True)
    command_rates(scratch, seconds)


def report_generated(scratch: Path, quick: bool) -> None:
    orders, memory = (400_000, "320MiB") if quick else (200_000_000, "4GiB")
    need_disk(scratch, orders * GENERATED_BYTES)
    print(f"\ngenerated: {orders:,} orders under --memory {memory}", flush=True)
    # It fails unless the totals are the generator's.
    command = [FOLDLINE, "gen", "replay", scratch / "shop", "--orders", orders, "--memory", memory, "--json"]
    cost = run(command, output=scratch / "printed.json")
    events = deliveries(scratch / "printed.json")
    print(f"{f'{events:,} events':32}{cost}  {events / cost.seconds:12,.0f} events/s with the generator", flush=True)
