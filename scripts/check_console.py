"""Drives the console in headless Chromium, against a real service with planted faults.

It uses the `chromium` on the PATH, and the release build of foldline.
"""

import argparse
import http.client
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, Route, expect, sync_playwright

ROOT = Path(__file__).resolve().parent.parent
FOLDLINE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/foldline"
PATIENCE = 60
ADMIN, READER = "admin-admin-admin", "reads-reads-reads"
MARKUP = "<img src=//elsewhere.invalid/x onerror=alert(1)><b id=planted>"
# A double would lose its last digits.
LARGE = "12345678901234567890.10"
PAGES = ["Gaps", "Rejects", "Breaks", "Sagas", "Generations", "Tables", "Timeline", "Overview"]

# Follows the marketplace. The payment service knows no /receipts, so each of those reactions is parked.
MORE = f"""
[sources.topups]
type = "files"
url = "topups"
poll_interval = "200ms"

[aggregates.wallet]
from = ["topups"]
state = {{ balance = "decimal(38,2) default 0", note = "text" }}

[aggregates.wallet.events.Added]
fields = {{ amount = "decimal(38,2)", note = "text null" }}
set = {{ balance = "state.balance + payload.amount", note = "payload.note" }}

[reconcile.limits]
actual = "SELECT aggregate_id, balance FROM wallet WHERE balance > 1000"
key = ["aggregate_id"]

[reactions.receipt]
on = "stock.Restocked"
when = "payload.qty = 13"
call = "payments"
path = "/receipts"

[sinks.lake]
type = "parquet"
url = "out"

[service]
tokens = [
  {{ actor = "ada", token = "{ADMIN}", scopes = ["admin"] }},
  {{ actor = "viewer", token = "{READER}", scopes = ["read"] }},
]
"""


def added(wallet: str, version: int, amount: str, note: str = "top-up") -> str:
    payload = {"amount": amount, "note": note}
    return json.dumps({"aggregate_id": wallet, "version": version, "event_type": "Added", "payload": payload})


def plant(folder: Path, payments: int) -> None:
    rules = (ROOT / "configs/marketplace.toml").read_text().replace("../data/", "").replace(":8090", f":{payments}")
    (folder / "pipeline.toml").write_text(rules + MORE)
    (folder / "new.toml").write_text(rules.replace("END) AS qty", "END) AS qty, count(*) AS moves") + MORE)
    events = [added("saver", version, "2.50") for version in range(1, 131)]
    events += [added("rich", 1, LARGE, MARKUP), added("late", 2, "5"), added(MARKUP, 3, "5")]
    events += [added("bad", 1, MARKUP), added("worse", 1, "plenty")]
    (folder / "topups").mkdir()
    (folder / "topups/1.json").write_text("\n".join(events))


@contextmanager
def started(folder: Path, *words: str) -> Iterator[int]:
    """Gives the port of a foldline that is running."""
    command = [str(FOLDLINE), *words, "--json", "--listen", "127.0.0.1:0"]
    with (
        tempfile.NamedTemporaryFile(dir=folder) as log,
        subprocess.Popen(command, cwd=folder, env={}, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not (address := re.search(r'"address":"[\d.]+:(\d+)"', Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"foldline {words[0]} does not listen:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield int(address[1])
        finally:
            process.kill()


def send(port: int, path: str, body: object = None) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, text, {"Authorization": f"Bearer {ADMIN}"})
        return connection.getresponse().status


def wait_for(port: int, *paths: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while any(send(port, path) != 200 for path in paths):
        if time.monotonic() > deadline:
            raise SystemExit(f"waited {PATIENCE} s for {paths}")
        time.sleep(0.1)


@contextmanager
def traffic(port: int) -> Iterator[None]:
    ending = threading.Event()

    def work() -> None:
        for number in itertools.count():
            send(port, f"/commands/order/place/o{number}", {"sku": "tea", "qty": 1, "amount_cents": 450})
            send(port, f"/orders/o{number // 2}")
            if ending.wait(0.04 + 0.025 * math.sin(time.monotonic() / 3)):
                return

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        ending.set()
        thread.join()


class Console:
    """A tab. It notes every error and every request to another origin."""

    def __init__(self, browser: Browser, port: int, options: argparse.Namespace) -> None:
        self.options, self.origin = options, f"http://127.0.0.1:{port}"
        self.faults: list[str] = []
        # Chromium logs each refusal as an error. These are the statuses that the check is provoking.
        self.provoked: set[int] = set()
        self.page: Page = browser.new_page(viewport={"width": 1440, "height": 900})
        self.page.set_default_timeout(PATIENCE * 1000)
        self.page.on("console", self.note)
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: self.faults.append(f"a script has opened {dialog.message!r}"))
        self.page.route("**/*", self.route)
        self.main = self.page.locator("main")

    def note(self, message: ConsoleMessage) -> None:
        if message.type == "error" and not any(f"status of {status}" in message.text for status in self.provoked):
            self.faults.append(f"{message.text} at {message.location['url']}")

    def route(self, route: Route) -> None:
        url = route.request.url
        if not url.startswith(f"{self.origin}/"):
            self.faults.append(f"a request to {url}")
            route.abort()
        elif self.options.from_disk and (name := re.search(r"/console/(\w+\.\w+)$", url)):
            route.fulfill(path=ROOT / "src/console/page" / name[1])
        else:
            route.continue_()

    @contextmanager
    def refused_with(self, status: int) -> Iterator[None]:
        self.provoked.add(status)
        yield
        self.provoked.remove(status)

    def open(self, token: str, first: str | None = None) -> None:
        with self.refused_with(401):
            self.page.goto(f"{self.origin}/console")
            if first:
                self.look("token")
                self.confirm("Sign in", token=first)
                expect(self.page.get_by_role("dialog")).to_contain_text("not known")
            self.confirm("Sign in", token=token)
            self.shows("Dataflow")

    def go(self, title: str) -> None:
        self.page.locator("nav a", has_text=title).click()
        expect(self.page).to_have_title(re.compile(f"^{title}"))
        expect(self.main).not_to_have_attribute("aria-busy", "true")

    def row(self, text: str) -> Locator:
        return self.main.locator("tbody tr", has_text=text)

    def click(self, name: str, within: Locator | None = None) -> None:
        (within or self.main).locator("a, button").filter(has_text=re.compile(f"^{re.escape(name)}$")).click()

    def confirm(self, button: str, **fields: str) -> None:
        dialog = self.page.get_by_role("dialog")
        for name, value in fields.items():
            dialog.locator(f"[name={name}]").fill(value)
        self.click(button, dialog)

    def shows(self, *texts: str) -> None:
        for text in texts:
            expect(self.main).to_contain_text(text)

    def look(self, name: str) -> None:
        """Checks that nothing has gone wrong so far, and perhaps saves a screenshot in each scheme."""
        expect(self.page.locator("#planted, main img")).to_have_count(0)
        if self.faults:
            raise SystemExit("\n".join([f"before {name}:", *self.faults]))
        if self.options.screenshots:
            for scheme in ("dark", "light"):
                self.page.emulate_media(color_scheme=scheme)
                self.page.screenshot(path=self.options.screenshots / f"{name}-{scheme}.png", full_page=True)


def check_overview(console: Console) -> None:
    console.go("Overview")
    for kind in ["source", "aggregate", "saga", "reaction", "provider", "view", "reconciliation", "sink"]:
        expect(console.main.locator(f".node.{kind}").first).to_be_visible()
    expect(console.main.locator(".node.aggregate .rate", has_text="/s").first).to_be_visible()
    expect(console.main.locator(".node.bad")).to_contain_text("limits")
    for chart in console.main.locator(".chart").all():
        expect(chart.locator(".line").first).to_be_attached()
    console.page.wait_for_timeout(25_000 if console.options.screenshots else 0)
    console.look("overview")


def check_rows(console: Console) -> None:
    console.go("Breaks")
    console.shows("limits", "alarm", LARGE)
    console.look("breaks")
    console.go("Tables")
    console.click("orders")
    console.shows("orders", "confirmed")
    console.look("tables")
    console.click("Next page")
    console.click("First page")
    console.click("wallet")
    console.shows(LARGE, MARKUP)
    console.main.get_by_label("aggregate_id").fill("saver")
    console.click("Find")
    expect(console.main.locator("tbody tr")).to_have_count(1)
    console.click("saver")


def check_timeline(console: Console) -> None:
    console.shows("State at version 100", "250.00 was 247.50")
    console.click("Later events")
    console.shows("State at version 101")
    console.main.get_by_label("version", exact=True).fill("7")
    console.click("Show")
    console.shows("State at version 7", "17.50")
    console.main.locator(".events button").nth(2).click()
    console.shows("State at version 3", "7.50 was 5.00")
    console.main.get_by_label("aggregate", exact=True).select_option("checkout")
    console.main.get_by_label("id", exact=True).fill("o1")
    console.click("Show")
    console.shows("Completed")
    console.look("timeline")


def check_generations(console: Console) -> None:
    console.go("Generations")
    console.click("Compare", console.row("candidate"))
    console.shows("g2 against g1", "new-column:held.moves")
    console.main.get_by_label("new-column:held.moves").check()
    console.look("generations")
    console.click("Promote g2")
    expect(console.page.locator("[name=names]")).to_have_value("new-column:held.moves")
    with console.refused_with(422):
        console.confirm("Promote")
        expect(console.page.get_by_role("dialog")).to_contain_text("not accepted")
        console.look("promote")
    console.confirm("Promote", names="new-column:held.moves\ngap:*\nreject:*\nbreak:*")
    expect(console.row("serving")).to_contain_text("g2")
    console.click("Roll back")
    console.confirm("Roll back")
    expect(console.row("serving")).to_contain_text("g1")
    console.look("switches")


def check_sagas(console: Console) -> None:
    console.go("Sagas")
    expect(console.row("parked")).to_have_count(2)
    console.look("sagas")
    console.click("Resolve", console.row("parked").first)
    console.page.get_by_label("outcome").first.select_option("closed")
    console.confirm("Resolve", reason="sent by post")
    expect(console.row("parked")).to_have_count(1)
    console.row("parked").locator("a").click()
    console.shows("Parked")
    console.click("Retry")
    console.confirm("Retry")
    expect(console.row("Resumed")).to_contain_text("ada")
    console.look("saga")


def check_repairs(console: Console) -> None:
    console.go("Gaps")
    console.shows(MARKUP, "10 s to 1 min")
    console.look("gaps")
    console.click("Skip", console.row("late"))
    console.confirm("Skip", reason="it is lost")
    expect(console.row("late")).to_have_count(0)

    console.go("Rejects")
    console.look("rejects")
    for button, within in [("Redrive", console.row("worse")), ("Redrive all poison", None)]:
        console.click(button, within)
        with console.page.expect_response("**/redrive") as answer:
            console.confirm("Redrive")
        assert answer.value.ok
    console.click("Dismiss", console.row("worse"))
    console.confirm("Dismiss", reason="a test event")
    expect(console.row("worse")).to_have_count(0)
    console.row("bad").locator("a").first.click()
    expect(console.main.locator("pre")).to_contain_text(MARKUP)
    console.look("reject")
    console.click("Correct")
    console.confirm("Deliver", record=added("bad", 1, "9"))
    console.shows("resolved")
    console.go("Rejects")
    console.shows("No rejects")
    console.click("Show resolved")
    expect(console.row("resolved")).to_have_count(2)
    console.look("resolved")


def check_reader(console: Console) -> None:
    console.open(READER)
    with console.refused_with(403):
        console.go("Rejects")
        console.shows("scope admin")
        console.look("denied")
    with console.refused_with(401):
        console.page.get_by_role("button", name="Sign out").click()
        expect(console.page.get_by_role("dialog")).to_contain_text("needs a token")


def check_run(console: Console) -> None:
    console.open(ADMIN)
    for title in PAGES:
        console.go(title)
        expect(console.main.locator(".notice.bad")).to_have_count(0)
    console.go("Breaks")
    console.shows("limits", "rich")
    console.go("Tables")
    console.shows("foldline serve")
    console.look("run")


def check(browser: Browser, folder: Path, options: argparse.Namespace) -> None:
    with started(folder, "payments", "payments") as payments:
        plant(folder, payments)
        with started(folder, "serve", "pipeline.toml", "--data", "data") as port:
            wait_for(port, "/health", "/console/api/gaps")
            for sku, quantity in [("tea", 1_000_000), ("cups", 13), ("pots", 13)]:
                assert send(port, f"/stock/{sku}", {"qty": quantity}) == 200
            rebuild = [str(FOLDLINE), "rebuild", "new.toml", "--data", "data"]
            built = subprocess.run(rebuild, cwd=folder, env={}, capture_output=True, timeout=PATIENCE, check=False)
            assert built.returncode == 3, built.stderr
            console = Console(browser, port, options)
            with traffic(port):
                console.open(ADMIN, first="not-a-known-token")
                check_overview(console)
                wait_for(port, "/orders/o120?min_version=2")
            for part in [check_rows, check_timeline, check_sagas, check_generations, check_repairs]:
                part(console)
            console.page.close()
            reader = Console(browser, port, options)
            check_reader(reader)
            reader.page.close()
    with started(folder, "run", "pipeline.toml", "--data", "data") as port:
        wait_for(port, "/health", "/console/api/gaps")
        check_run(Console(browser, port, options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER", help="save each page there, light and dark")
    parser.add_argument("--from-disk", action="store_true", help="take the page's scripts and styles from src/console")
    options = parser.parse_args()
    chromium = shutil.which("chromium")
    if not chromium or not FOLDLINE.exists():
        raise SystemExit(f"this needs chromium on the PATH, and {FOLDLINE}")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium)) as browser,
    ):
        check(browser, Path(folder), options)
    print("The console works")


if __name__ == "__main__":
    main()
