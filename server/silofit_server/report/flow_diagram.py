"""The flow diagram: from the rows that the sites read to those that were analysed."""

import re
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from silofit_common.names import counted, joined_by_and
from silofit_common.results.flow import flow_table
from silofit_common.results.model import ModelFile
from silofit_common.results.sites import HIDDEN
from silofit_server.report.paper import label_of, sites_in, who_is_not_in
from silofit_server.report.svg import CHARACTER, COLOURS, Figure

UNBROKEN = "\N{NO-BREAK SPACE}"  # until the text has been wrapped
LINE, GAP = 16, 18  # pixels
TRUNK, BRANCH = (4, 330), (210, 346)  # the left edge and the width of their boxes


class Flow(NamedTuple):
    """The lines of its three boxes."""

    read: tuple[str, ...]
    left_out: tuple[str, ...]
    analysed: tuple[str, ...]


def _in_words(count: str) -> str:
    """A count that is too small to show may be 0."""
    return f"fewer than {count[1:]}, if any" if count.startswith("<") else count


def _flow_of(model: ModelFile) -> Flow:
    table = flow_table(model)
    counts = (re.sub(r"\d+", lambda found: f"{int(found[0]):,}", each) for each in table.lines[-1][1:])
    totals = dict(zip(table.headings[1:], map(_in_words, counts), strict=True))
    names = {
        "excluded": f"Outside {model.options.where}",
        "dropped": "Incomplete",
        "held out": "Held out for testing",
    }
    left_out = [f"{name}: {totals[step]}" for step, name in names.items() if totals.get(step, "0") != "0"]
    place = len(left_out) - ("held out" in totals)
    for step, count in totals.items():
        cause, _, column = step.partition(" ")
        if cause in ("missing", "undefined"):
            left_out.insert(place, f"  {cause} {label_of(model, column)}: {count}")
            place += 1
    read = totals["read"] if totals["read"] != HIDDEN else "not shown"
    sites = ", ".join(f"{site}{UNBROKEN}({model.sites[site].rows_in_words})" for site in sites_in(model))
    return Flow(
        (f"Rows at {counted(len(model.sites), 'site')}: {read}", *filter(None, [who_is_not_in(model).strip()])),
        ("Left out", *left_out) if left_out else (),
        (f"Analysed: {model.rows:,}", sites),
    )


def flow_diagram(models: Mapping[str, ModelFile]) -> str | None:
    """Draw a diagram for each distinct flow. Under noise, or with parties that were joined, there is none."""
    alike: dict[Flow, dict[str, Flow]] = {}
    for name, model in models.items():
        if not (model.privacy or model.joined):
            flow = _flow_of(model)
            steps = tuple(line for line in flow.left_out if not line.startswith(" "))
            alike.setdefault(flow._replace(left_out=steps), {})[name] = flow
    if not alike:
        return None
    figure = Figure("Flow of the rows", (0, 1), (0, 1))
    top = 30
    for names in alike.values():
        flow = max(names.values(), key=lambda each: len(each.left_out))
        title = (f"In {joined_by_and(names)}",) if len(alike) > 1 else ()
        fork = _box(figure, top, TRUNK, flow.read)
        top = _box(figure, fork + GAP, BRANCH, flow.left_out) + GAP if flow.left_out else fork + 2 * GAP
        _arrow(figure, (100, fork), (100, top))
        if flow.left_out:
            _arrow(figure, (100, (fork + top) // 2), (BRANCH[0], (fork + top) // 2))
        top = _box(figure, top, TRUNK, (*flow.analysed, *title)) + 2 * GAP
    figure.height = top - GAP
    return str(figure)


def _box(figure: Figure, top: int, place: tuple[int, int], texts: tuple[str, ...]) -> int:
    """Draw a box of text, and return its lower edge."""
    left, width = place
    lines = [line for text in texts for line in textwrap.wrap(text, int(width / CHARACTER))]
    height = LINE * len(lines) + 12
    figure.parts.append(
        f'<rect x="{left}" y="{top}" width="{width}" height="{height}" fill="none" stroke="{COLOURS[-1]}"/>'
    )
    for number, line in enumerate(lines):
        words = line.replace(UNBROKEN, " ").strip()
        style = "" if number else 'font-weight="bold"'
        figure.text(left + 8 + 12 * line.startswith(" "), top + 18 + LINE * number, words, "start", style)
    return top + height


def _arrow(figure: Figure, start: tuple[int, int], tip: tuple[int, int]) -> None:
    """Draw one that points down or to the right."""
    x, y = tip
    barbs = [(x - 4, y - 7), (x + 4, y - 7)] if start[0] == x else [(x - 7, y - 4), (x - 7, y + 4)]
    points = " ".join(f"{across},{down}" for across, down in (start, tip, barbs[0], tip, barbs[1]))
    figure.parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[-1]}"/>')
