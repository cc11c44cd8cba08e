"""Replays a compacted archive beside DuckDB, and rebuilds a generation from event 0 and from a checkpoint."""

import functools
import json
import shutil
import sys
from pathlib import Path

from duckdb_compacted import WAYS
from measure import FOLDLINE, ROOT, Cost, alternate, run
from replay import CORES, Workload, apart, compare

NEW_VIEW = "[views]\nby_status = 'SELECT status, count(*) AS orders FROM order_summary GROUP BY status'"


def deliveries(summary: Path) -> int:
    return int(json.loads(summary.read_text().splitlines()[-1])["deliveries"])


def rebuild_rates(scratch: Path, workload: Workload, archives: dict[str, Path]) -> None:
    config, printed = scratch / "kept.toml", scratch / "summary.json"
    for name, archive in archives.items():
        places = {"ARCHIVE": archive, "OUT": scratch / f"out-{name}"}
        text = f'checkpoints = "checkpoints-{name}"\n{workload.pipeline().read_text()}'
        config.write_text(text)
        run([FOLDLINE, "replay", config, "--json"], places, allowed=3, output=printed)
        events = deliveries(printed)
        config.write_text(text.replace("[views]", NEW_VIEW))
        for start, flags in [("event 0", []), *([("a checkpoint", ["--from-checkpoint"])] if name == "raw" else [])]:
            cost = run([FOLDLINE, "rebuild", config, "--name", f"from{len(flags)}", *flags], places, allowed=3)
            print(f"{f'rebuild {name} from {start}':32}{cost}  {events / cost.seconds:12,.0f} events/s", flush=True)
            run([FOLDLINE, "diff", config, f"from{len(flags)}", "--accept", "new-table:*", "--accept", "gap:*"], places)


def report(scratch: Path, quick: bool, workload: Workload) -> None:
    raw, archive, rounds = workload.part(1), scratch / "compacted", 1 if quick else 5
    shutil.copytree(raw, archive)
    print(f"\ncompacted: {workload.orders:,} orders, medians of {rounds} alternating runs", flush=True)
    places = {"ARCHIVE": archive, "OUT": scratch / "unused"}
    print(f"{'foldline compact':32}{run([FOLDLINE, 'compact', workload.pipeline(), '--remove-originals'], places)}")

    def peer(way: str) -> Cost:
        script = ROOT / "benches/duckdb_compacted.py"
        return run([sys.executable, script, archive, scratch / way, "--threads", CORES, "--way", way])

    peers = {f"DuckDB, compacted, {way}": functools.partial(peer, way) for way in WAYS}
    raw_peer = {"DuckDB, raw": lambda: workload.peer(raw)}
    costs = alternate({**raw_peer, **peers, "Foldline, compacted": lambda: workload.foldline(archive)}, rounds)
    for answer in [workload.data / "answers" / raw.name, *(scratch / way for way in WAYS)]:
        apart(compare, workload.data / "out" / archive.name, [answer])
    for name, cost in costs.items():
        print(f"{name:32}{cost}")
    ours, best = costs["Foldline, compacted"].seconds, min(costs[name].seconds for name in peers)
    print(f"{ours / costs['DuckDB, raw'].seconds:.2f} of DuckDB's time on the raw archive (target 0.2),", end=" ")
    print(f"{ours / best:.2f} of its best on the compacted one (target 1)", flush=True)
    rebuild_rates(scratch, workload, {"raw": raw, "compacted": archive})
