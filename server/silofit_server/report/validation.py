"""How well a model predicts, as a table and as figures."""

from typing import Any

from silofit_common.names import joined_by_and, spell
from silofit_common.results.estimates import Coefficient
from silofit_common.results.result import Result
from silofit_common.results.validation import ALL_SITES, HEADINGS, Line, Performance
from silofit_common.text_table import TextTable
from silofit_server.report.figures import calibration_figure
from silofit_server.report.forest import ForestRow, forest_of
from silofit_server.report.paper import SUPPRESSED, Exhibit, fixed, who_is_in
from silofit_server.report.svg import COLOURS, Figure, span

STATISTICS = {
    "n": "N",
    "events": "Events",
    "auc": "AUC",
    "concordance": "Concordance",
    "observed": "Observed risk",
    "expected": "Mean predicted risk",
    "brier": "Brier score",
    "rmse": "RMSE",
    "r2": "R²",
    "observed_expected": "Observed / expected",
    "calibration_slope": "Calibration slope",
}
_DECIMALS = {"n": 0, "events": 0, "observed_expected": 2, "calibration_slope": 2}


def _text(line: Line | None) -> str:
    if line is None:
        return SUPPRESSED
    if line.statistic == "rmse":
        return fixed([line.estimate], line.estimate, 3)[0]
    figures = [f"{each:z,.{_DECIMALS.get(line.statistic, 3)}f}" for each in line[2:] if each is not None]
    return "{} ({} to {})".format(*figures) if len(figures) > 1 else figures[0]


def _site_label(site: str) -> str:
    return "All sites" if site == ALL_SITES else site


def validation_exhibit(caption: str, result: Result, performance: Performance, how: str) -> Exhibit:
    """Show a model's performance. `how` says which model made the predictions."""
    found = {(line.site, line.statistic): line for line in performance.lines}
    sites = sorted(dict.fromkeys(site for site, _ in found), key=lambda site: site == ALL_SITES)
    statistics = [name for name in STATISTICS if any((site, name) in found for site in sites)]
    lines = [[_site_label(site), *(_text(found.get((site, name))) for name in statistics)] for site in sites]
    notes = [who_is_in(result), how]
    if any(line.low is not None for line in performance.lines):
        notes.append("In brackets are 95% confidence intervals.")
    if performance.at:
        notes.append(
            f"The AUC and the risks are for an event by time {spell(performance.at)}. Each person counts by the "
            "inverse chance of being uncensored, among that line's people. The rest is for all the follow-up."
        )
    if "concordance" in statistics:
        notes.append("The concordance is Harrell's, over the pairs of people at one site.")
    if performance.kept_back:
        notes.append(f"There is no row for {joined_by_and(performance.kept_back)}, whose own figures are kept back.")
    if any(SUPPRESSED in line for line in lines):
        notes.append(f"{SUPPRESSED} would rest on too few people.")
    figures = {}
    if shown := next((name for name in ("auc", "concordance", "rmse") if name in statistics), None):
        rows = [
            ForestRow(_site_label(site), _text(line), _as_drawn(line), site == ALL_SITES)
            for site in sites
            if (line := found.get((site, shown)))
        ]
        figures["validation.svg"] = forest_of(f"{STATISTICS[shown]} by site", rows, STATISTICS[shown], None)
    if performance.calibration:
        figures["validation-calibration.svg"] = calibration_figure(performance.calibration)
    table = TextTable(["", *(STATISTICS[name] for name in statistics)], lines, caption, " ".join(notes))
    sheet = (
        [*line[:2], int(line.estimate) if line.estimate.is_integer() else line.estimate, *line[3:]]
        for line in performance.lines
    )
    sheets: dict[str, list[list[Any]]] = {"validation.csv": [list(HEADINGS), *sheet]}
    if len(curve := performance.decision_curve) > 1:
        figures["validation-decision.svg"] = _decision_figure(curve)
        sheets["decision_curve.csv"] = [["threshold", "net_benefit", "treat_all"], *map(list, curve)]
    return Exhibit(table, figures, sheets)


def _decision_figure(curve: list[tuple[float, float, float]]) -> str:
    highest = max(max(each[1:]) for each in curve)
    lowest = -0.15 * abs(highest) - 1e-3
    figure = Figure("Decision curve, smoothed", (0.0, curve[-1][0]), span([lowest, highest]), height=370, below=44)
    figure.across("risk above which somebody is treated")
    figure.up("net benefit")
    lines = {
        "by the model": ([(threshold, benefit) for threshold, benefit, _ in curve], COLOURS[0], False),
        "everybody": (
            [(threshold, benefit) for threshold, _, benefit in curve if benefit >= lowest],
            COLOURS[1],
            False,
        ),
        "nobody": ([(0.0, 0.0), (curve[-1][0], 0.0)], COLOURS[-1], True),
    }
    for points, colour, dashed in lines.values():
        figure.line(points, colour, dashed=dashed)
    figure.key([(f"treat {whom}", colour, dashed) for whom, (_, colour, dashed) in lines.items()])
    return str(figure)


def _as_drawn(line: Line) -> Coefficient:
    return Coefficient(line.statistic, line.estimate, low=line.low, high=line.high)
