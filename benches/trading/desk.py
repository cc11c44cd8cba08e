"""One profile of the brokerage: its service, its load, and the proof that it ends right."""

import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from measure import FOLDLINE, ROOT
from serving.logs import expect
from serving.server import Server, attempts, serve
from streaming.programs import output

from trading.services import Services


@dataclass
class Desk:
    server: Server
    services: Services
    file: list[object]
    accounts: int
    reports: list[dict[str, Any]] = field(default_factory=list)

    def trade(self, **options: object) -> dict[str, Any]:
        settings = {"seed": len(self.reports), "accounts": self.accounts, **options}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        self.reports.append(json.loads(output([FOLDLINE, "gen", "brokerage", self.server.url, *words])))
        return self.reports[-1]

    def kill_stores(self, **options: object) -> None:
        """Kills every server in the middle of a load, and starts it again."""
        with ThreadPoolExecutor() as pool:
            before = self.server.metric("commands_total", "accepted")
            load = pool.submit(self.trade, seconds=6, **options)
            for _ in attempts("the load"):
                if self.server.metric("commands_total", "accepted") > before + 100 or load.done():
                    break
            self.services.tell("kill", *self.services.names)
            time.sleep(1)
            self.services.tell("start", *self.services.names)
            load.result()

    def breaks(self) -> dict[str, int]:
        return {each["name"]: each["count"] for each in self.server.get("/status")["breaks"] if each["count"]}

    def settle(self) -> None:
        """Waits until nothing is behind, failing or open, and nothing is found."""
        quiet_since, epoch = time.perf_counter(), None
        for _ in attempts("an end without findings"):
            status = self.server.get("/status")
            lags = [self.server.get("/staleness")["lag_events"], *(sink["since"] for sink in status["sinks"])]
            findings = [status["gaps"], status["unresolved_rejects"], status["errors"], self.breaks()]
            if any([status["troubles"], status["epoch"] != epoch, *lags, *findings]):
                quiet_since, epoch = time.perf_counter(), status["epoch"]
            elif time.perf_counter() - quiet_since > 1.5:
                return
            time.sleep(0.2)

    def check_totals(self, server: Server) -> None:
        """Against what the generator has worked out by itself. It cannot know how the matcher fills."""
        text = server.text("/tables/ledgers/USD")
        ledgers = {row["ledger"]: row["balance"] * 100 for row in json.loads(text, parse_float=Decimal)["rows"]}
        for ledger in [] if any(report["member_orders"] for report in self.reports) else ["fee", "clearing"]:
            found = ledgers["fees" if ledger == "fee" else ledger]
            expect(f"the {ledger} cents", found, sum(report[f"{ledger}_cents"] for report in self.reports))


@contextmanager
def desk(folder: Path, services: Services, profile: str, accounts: int, *options: str) -> Iterator[Desk]:
    """At the end, a rebuild of all tables from the first event must find nothing either."""
    config, data = folder / "configs/brokerage.toml", folder / "data"
    config.parent.mkdir()
    config.write_text((ROOT / "configs/brokerage.toml").read_text())
    with serve(config, data, None, "--profile", profile, *options) as server:
        opened = Desk(server, services, [config, "--data", data, "--profile", profile], accounts)
        opened.trade(seconds=0)
        opened.settle()
        yield opened
    output([FOLDLINE, "replay", *opened.file, "--rebuild"])
    with serve(config, data, "query", "--profile", profile) as server:
        opened.check_totals(server)
        orders = 0
        page: dict[str, Any] = {"next": ""}
        while page["next"] is not None:
            page = server.get("/tables/orders", limit=1000, **({"after": page["next"]} if page["next"] else {}))
            orders += len(page["rows"])
        expect("the number of orders", orders, sum(report["orders"] for report in opened.reports))


@contextmanager
def beside(command: list[object]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
