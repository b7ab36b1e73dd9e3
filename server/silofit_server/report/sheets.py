"""The files beside model.json: tables as CSV, and figures as SVG."""

from collections.abc import Collection, Iterable
from functools import singledispatch
from typing import Any

import numpy as np
from pydantic_core import to_json

from silofit_common.design.plan import INTERCEPT
from silofit_common.files import csv_bytes, csv_text
from silofit_common.results.fitted import intercept_shares
from silofit_common.results.flow import flow_table
from silofit_common.results.inference import CovarianceMatrix
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.federation.courier import Traffic
from silofit_server.report.exhibit import Exhibit
from silofit_server.report.exhibits import exhibits_of
from silofit_server.report.flow_diagram import flow_diagram
from silofit_server.report.methods import methods
from silofit_server.report.page import render
from silofit_server.report.study_page import r_functions, results_page
from silofit_server.report.svg import svg_file


def coefficient_rows(model: ModelFile) -> list[list[Any]]:
    """With the headings of R's broom package. Degrees of freedom are given where each term has its own."""
    headings = ["term", "estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
    if model.inference and model.inference.freedom:
        headings.append("df")
    lines = ([r.term, r.estimate, r.error, r.t, r.p, r.low, r.high, r.df] for r in model.coefficient_lines())
    return [headings, *(line[: len(headings)] for line in lines)]


def files_of(
    result: Result, history: Iterable[dict[str, Any]], traffic: Traffic, unused: Collection[str]
) -> dict[str, bytes]:
    """By name."""
    exhibits = exhibits_of(result)
    files = {name: data for each in exhibits for name, data in each.files().items()}
    return files | r_functions() | _report(result, exhibits, history, traffic, unused)


@singledispatch
def _report(result: Result, exhibits: list[Exhibit], *of_the_run: Any) -> dict[str, bytes]:
    results = {"": result}
    parts = {"exhibits": exhibits, "paragraphs": methods(Study({}), results, ()), "flow": None, "failures": {}}
    return {"report.html": results_page(results, True, title=result.kind.capitalize(), **parts)}


@_report.register
def _model_report(model: ModelFile, exhibits: list[Exhibit], *of_the_run: Any) -> dict[str, bytes]:
    history, traffic, unused = of_the_run
    return _model_files(model) | {"report.html": render(model, history, traffic, unused, exhibits[0].figures).encode()}


def _model_files(model: ModelFile) -> dict[str, bytes]:
    headings, lines = flow_table(model)
    tables: dict[str, list[list[Any]]] = {"coefficients.csv": coefficient_rows(model), "flow.csv": [headings, *lines]}
    if model.heterogeneity:
        tables["by_site.csv"] = [["term", "site", "estimate", "std.error", "estimate.without"]] + [
            [term, site, *each.sites.get(site, (None, None)), each.without.get(site)]
            for term, each in model.heterogeneity.items()
            for site in each.sites | each.without
        ]
    files = {name: csv_bytes(rows) for name, rows in tables.items()}
    if diagram := flow_diagram({"": model}):
        files["flow.svg"] = svg_file(diagram)
    if model.covariance:
        files["vcov.csv"] = _matrix_csv(*_covariance(model, model.covariance))
    return files


def _covariance(model: ModelFile, stored: CovarianceMatrix) -> tuple[list[str], list[list[float]]]:
    """With a row for each line of coefficients.csv. Under site effects the first is the sites' mean intercept."""
    if not model.site_intercepts:
        return stored.terms, stored.matrix
    shares = intercept_shares(model, None)
    rows = np.vstack([np.append(shares, np.zeros(len(model.terms))), np.eye(len(stored.terms))])
    return [INTERCEPT, *stored.terms], (rows @ np.array(stored.matrix) @ rows.T).tolist()


def _matrix_csv(names: list[str], matrix: list[list[float]]) -> bytes:
    """It may have millions of numbers, and a row of them in JSON is a row of CSV."""
    lines = (
        csv_text([[name, ""]])[:-1].encode() + to_json(row)[1:-1] + b"\n"
        for name, row in zip(names, matrix, strict=True)
    )
    return csv_bytes([["term", *names]]) + b"".join(lines)
