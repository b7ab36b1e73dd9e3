"""A model's coefficients and its sites in full, as the terminal and its own page show them."""

import math
from typing import Any

from silofit_common.figures import exp, number, p_value
from silofit_common.results.inference import spelled_df
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.sites import Metrics, SiteRecord
from silofit_common.text_table import TextTable
from silofit_server.report.model_tables import estimate_name
from silofit_server.report.paper import NOT_ESTIMABLE

_WIDEST_T = 1e5


def coefficient_table(model: ModelFile) -> TextTable:
    lines = model.coefficient_lines()
    ratio = model.ratio
    shown = exp if ratio else float
    columns = {"term": [line.term for line in lines], "coefficient": [number(line.estimate, 6) for line in lines]}
    if ratio:
        columns[estimate_name(model)] = [
            number(exp(line.estimate), 4) if model.can_estimate(line.term) else NOT_ESTIMABLE for line in lines
        ]
    if model.inference:
        own_df = {"df": [spelled_df(line.df) if line.df else "" for line in lines]} if model.inference.freedom else {}
        test = {
            "std error": [number(line.error, 4) for line in lines],
            "z" if math.isinf(model.test_df) and not own_df else "t": [_statistic(line.t) for line in lines],
            **own_df,
            "p": [p_value(line.p) for line in lines],
        }
        ends = {
            "95% low": ["" if line.low is None else number(shown(line.low), 4) for line in lines],
            "95% high": ["" if line.high is None else number(shown(line.high), 4) for line in lines],
        }
        columns |= ends | test if ratio else test | ends  # the interval is the ratio's, and stands beside it
        if model.inference.vif:
            columns["VIF"] = [number(model.inference.vif.get(line.term), 3) for line in lines]
    if model.held_by:
        columns["held by"] = [model.held_by.get(line.term, "") for line in lines]
    return TextTable(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])


def coefficient_rows(model: ModelFile) -> list[list[Any]]:
    """Return coefficients.csv, with the headings of R's broom package, and `df` where each term has its own."""
    headings = ["term", "estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
    if model.inference and model.inference.freedom:
        headings.append("df")
    lines = ([r.term, r.estimate, r.error, r.t, r.p, r.low, r.high, r.df] for r in model.coefficient_lines())
    if isinstance(model, MultinomialModel):
        places = model.places
        return [["y.level", *headings], *([*places[str(name)], *line[: len(headings) - 1]] for name, *line in lines)]
    return [headings, *(line[: len(headings)] for line in lines)]


def _statistic(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if abs(value) < _WIDEST_T else f"{value:.1e}"


def section_tables(model: ModelFile) -> list[TextTable]:
    return [table for section in model.sections for table in section.tables()]


def site_table(model: ModelFile) -> TextTable:
    if model.privacy:
        return TextTable(["site", "rounds"], [[name, f"{site.rounds:,}"] for name, site in model.sites.items()])
    headings = ["site", "rows", "dropped", "rounds", "RMSE", "MAE", "R²"]
    headings += ["held-out rows", "held-out RMSE", "held-out MAE", "held-out R²"]
    records = list(model.sites.items())
    are_inexact = any(site.suppressed or site.least > 1 for site in model.sites.values())  # the flow table says how
    if not model.joined and len(records) > 1:
        sites = model.sites.values()
        everybody = SiteRecord(
            rows=model.rows,
            dropped=sum(site.dropped for site in sites),
            rounds=model.rounds,
            metrics=model.metrics,
            test_metrics=model.test_metrics,
        )
        records.append(("(all)", everybody))
    lines = [
        [
            name,
            site.rows_in_words,
            "" if are_inexact else f"{site.dropped:,}",
            f"{site.rounds:,}" if model.rounds > 1 else "",
            *_errors(site.metrics),
            f"{site.test_metrics.rows:,}" if site.test_metrics else "",
            *_errors(site.test_metrics),
        ]
        for name, site in records
    ]
    return TextTable(headings, lines).without_empty_columns()


def _errors(metrics: Metrics | None) -> list[str]:
    if metrics is None:
        return ["", "", ""]
    return [number(metrics.rmse, 4), number(metrics.mae, 4), "" if metrics.r2 is None else f"{metrics.r2:.3f}"]
