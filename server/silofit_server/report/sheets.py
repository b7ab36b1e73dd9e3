"""The files beside model.json: tables as CSV, and figures as SVG."""

from collections.abc import Collection, Iterable
from functools import singledispatch
from typing import Any

from pydantic_core import to_json

from silofit_common.files import csv_bytes, csv_text
from silofit_common.results.curves import Curves
from silofit_common.results.description import HEADINGS, Description
from silofit_common.results.flow import flow_table
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.federation.courier import Traffic
from silofit_server.report.curves import curves_figure, curves_table
from silofit_server.report.figures import figures_of
from silofit_server.report.methods import methods
from silofit_server.report.page import render, template
from silofit_server.report.paper import description_table
from silofit_server.report.svg import svg_file


def coefficient_rows(model: ModelFile) -> list[list[Any]]:
    """With the headings of R's broom package. Degrees of freedom are given where each term has its own."""
    headings = ["term", "estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
    if model.inference and model.inference.freedom:
        headings.append("df")
    lines = ([r.term, r.estimate, r.error, r.t, r.p, r.low, r.high, r.df] for r in model.coefficient_lines())
    return [headings, *(line[: len(headings)] for line in lines)]


@singledispatch
def files_of(
    result: Result, history: Iterable[dict[str, Any]], traffic: Traffic, unused: Collection[str]
) -> dict[str, bytes]:
    """By name. Each kind of result registers its own."""
    raise NotImplementedError


@files_of.register
def _model_files(
    model: ModelFile, history: Iterable[dict[str, Any]], traffic: Traffic, unused: Collection[str]
) -> dict[str, bytes]:
    headings, lines = flow_table(model)
    tables: dict[str, list[list[Any]]] = {"coefficients.csv": coefficient_rows(model), "flow.csv": [headings, *lines]}
    if model.heterogeneity:
        tables["by_site.csv"] = [["term", "site", "estimate", "std.error", "estimate.without"]] + [
            [term, site, *each.sites.get(site, (None, None)), each.without.get(site)]
            for term, each in model.heterogeneity.items()
            for site in each.sites | each.without
        ]
    figures = {name: svg_file(text) for name, text in figures_of(model).items()}
    matrix = {"vcov.csv": _matrix_csv(model.covariance.terms, model.covariance.matrix)} if model.covariance else {}
    page = {"report.html": render(model, history, traffic, unused).encode()}
    return page | {name: csv_bytes(rows) for name, rows in tables.items()} | matrix | figures


def _matrix_csv(names: list[str], matrix: list[list[float]]) -> bytes:
    """It may have millions of numbers, and a row of them in JSON is a row of CSV."""
    lines = (
        csv_text([[name, ""]])[:-1].encode() + to_json(row)[1:-1] + b"\n"
        for name, row in zip(names, matrix, strict=True)
    )
    return csv_bytes([["term", *names]]) + b"".join(lines)


@files_of.register
def description_files(description: Description, *of_the_run: Any) -> dict[str, bytes]:
    page = template("study.html.j2").render(
        title="A description",
        unprotected=description.lack_of_protection,
        methods=methods(Study({}), {"description": description}, ()),
        models={},
        failures={},
        tables=[description_table("description", description)],
        notes={"description": description.notes},
        shortfalls=[],
        figures={},
    )
    lines = (
        [*line[:4], line.value and (int(line.value) if line.value.is_integer() else line.value)]
        for line in description.lines
    )
    return {"description.csv": csv_bytes([HEADINGS, *lines]), "report.html": page.encode()}


@files_of.register
def _curves_files(curves: Curves, *of_the_run: Any) -> dict[str, bytes]:
    figure = curves_figure(curves)
    page = template("study.html.j2").render(
        title="Survival curves",
        unprotected=curves.lack_of_protection,
        shortfalls=[],
        methods=methods(Study({}), {"curves": curves}, ()),
        models={},
        failures={},
        tables=[curves_table("curves", curves)],
        notes={"curves": curves.notes},
        figures={"curves": figure},
    )
    headings, lines = curves.table
    return {"curves.csv": csv_bytes([headings, *lines]), "curves.svg": svg_file(figure), "report.html": page.encode()}
