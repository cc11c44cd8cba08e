"""Measured points, as a Markdown table and as a plot."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from measure import ROOT

DOCS = ROOT / "docs"

Row = list[Any]


@dataclass(frozen=True)
class Column:
    title: str
    style: str = ""
    # The horizontal axis.
    across: bool = False
    # Rows that agree in such columns make one line. This is the column's part of the line's label.
    series: str = ""
    # The vertical axis of a panel.
    plotted: bool = False
    logarithmic: bool = False


@dataclass(frozen=True)
class Figures:
    columns: list[Column]
    rows: list[Row]

    def table(self) -> str:
        columns = []
        for column, values in zip(self.columns, zip(*self.rows, strict=True), strict=True):
            cells = [column.title, *(format(value, column.style) for value in values)]
            width = max(map(len, cells))
            title, *padded = (cell.rjust(width) if column.style else cell.ljust(width) for cell in cells)
            columns.append([title, "-" * (width - 1) + (":" if column.style else "-"), *padded])
        return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))

    def plot(self, file: Path) -> None:
        lines = defaultdict[str, list[Row]](list)
        for row in self.rows:
            words = (
                column.series.format(value) for column, value in zip(self.columns, row, strict=True) if column.series
            )
            lines[", ".join(words)].append(row)
        [x] = (index for index, column in enumerate(self.columns) if column.across)
        panels = [(index, column) for index, column in enumerate(self.columns) if column.plotted]

        # With a fixed salt, the same points give the same file.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "foldline", "font.size": 9}):
            figure = Figure(figsize=(10, 3.2), layout="constrained")
            for place, (y, column) in enumerate(panels, 1):
                axes = figure.add_subplot(1, len(panels), place, xlabel=self.columns[x].title, title=column.title)
                for label, rows in lines.items():
                    axes.plot([row[x] for row in rows], [row[y] for row in rows], "o-", markersize=4, label=label)
                if column.logarithmic:
                    axes.set_yscale("log")
                    axes.yaxis.set_major_formatter("{x:g}")
                else:
                    axes.ticklabel_format(axis="y", useOffset=False)
                axes.grid(alpha=0.3)
            if len(lines) > 1:
                figure.legend(handles=axes.lines, loc="outside lower center", ncols=len(lines), frameon=False)
            file.parent.mkdir(exist_ok=True)
            figure.savefig(file, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))

    def write(self, name: str) -> None:
        """Replaces the plot and the table of this name."""
        self.plot(DOCS / f"plots/{name}.svg")
        page, start, end = DOCS / "command-figures.md", f"<!-- table: {name} -->", "<!-- end -->"
        old = page.read_text() if page.exists() else ""
        # The match ends at the next comment, so a missing end cannot swallow the table after it.
        new, found = re.subn(f"(?s){start}((?!<!--).)*{end}", lambda _: f"{start}\n\n{self.table()}\n\n{end}", old)
        if found != 1:
            raise SystemExit(f"{page} needs one {start}, followed by {end}")
        page.write_text(new)
