"""What the cases share: the options, the folders and the figures."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Race:
    case: str
    size: str
    events: int
    ours: float
    theirs: float
    target: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        times = f"Foldline {self.ours:7.3f} s, DuckDB {self.theirs:7.3f} s, ratio {self.ratio:5.2f}"
        target = f" (target {self.target:g}{', missed' if self.ratio > self.target else ''})"
        return f"{self.case:16}{self.events:>11,} events  {times}{target}"


@dataclass(frozen=True)
class Reading:
    """A figure of work that DuckDB cannot do."""

    case: str
    count: int
    unit: str
    text: str

    def __str__(self) -> str:
        return f"{self.case:16}{self.count:>11,} {self.unit:8}{self.text}"


@dataclass(frozen=True)
class Bench:
    folder: Path
    # For servers, and deleted at the end.
    scratch: Path
    quick: bool
    rounds: int
    figures: list[Race | Reading] = field(default_factory=list)

    @property
    def data(self) -> Path:
        return self.folder / "data"

    def sizes(self, small: int, large: int) -> dict[str, int]:
        return {"small": small} if self.quick else {"small": small, "large": large}

    def place(self, case: str, size: str) -> Path:
        """An empty folder."""
        place = self.folder / f"{case}-{size}"
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir(parents=True)
        return place

    def report(self, figure: Race | Reading) -> None:
        self.figures.append(figure)
        print(figure, flush=True)
