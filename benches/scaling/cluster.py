"""Processes in network namespaces of their own against one process, and the bytes that they exchange."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import duckdb
from measure import FOLDLINE, ROOT, run
from serving.logs import expect
from serving.server import PATIENCE, attempts

MACHINES = 3
FINDINGS = 3
COUNTS = ["deliveries", "applied", "duplicates", "parked", "rejected", "skipped", "gaps"]
# Only a running pipeline gives the ages of gaps.
TABLES = {"order_summary": "*", "finance_daily": "*", "foldline_gaps": "#1, #2, #3, #4", "foldline_rejects": "*"}
# What the interfaces may count beyond `exchanged_bytes`, in headers, acknowledgements and greetings.
OVERHEAD = 1.25
# Traffic that shows a cluster to be in the middle of new input.
BUSY_BYTES = 100_000

Summary = dict[str, Any]


@dataclass(frozen=True)
class Namespace:
    """A network that lasts as long as the process `pid`."""

    pid: int

    def command(self, *words: object) -> list[str]:
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", f"--target={self.pid}", "--net", *user, *map(str, words)]

    def ip(self, *lines: str) -> None:
        if subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines), text=True, check=False).returncode:
            raise SystemExit("the cluster's benchmark needs `ip`, and a kernel with veth and bridges")

    def sent_bytes(self) -> int:
        [counters] = re.findall(r"eth0:(.*)", Path(f"/proc/{self.pid}/net/dev").read_text())
        return int(counters.split()[8])


@contextmanager
def namespace(parent: Namespace | None = None) -> Iterator[Namespace]:
    """Its holder ends with its input, so it goes even if this program is killed."""
    user = ["--map-root-user"] if os.geteuid() and not parent else []
    command = ["unshare", "--net", *user, "sh", "-c", "echo; exec cat"]
    command = parent.command(*command) if parent else command
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise SystemExit("network namespaces are not allowed here: run as root, or allow user namespaces")
        yield Namespace(holder.pid)


@dataclass(frozen=True)
class Network:
    """Machines on one bridge, which is in a namespace too: this machine's own network is never changed."""

    switch: Namespace
    machines: list[Namespace]

    def sent_bytes(self) -> int:
        return sum(machine.sent_bytes() for machine in self.machines)


@contextmanager
def private_network() -> Iterator[Network]:
    if missing := [program for program in ("unshare", "nsenter", "ip") if not shutil.which(program)]:
        raise SystemExit(f"the cluster's benchmark needs {', '.join(missing)}, from util-linux and iproute2")
    with ExitStack() as stack:
        switch = stack.enter_context(namespace())
        machines = [stack.enter_context(namespace(switch)) for _ in range(MACHINES)]
        switch.ip("link add name switch up type bridge")
        for number, machine in enumerate(machines):
            switch.ip(
                f"link add name port{number} type veth peer name eth0 netns {machine.pid}",
                f"link set port{number} master switch up",
            )
            machine.ip(f"address add 10.0.0.{number + 1}/24 dev eth0", "link set eth0 up", "link set lo up")
        yield Network(switch, machines)


class Cluster:
    """One command on the first `size` machines. If anything fails while it runs, the ends of its logs are printed."""

    def __init__(self, network: Network, size: int, verb: str, config: Path) -> None:
        hosts = ",".join(f"10.0.0.{number + 1}:7400" for number in range(size))
        words = [FOLDLINE, verb, config, "--json", "--workers", 1, "--hosts", hosts, "--process"]
        self.commands = [network.machines[number].command(*words, number) for number in range(size)]
        self.logs = [config.parent / f"{number}.log" for number in range(size)]
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        for number in range(len(self.commands)):
            self.start(number)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for number in self.processes:
            self.kill(number)
            if failure:
                print(f"process {number}:", *self.logs[number].read_text().splitlines()[-8:], sep="\n", file=sys.stderr)

    def start(self, number: int) -> None:
        with self.logs[number].open("wb") as log:
            environment = {**os.environ, "FOLDLINE_LOG": "info"}
            self.processes[number] = subprocess.Popen(self.commands[number], env=environment, stdout=log, stderr=log)

    def kill(self, number: int) -> None:
        self.processes[number].kill()
        self.processes[number].wait()

    def attempts(self, what: str) -> Iterator[None]:
        for _ in attempts(what):
            for number, process in self.processes.items():
                expect(f"the exit status of process {number}", process.poll(), None)
            yield

    def end(self) -> Summary:
        for number, process in self.processes.items():
            expect(f"the exit status of process {number}", process.wait(PATIENCE), 0 if number else FINDINGS)
        return summary(self.logs[0])

    def stop(self) -> Summary:
        self.processes[0].terminate()
        return self.end()


def summary(printed: Path) -> Summary:
    return dict(json.loads(printed.read_text().splitlines()[-1]))


def rows(out: Path, table: str) -> object:
    """Their number, and a sum of their digests."""
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.execute((out / "duckdb.sql").read_text())
        own = f"(SELECT {TABLES[table]} FROM {table}) AS own"
        return database.sql(f"SELECT count(*), sum((md5_number(own::TEXT) >> 64)::HUGEINT) FROM {own}").fetchall()


class Archive:
    """Orders with every kind of fault, which arrive in parts, and what one process makes of them."""

    def __init__(self, folder: Path, orders: int) -> None:
        self.folder, self.orders, self.parts = folder, orders, 0
        self.expected: Summary = {}
        (folder / "events").mkdir()

    def pipeline(self, name: str, settings: str = "") -> Path:
        text = (ROOT / "configs/orders-archive.toml").read_text()
        text = re.sub(r"\[tables\..*(?=\[sinks\.)", "", text, flags=re.DOTALL)
        config = self.folder / name / "orders.toml"
        shutil.rmtree(config.parent, ignore_errors=True)
        config.parent.mkdir()
        config.write_text(settings + text.replace('"events"', '"../events"\npoll_interval = "50ms"'))
        return config

    def prepare(self) -> Path:
        """The next part, which is not in the archive yet."""
        self.parts += 1
        made = self.folder / f"part-{self.parts}"
        faults = ["--lost", 0.001, "--forked", 0.001, "--malformed", 0.001, "--house-accounts", 0]
        run([FOLDLINE, "gen", "orders", made, "--orders", self.orders, "--seed", self.parts, *faults])
        return made / "events"

    def add(self, part: Path) -> None:
        part.rename(self.folder / "events" / part.parent.name)

    def replay_alone(self) -> None:
        printed = self.folder / "alone.json"
        run([FOLDLINE, "replay", self.pipeline("alone"), "--json"], {"FOLDLINE_LOG": "warn"}, FINDINGS, printed)
        self.expected = summary(printed)

    def check(self, what: str, config: Path, found: Summary) -> None:
        for count in COUNTS:
            expect(f"{what}: {count}", found[count], self.expected[count])
        for table in TABLES:
            ours, theirs = (rows(folder / "out", table) for folder in (config.parent, self.folder / "alone"))
            expect(f"{what}: the size and digest of {table}", ours, theirs)


def exchange(network: Network, archive: Archive, size: int) -> None:
    what, config, before = f"{size} processes", archive.pipeline("replayed"), network.sent_bytes()
    with Cluster(network, size, "replay", config) as cluster:
        found = cluster.end()
    archive.check(what, config, found)
    told, counted, events = found["exchanged_bytes"], network.sent_bytes() - before, found["deliveries"]
    if not told <= counted <= told * OVERHEAD:
        raise SystemExit(f"{what}: exchanged_bytes is {told:,}, but the interfaces have sent {counted:,}")
    print(
        f"{what:26}{events:,} events, {told / events:.1f} bytes exchanged for each;",
        f"the interfaces counted {counted / events:.1f}",
        flush=True,
    )


def catch_up(cluster: Cluster, archive: Archive, config: Path) -> None:
    for _ in cluster.attempts("the cluster to commit all deliveries"):
        listed = subprocess.run([FOLDLINE, "generations", config, "--json"], capture_output=True, check=False).stdout
        generations = json.loads(listed or "{}").get("generations", [])
        if any(own["counts"]["deliveries"] >= archive.expected["deliveries"] for own in generations):
            break


@contextmanager
def disturbed(what: str, network: Network, archive: Archive, config: Path) -> Iterator[Cluster]:
    """A running cluster that is in the middle of a new part. Afterwards it must come to the right tables."""
    part = archive.prepare()
    with Cluster(network, MACHINES, "run", config) as cluster:
        for _ in cluster.attempts("the cluster to catch up"):
            if "caught up" in cluster.logs[0].read_text():
                break
        before = network.sent_bytes()
        archive.add(part)
        for _ in cluster.attempts("the cluster to read new files"):
            if network.sent_bytes() > before + BUSY_BYTES:
                break
        yield cluster
        archive.replay_alone()
        catch_up(cluster, archive, config)
        found = cluster.stop()
    archive.check(what, config, found)
    print(f"{what:26}{found['deliveries']:,} events, the same tables", flush=True)


def report(scratch: Path, quick: bool) -> None:
    print(f"\ncluster: {MACHINES} network namespaces with one worker each, against one process", flush=True)
    with tempfile.TemporaryDirectory(prefix="cluster-", dir=scratch) as folder, private_network() as network:
        archive = Archive(Path(folder), 5_000 if quick else 100_000)
        archive.add(archive.prepare())
        archive.replay_alone()
        for size in range(MACHINES if quick else 2, MACHINES + 1):
            exchange(network, archive, size)

        config = archive.pipeline("running", 'checkpoints = "state"\ncommit_interval = "200ms"\n')
        for victim in [1] if quick else [1, 0]:
            with disturbed(f"process {victim} killed", network, archive, config) as cluster:
                cluster.kill(victim)
                cluster.start(victim)

        with disturbed("a short partition" if quick else "a partition", network, archive, config) as cluster:
            network.switch.ip("link set port2 down")
            time.sleep(1)
            for _ in cluster.attempts("every process to give the others up"):
                if quick or all("starting again" in log.read_text() for log in cluster.logs):
                    break
            network.switch.ip("link set port2 up")

        archive.add(archive.prepare())
        archive.replay_alone()
        with Cluster(network, MACHINES - 1, "replay", config) as cluster:
            found = cluster.end()
        what = f"resumed by {MACHINES - 1} processes"
        archive.check(what, config, found)
        if found["new_deliveries"] == found["deliveries"]:
            raise SystemExit(f"{what}: they have started from the first event")
        print(f"{what:26}{found['deliveries']:,} events, the same tables", flush=True)
