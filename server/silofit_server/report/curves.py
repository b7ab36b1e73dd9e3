"""Survival curves in words, as a table for a paper, and as a figure with the numbers at risk."""

from collections.abc import Iterator
from itertools import pairwise

from silofit_common.figures import number, p_value
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.status import event_of
from silofit_common.limits import SMALLEST_CELL
from silofit_common.names import counted, joined_by_and, spell
from silofit_common.results.curves import Curve, Curves
from silofit_common.results.estimates import JointTest
from silofit_common.spec.linking import formula_of
from silofit_common.text_table import TextTable
from silofit_server.report.paper import SUPPRESSED, censoring_sentence, in_words, label_of, who_is_in
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, Point, shortened

LINE = 17  # pixels
MOST_CORNERS = 1000  # of a curve in a figure
ABOUT = "≈"
NOT_REACHED, WITHHELD = "not reached", "withheld"


def _label(result: Curves, curve: Curve) -> str:
    return f"{label_of(result, result.by)} = {curve.group}" if result.by else "All"


def events_in_words(result: Curves) -> list[str]:
    """Return the condition that each cause's events meet."""
    return [in_words(result, event_of(result.status, cause)) for cause in result.causes]


def curves_title(result: Curves) -> str:
    events = events_in_words(result)
    what = f"Survival (event: {events[0]})"
    if result.are_competing:
        what = (
            f"Cumulative incidence of {label_of(result, result.status.columns[0])} = {' and of '.join(result.causes)}"
        )
    by = f", by {label_of(result, result.by)}" if result.by else ""
    return f"{what}{by}{', weighted' * bool(result.balance)}"


def _test_in_words(test: JointTest) -> str:
    p = "< 0.001" if test.p < 0.001 else f"= {p_value(test.p)}"
    return f"χ²({test.df[0]}) = {number(test.statistic, 4)}, p {p}"


def _time_in_words(result: Curves, time: float) -> str:
    return f"{ABOUT}{number(time, 3)}" if result.approximate else number(time)


def _facts(result: Curves) -> Iterator[str]:
    events = events_in_words(result)
    if result.are_competing:
        yield f"The events are {joined_by_and(events)}. They compete, so each is a person's first."
    else:
        yield f"The event is {events[0]}, and survival is the Kaplan-Meier estimate of the share who have not had it."
    yield censoring_sentence(result.other_endings)
    if result.other_endings:
        yield "If such an ending rules the event out, 100% less the survival overstates the event's risk."
    shown = " in the curves that are shown" * any(len(each.points) == 1 for each in result.curves)
    yield (
        f"Time is {label_of(result, result.time)}. There are {counted(result.events, 'event')}{shown}, and the total "
        f"time at risk is {number(result.person_time, 6)}."
    )
    if result.median_follow_up:
        median = _time_in_words(result, result.median_follow_up)
        yield f"The median follow-up is {median}, by reverse Kaplan-Meier, which censors the events."
    for cause, test in result.log_rank.items():
        of_cause = f" for the hazard of {cause}" if result.are_competing else ""
        name = "Weighted log-rank test with a robust variance" if result.balance else "Log-rank test"
        yield f"{name}{of_cause}, stratified by site: {_test_in_words(test)}."
    for cause, test in result.fine_gray.items():
        yield f"Fine and Gray's test for the incidence of {cause}, stratified by site: {_test_in_words(test)}."
    if result.why_no_log_rank:
        untested = [cause for cause in result.causes if cause not in result.log_rank] if result.log_rank else []
        which = f" for {joined_by_and(untested)}" if untested else ""
        yield f"There is no log-rank test{which}: {result.why_no_log_rank}."
    if result.balance:
        yield "The curves are weighted. Counts are of people."
    if result.approximate:
        yield f"A figure with {ABOUT} is approximate: {result.approximate}."
    if result.are_competing and len(parse_formula(formula_of(result.options)).times) > 1:
        yield "With late entry, the intervals are the delta method's, and differ a little from the jackknife's."
    for reason in dict.fromkeys(each.withheld for each in result.curves if each.withheld):
        yield f"A curve is {WITHHELD} where {reason}."


def curves_table(caption: str, result: Curves) -> TextTable:
    times = result.options.times or result.ticks[1:]
    times = [time for time in times if result.options.times or any(each.at(time) for each in result.curves)]
    what = "Cumulative incidence" if result.are_competing else "Survival"

    def share(curve: Curve, time: float) -> str:
        if (point := curve.at(time)) is None:
            return WITHHELD if curve.withheld else SUPPRESSED
        estimate = f"{ABOUT * bool(result.approximate)}{100 * point.estimate:.1f}"
        if point.low is None or point.high is None:
            return estimate
        return f"{estimate} ({100 * point.low:.1f} to {100 * point.high:.1f})"

    def median(curve: Curve) -> str:
        lacking = WITHHELD if curve.withheld else NOT_REACHED
        middle, low, high = (lacking if each is None else _time_in_words(result, each) for each in curve.median)
        if curve.median[1] is None:
            return middle
        return f"{middle} ({low.removeprefix(ABOUT)} to {high.removeprefix(ABOUT)})"

    def events(curve: Curve) -> str:
        return WITHHELD if curve.withheld else f"{sum(point.events for point in curve.points):,}"

    lines = [
        ["At risk at the start", *(f"{each.points[0].at_risk:,}" for each in result.curves)],
        ["Events", *map(events, result.curves)],
    ]
    if not result.are_competing:
        lines.append(["Median time", *map(median, result.curves)])
    for time in times:
        lines.append([f"{what} at {spell(time)}, %", *(share(each, time) for each in result.curves)])
        lines.append(["  number at risk", *(_at_risk(each, time, result) for each in result.curves)])
    headings = [_label(result, each) + (f", {each.cause}" if each.cause else "") for each in result.curves]
    notes = [who_is_in(result), *_facts(result), "In brackets are 95% confidence intervals."]
    if any(NOT_REACHED in cell for line in lines for cell in line):
        notes.append(f"Where a median or a limit is {NOT_REACHED}, its curve stays above 50% to the end of follow-up.")
    if any(SUPPRESSED in line for line in lines):
        few = ", or too few people are left to show" * bool(result.approximate)
        notes.append(f"{SUPPRESSED} is past the end of follow-up{few}.")
    return TextTable(["", *headings], lines, caption, " ".join(notes))


def curves_figure(result: Curves) -> str:
    """Draw the curves. Under competing risks, a group has one colour and a line for each cause."""
    groups = {each.group: each for each in sorted(result.curves, key=lambda curve: len(curve.points))}
    groups = {each.group: groups[each.group] for each in result.curves}  # each with its longest curve
    labels = {group: shortened(_label(result, curve), 22) for group, curve in groups.items()}
    end = max((each.points[-1].time for each in result.curves), default=0.0) or 1.0
    highest = max((point.high or 0.0 for each in result.curves for point in each.points), default=1.0)
    remarks = [f"The steps are approximate, and so is a number with {ABOUT}."] * bool(result.approximate)
    remarks += [f"The curve of {_label(result, each)} is {WITHHELD}." for each in result.curves if each.withheld][:3]
    below = LINE * (len(groups) + len(remarks) + 1)
    figure = Figure(
        curves_title(result),
        (0.0, end),
        (0.0, min(1.1 * highest, 1.0) or 1.0),
        height=340 + below,
        left=max(CHARACTER * max(map(len, labels.values()), default=0) + 40, 72),
        right=86 if result.are_competing else 22,
        below=below + 6,
    )
    ticks = [each for each in result.ticks if each <= end]
    figure.across(label_of(result, result.time), {each: spell(each) for each in ticks})
    figure.up(("cumulative incidence" if result.are_competing else "survival") + ", with 95% limits")
    colours = {group: COLOURS[place % len(COLOURS)] for place, group in enumerate(groups)}
    for curve in (each for each in result.curves if len(each.points) > 1):
        _draw(figure, curve, colours[curve.group], is_later_cause=curve.cause not in (None, result.causes[0]))
    if len(result.log_rank) == 1 and not result.are_competing:
        [test] = result.log_rank.values()
        name = f"{'Weighted log' if result.balance else 'Log'}-rank, stratified by site"
        figure.text(WIDTH - figure.right - 6, figure.top + 14, f"{name}: {_test_in_words(test).split(', ')[1]}", "end")
    top = figure.height - figure.below + 10
    figure.text(4, top, "Number at risk", "start", 'font-weight="bold"')
    for place, (group, curve) in enumerate(groups.items(), 1):
        style = f'fill="{colours[group]}"'
        figure.text(4, top + LINE * place, labels[group], "start", style)
        for tick in ticks:
            figure.text(figure.at(tick, 0)[0], top + LINE * place, _at_risk(curve, tick, result), style=style)
    for place, remark in enumerate(remarks, len(groups) + 1):
        figure.text(4, top + LINE * place, remark, "start", f'font-size="11" fill="{COLOURS[-1]}"')
    return str(figure)


def _draw(figure: Figure, curve: Curve, colour: str, is_later_cause: bool) -> None:
    points = [*curve.points[: -1 : len(curve.points) // MOST_CORNERS + 1], curve.points[-1]]
    lows = _as_steps([(each.time, each.low or 0.0) for each in points])
    highs = _as_steps([(each.time, each.high or 0.0) for each in points])
    figure.area([*lows, *highs[::-1]], colour, 0.13)
    figure.line(_as_steps([(each.time, each.estimate) for each in points]), colour, dashed=is_later_cause)
    if curve.cause:
        x, y = figure.at(points[-1].time, points[-1].estimate)
        figure.text(x + 4, y + 4, shortened(curve.cause, 12), "start", f'fill="{colour}"')


def _as_steps(points: list[Point]) -> list[Point]:
    return [
        points[0],
        *(corner for (_, before), (time, now) in pairwise(points) for corner in ((time, before), (time, now))),
    ]


def _at_risk(curve: Curve, time: float, result: Curves) -> str:
    """Return the number at risk as text. As in R, those who leave at that very time are among them."""
    point = curve.at(time) if time else curve.points[0]
    if point and (exact := curve.n_risk[curve.points.index(point)]) is not None:
        return f"{exact:,}"
    if time > curve.points[-1].time:
        return SUPPRESSED if result.approximate else "0"
    before = [each for each in curve.points if each.time < time][-1]
    return f"{ABOUT}{before.at_risk:,}" if before.at_risk >= SMALLEST_CELL else SUPPRESSED
