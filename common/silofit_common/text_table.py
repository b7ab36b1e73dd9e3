"""The one kind of table that is shown to a reader. The server's report/documents.py sets it in Word and LaTeX."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import product
from typing import Self

from silofit_common.console import printable


@dataclass(frozen=True)
class TextTable:
    """Every cell is plain text, with no markup, so a name can never be taken for anything else."""

    headings: list[str]
    lines: list[list[str]]
    caption: str = ""
    footnote: str = ""

    def as_text(self, left: int = 1) -> str:
        """Return it padded for a terminal, with the first `left` columns set to the left and the others right."""
        from rich.cells import cell_len  # a site that prints no table need not load it

        headings, *lines = ([*map(printable, line)] for line in (self.headings, *self.lines))
        widths = [max(map(cell_len, column)) for column in zip(headings, *lines, strict=True)]

        def padded(line: Sequence[str]) -> str:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
            cells = enumerate(zip(line, gaps, strict=True))
            return "  ".join(cell + gap if place < left else gap + cell for place, (cell, gap) in cells).rstrip()

        grid = "\n".join(map(padded, (headings, ["-" * width for width in widths], *lines)))
        return printable("\n".join(filter(None, [self.caption, grid, textwrap.fill(self.footnote, 110)])))

    def as_html(self, colours: Sequence[Sequence[str]] = ()) -> str:
        """Return its headings and lines as a <table>. `colours` has a background for each cell but a line's first."""
        headings = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in self.headings)
        rows = []
        for number, (first, *cells) in enumerate(self.lines):
            styles = [f' style="background:{each}"' for each in colours[number]] if colours else [""] * len(cells)
            others = "".join(f"<td{style}>{escape(cell)}</td>" for cell, style in zip(cells, styles, strict=True))
            rows.append(f'<tr><th scope="row">{escape(first)}</th>{others}</tr>\n')
        return f"<table>\n<thead><tr>{headings}</tr></thead>\n<tbody>\n{''.join(rows)}</tbody></table>"

    def without_empty_columns(self) -> Self:
        return self._with_columns([at for at in range(1, len(self.headings)) if any(line[at] for line in self.lines)])

    def in_parts(self, most_characters: int, most_lines: int = 10**9) -> list[Self]:
        """Cut the table into parts that are no wider or longer than this. Each repeats the headings."""
        first, *widths = self.widths(most_characters)
        parts: list[list[int]] = [[]]
        for place, width in enumerate(widths, 1):
            if parts[-1] and first + width + sum(widths[each - 1] for each in parts[-1]) > most_characters:
                parts.append([])
            parts[-1].append(place)
        pieces = list(product(parts, range(0, max(len(self.lines), 1), most_lines)))
        return [
            replace(
                self,
                lines=self.lines[start : start + most_lines],
                caption=self.caption + (f", part {number} of {len(pieces)}" if len(pieces) > 1 else ""),
                footnote=self.footnote if number == len(pieces) else "",
            )._with_columns(places)
            for number, (places, start) in enumerate(pieces, 1)
        ]

    def widths(self, room: int) -> list[int]:
        """Return each column's width on paper, in characters. Where room is short, an interval takes a second line."""
        cells = zip(self.headings, *self.lines, strict=True)
        first, *others = [max(map(len, [*below, *heading.split(), "1,000"])) + 3 for heading, *below in cells]
        roomy = [min(first, 52), *(min(each, 30) for each in others)]
        return roomy if sum(roomy) <= room else [min(first, 30), *(min(each, 18) for each in others)]

    def _with_columns(self, places: Sequence[int]) -> Self:
        """Return the table with its first column and these."""
        headings, *lines = ([line[place] for place in (0, *places)] for line in (self.headings, *self.lines))
        return replace(self, headings=headings, lines=lines)
