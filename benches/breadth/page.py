"""Writes the figures into docs/wide-figures.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from serving.figures import Column, Figures

from breadth.bench import Race, Reading


def plot(races: list[Race], file: Path) -> None:
    cases = list(dict.fromkeys(race.case for race in races))
    # With a fixed salt, the same points give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "foldline", "font.size": 9}):
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        axes = figure.add_subplot(title="Foldline's time, as a multiple of DuckDB's")
        for size, shift in {"small": -0.2, "large": 0.2}.items():
            own = [race for race in races if race.size == size]
            axes.bar([cases.index(race.case) + shift for race in own], [race.ratio for race in own], 0.4, label=size)
        targets = {cases.index(race.case): race.target for race in races}
        starts, ends = ([place + shift for place in targets] for shift in (-0.45, 0.45))
        axes.hlines(list(targets.values()), starts, ends, colors="black", label="target")
        axes.set_xticks(range(len(cases)), cases, rotation=30, ha="right")
        axes.grid(axis="y", alpha=0.3)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        file.parent.mkdir(exist_ok=True)
        figure.savefig(file, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def write(figures: list[Race | Reading], docs: Path) -> None:
    races = [figure for figure in figures if isinstance(figure, Race)]
    columns = [Column("Case"), Column("Events", ","), Column("Foldline (s)", ".3f"), Column("DuckDB (s)", ".3f")]
    beside = Figures(
        [*columns, Column("Ratio", ".2f"), Column("Target", ".1f")],
        [[race.case, race.events, race.ours, race.theirs, race.ratio, race.target] for race in races],
    )
    alone = Figures(
        [Column("Case"), Column("Size", "s"), Column("Measured")],
        [[own.case, f"{own.count:,} {own.unit}", own.text] for own in figures if isinstance(own, Reading)],
    )
    parts = {"beside": f"![The ratios of the table below](plots/wide.svg)\n\n{beside.table()}", "alone": alone.table()}
    page = docs / "wide-figures.md"
    text = page.read_text()
    for name, part in parts.items():
        start, end = f"<!-- table: {name} -->", "<!-- end -->"
        if not (found := re.search(f"(?s){start}((?!<!--).)*{end}", text)):
            raise SystemExit(f"{page} needs {start}, followed by {end}")
        text = text.replace(found[0], f"{start}\n\n{part}\n\n{end}")
    plot(races, docs / "plots/wide.svg")
    page.write_text(text)
