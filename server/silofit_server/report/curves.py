"""Survival curves in words, as a table for a paper, and as a figure with the numbers at risk."""

import numpy as np

from silofit_common.figures import number, p_value
from silofit_common.names import counted, joined_by_and, spell
from silofit_common.results.curves import Curve, Curves
from silofit_common.results.estimates import JointTest
from silofit_server.report.paper import SUPPRESSED, PaperTable, label_of, who_is_in
from silofit_server.report.svg import CHARACTER, COLOURS, WIDTH, Figure, shortened

LINE = 17  # pixels


def _label(result: Curves, curve: Curve) -> str:
    return f"{label_of(result, result.by)} = {curve.group}" if result.by else "All"


def _test_in_words(test: JointTest) -> str:
    p = "< 0.001" if test.p < 0.001 else f"= {p_value(test.p)}"
    return f"χ²({test.df[0]}) = {number(test.statistic, 4)}, p {p}"


def curve_facts(result: Curves) -> list[str]:
    follow_up = (
        f" The median follow-up is about {number(result.median_follow_up, 3)}." if result.median_follow_up else ""
    )
    facts = [
        f"{counted(result.events, 'event')} in {counted(result.rows, 'row')}, over a total time at risk of "
        f"{number(result.person_time, 6)}.{follow_up}",
        f"The status {joined_by_and(result.causes)} counts as an event.",
    ]
    for cause, test in result.log_rank.items():
        of_cause = f" for the hazard of {cause}" if result.are_competing else ""
        name = "Weighted log-rank test with a robust variance" if result.balance else "Log-rank test"
        facts.append(f"{name}{of_cause}, stratified by site: {_test_in_words(test)}.")
    if result.balance:
        facts.append("The curves are weighted. Counts are of people.")
    if result.by and not result.log_rank:
        facts.append("There is no log-rank test: it compares groups within sites, and no site has two.")
    return facts


def curves_table(caption: str, result: Curves) -> PaperTable:
    times = result.options.times or result.ticks[1:]
    times = [time for time in times if result.options.times or any(each.at(time) for each in result.curves)]
    what = "Cumulative incidence" if result.are_competing else "Survival"

    def share(curve: Curve, time: float) -> str:
        point = curve.at(time)
        return SUPPRESSED if point is None else "{:.1f} ({:.1f} to {:.1f})".format(*(100 * each for each in point[3:]))

    def median(curve: Curve) -> str:
        middle, low, high = ("past the curve's end" if each is None else number(each, 3) for each in curve.median)
        return middle if curve.median[0] is None else f"{middle} ({low} to {high})"

    lines = [["At risk at the start", *(f"{each.points[0].at_risk:,}" for each in result.curves)]]
    if not result.are_competing:
        lines.append(["Median", *map(median, result.curves)])
    lines += [[f"{what} at {spell(time)}, %", *(share(each, time) for each in result.curves)] for time in times]
    headings = [_label(result, each) + (f", {each.cause}" if each.cause else "") for each in result.curves]
    notes = [who_is_in(result), "In brackets are 95% confidence intervals.", *curve_facts(result)]
    if not result.are_competing:
        notes.append("Medians are interpolated.")
    if any(SUPPRESSED in line for line in lines):
        notes.append(f"{SUPPRESSED} is past the curve's end, or would rest on too few people.")
    return PaperTable(caption, ["", *headings], lines, " ".join(notes))


def curves_figure(result: Curves) -> str:
    """Straight lines join the estimates. Under competing risks, a group has one colour and a line for each cause."""
    groups = {each.group: each for each in result.curves}
    labels = {group: shortened(_label(result, curve), 22) for group, curve in groups.items()}
    end = max((each.points[-1].time for each in result.curves), default=result.ticks[-1])
    highest = max((point.high for each in result.curves for point in each.points), default=1.0)
    what = "Cumulative incidence" if result.are_competing else "Survival"
    figure = Figure(
        what + (f" by {label_of(result, result.by)}" if result.by else "") + (", weighted" if result.balance else ""),
        (0.0, end),
        (0.0, min(1.1 * highest, 1.0) or 1.0),
        height=340 + LINE * (len(groups) + 1),
        left=max(CHARACTER * max(map(len, labels.values()), default=0) + 40, 72),
        right=86 if result.are_competing else 22,
        below=LINE * (len(groups) + 1) + 6,
    )
    ticks = [each for each in result.ticks if each <= end]
    figure.across(label_of(result, result.time), {each: spell(each) for each in ticks})
    figure.up(what.lower())
    colours = {group: COLOURS[place % len(COLOURS)] for place, group in enumerate(groups)}
    for curve in result.curves:
        colour = colours[curve.group]
        band = [
            *((each.time, each.low) for each in curve.points),
            *((each.time, each.high) for each in curve.points[::-1]),
        ]
        figure.area(band, colour, 0.13)
        is_later_cause = curve.cause not in (None, result.causes[0])
        figure.line(((each.time, each.estimate) for each in curve.points), colour, dashed=is_later_cause)
        if curve.cause:
            x, y = figure.at(curve.points[-1].time, curve.points[-1].estimate)
            figure.text(x + 4, y + 4, shortened(curve.cause, 12), "start", f'fill="{colour}"')
    if len(result.log_rank) == 1:
        [test] = result.log_rank.values()
        words = f"{'Weighted log' if result.balance else 'Log'}-rank {_test_in_words(test).split(', ')[1]}"
        figure.text(WIDTH - figure.right - 6, figure.top + 14, words, "end")
    top = figure.height - figure.below + 10
    figure.text(4, top, "Number at risk", "start", 'font-weight="bold"')
    for place, (group, curve) in enumerate(groups.items(), 1):
        style = f'fill="{colours[group]}"'
        figure.text(4, top + LINE * place, labels[group], "start", style)
        for tick in ticks:
            figure.text(figure.at(tick, 0)[0], top + LINE * place, _at_risk(curve, tick), style=style)
    return str(figure)


def _at_risk(curve: Curve, time: float) -> str:
    """Within a step it is interpolated, since the true number would show a small part of the step."""
    if point := curve.at(time):
        return f"{point.at_risk:,}"
    times = [each.time for each in curve.points]
    if time > times[-1]:
        return SUPPRESSED
    return f"≈{np.interp(time, times, [each.at_risk for each in curve.points]):,.0f}"
