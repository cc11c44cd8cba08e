"""Servers of the benchmark's own, which it can kill and start again."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from measure import ROOT
from serving.postgres import SETTINGS
from streaming.broker import JVM
from streaming.programs import output


@dataclass(frozen=True)
class Services:
    folder: Path
    names: tuple[str, ...]

    def tell(self, action: str, *names: str) -> None:
        environment = {"FOLDLINE_POSTGRES_SETTINGS": SETTINGS, "FOLDLINE_KAFKA_JVM": JVM, **os.environ}
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(lambda name: output([ROOT / "scripts" / name, action, self.folder / name], environment), names)
            )

    def url(self, name: str) -> str:
        url = (self.folder / name / "env").read_text().splitlines()[0].partition("=")[2]
        return f"{url}?sslmode=disable" if name == "postgres" else url


@contextmanager
def private_services(folder: Path, *names: str) -> Iterator[Services]:
    """Also sets the variables that configs/brokerage.toml reads."""
    services = Services(folder, names)
    try:
        services.tell("start", *names)
        os.environ.update({name.upper(): services.url(name) for name in names})
        yield services
    finally:
        services.tell("kill", *names)
