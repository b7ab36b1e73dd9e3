"""Figures as SVG text that stands alone, and also sits in the report. Every name in one is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Self

from silofit_common.console import printable

COLOURS = ("#1f66b0", "#c2571a", "#2a8a57", "#7b4ab0", "#a3324f", "#0f8b99", "#9a7b0a", "#56626f")
WIDTH, CHARACTER, ROW = 560, 6.6, 19  # in pixels
Point = tuple[float, float]


def ticks(low: float, high: float, most: int = 6) -> list[float]:
    rough = (high - low) / most
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def log_marks(low: float, high: float) -> dict[float, str]:
    """Return round values for an axis of natural logarithms, by their places on it."""
    low, high = max(low, -600.0), min(high, 600.0)
    powers = range(math.floor(low / math.log(10)), math.ceil(high / math.log(10)) + 1)
    values = [
        each * 10.0**power for power in powers for each in (1, 2, 5) if low <= math.log(each * 10.0**power) <= high
    ]
    if len(values) > 8:
        values = [10.0**each for each in ticks(low / math.log(10), high / math.log(10)) if each.is_integer()]
    elif len(values) < 3:
        values = [each for each in ticks(math.exp(low), math.exp(high), 5) if each > 0]
    return {math.log(each): f"{each:.6g}" for each in values}


def span(values: Iterable[float], margin: float = 0.04) -> tuple[float, float]:
    finite = [each for each in values if math.isfinite(each)] or [0.0]
    low = min(finite)
    high = max(finite)
    room = max((high - low) * margin, 1e-9 * abs(high)) if low < high else abs(high) / 10 or 1.0
    return low - room, high + room


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def svg_file(figure: str) -> bytes:
    """Return the figure as a file, which must name its namespace. One inside a page need not."""
    return figure.replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ', 1).encode()


def side_by_side(title: str, panels: Sequence["Figure"], most_across: int = 3) -> str:
    """Return one figure that has these as its panels, in rows."""
    across = min(len(panels), most_across) if len(panels) != 4 else 2
    width = WIDTH * across
    each_height = max(panel.height for panel in panels)
    height = each_height * math.ceil(len(panels) / across)
    placed = (
        str(panel).replace("<svg ", f'<svg x="{WIDTH * (place % across)}" y="{each_height * (place // across)}" ', 1)
        for place, panel in enumerate(panels)
    )
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" height="{height}" role="img">'
        f'<title>{escape(printable(title))}</title><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(placed)}</svg>"
    )


@dataclass
class Figure:
    title: str
    x: tuple[float, float]
    y: tuple[float, float]
    height: float = 330
    left: float = 72
    right: float = 16
    top: float = 34
    below: float = 0  # room under the axis, as for the numbers at risk
    parts: list[str] = field(default_factory=list)

    @classmethod
    def of_rows(cls, title: str, x: Point, rows: int, left: float, right: float = 16) -> Self:
        """Return a figure whose rows stand at y = 0, 1 and so on, from the bottom up."""
        return cls(title, x, (-0.7, rows - 0.3), ROW * rows + 86, left, right)

    def at(self, x: float, y: float) -> Point:
        across, up = ((min(max(v, low), high) - low) / (high - low) for v, (low, high) in ((x, self.x), (y, self.y)))
        bottom = self.height - self.below - 46
        return round(self.left + across * (WIDTH - self.left - self.right), 1), round(
            bottom - up * (bottom - self.top), 1
        )

    def text(self, x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> None:
        self.parts.append(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(printable(words))}</text>'
        )

    def _shape(self, kind: str, points: Iterable[Point], style: str) -> None:
        places = (self.at(x, y) for x, y in points if not math.isnan(x + y))
        self.parts.append(f'<{kind} points="{" ".join(f"{x},{y}" for x, y in places)}" {style}/>')

    def line(self, points: Iterable[Point], colour: str, width: float = 2, dashed: bool = False) -> None:
        dashes = ' stroke-dasharray="4 4"' if dashed else ""
        self._shape("polyline", points, f'fill="none" stroke="{colour}" stroke-width="{width}"{dashes}')

    def mark(self, x: float) -> None:
        """Draw a dashed line from the bottom to the top."""
        self.line([(x, self.y[0]), (x, self.y[1])], COLOURS[-1], 1, dashed=True)

    def area(self, points: Iterable[Point], colour: str, opacity: float = 0.16) -> None:
        self._shape("polygon", points, f'fill="{colour}" opacity="{opacity}"')

    def box(self, corner: Point, opposite: Point, colour: str) -> None:
        (left, bottom), (right, top) = corner, opposite
        self.area([(left, bottom), (left, top), (right, top), (right, bottom)], colour, 1.0)

    def dot(self, x: float, y: float, colour: str, radius: float = 3.5) -> None:
        if not math.isnan(x + y):
            self.parts.append('<circle cx="{}" cy="{}" r="{:.1f}" fill="{}"/>'.format(*self.at(x, y), radius, colour))

    def across(self, label: str, marks: Mapping[float, str] | None = None, most: int = 6) -> None:
        for x, words in (marks or {each: f"{each:.6g}" for each in ticks(*self.x, most)}).items():
            self.line([(x, self.y[0]), (x, self.y[1])], "#e3e7ec", 1)
            self.text(self.at(x, 0)[0], self.height - self.below - 30, words)
        self.text((self.left + WIDTH - self.right) / 2, self.height - self.below - 10, shortened(label, 70))

    def up(self, label: str, marks: Mapping[float, str] | None = None) -> None:
        for y, words in (marks or {each: f"{each:.6g}" for each in ticks(*self.y)}).items():
            self.line([(self.x[0], y), (self.x[1], y)], "#e3e7ec", 1)
            self.text(self.left - 6, self.at(0, y)[1] + 4, words, "end")
        self.text(
            -(self.top + self.height - self.below - 46) / 2, 14, shortened(label), style='transform="rotate(-90)"'
        )

    def key(self, entries: Sequence[tuple[str, str, bool]]) -> None:
        """Name each line, given its words, its colour and whether it is dashed, in two columns under the axis."""
        for place, (words, colour, dashed) in enumerate(entries):
            x = self.left + place % 2 * (WIDTH - self.left) / 2
            y = self.height - self.below + 12 + place // 2 * ROW
            dashes = ' stroke-dasharray="4 4"' if dashed else ""
            self.parts.append(f'<polyline points="{x},{y} {x + 22},{y}" stroke="{colour}" stroke-width="2"{dashes}/>')
            self.text(x + 28, y + 4, shortened(words, 33), "start")

    def __str__(self) -> str:
        title, heading = (escape(printable(each)) for each in (self.title, shortened(self.title, 80)))
        return (
            f'<svg class="figure" viewBox="0 0 {WIDTH} {self.height}" '
            f'width="{WIDTH}" height="{self.height}" role="img" font-family="Helvetica, Arial, sans-serif" '
            f'font-size="12" fill="#1c2530"><title>{title}</title><rect width="100%" height="100%" fill="#fff"/>'
            f'<text x="4" y="16" font-weight="bold">{heading}</text>{"".join(self.parts)}</svg>'
        )
