"""How well a model predicts, as a table and as figures."""

from silofit_common.names import joined_by_and
from silofit_common.results.estimates import Coefficient
from silofit_common.results.result import Result
from silofit_common.results.validation import ALL_SITES, HEADINGS, Line, Performance
from silofit_common.text_table import TextTable
from silofit_server.report.figures import calibration_figure
from silofit_server.report.forest import ForestRow, forest_of
from silofit_server.report.paper import SUPPRESSED, Exhibit, fixed, who_is_in

STATISTICS = {
    "n": "N",
    "events": "Events",
    "auc": "AUC",
    "concordance": "Concordance",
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
    return Exhibit(table, figures, {"validation.csv": [list(HEADINGS), *sheet]})


def _as_drawn(line: Line) -> Coefficient:
    return Coefficient(line.statistic, line.estimate, low=line.low, high=line.high)
