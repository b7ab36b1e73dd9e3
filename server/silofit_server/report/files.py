"""The files beside the results: the page, tables as CSV, Word and LaTeX, and figures as SVG."""

from collections.abc import Mapping
from importlib import resources

import numpy as np
from pydantic_core import to_json

from silofit_common.design.plan import INTERCEPT
from silofit_common.files import csv_bytes, csv_text
from silofit_common.results.flow import flow_table
from silofit_common.results.inference import CovarianceMatrix
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.report.documents import latex, word
from silofit_server.report.page import Page, Run
from silofit_server.report.svg import svg_file
from silofit_server.report.tables import coefficient_rows

Files = dict[str, bytes]  # by name


def analysis_files(result: Result, run: Run) -> Files:
    """Return the files of one analysis's folder, other than its result and its checkpoint."""
    page = Page.of(result, run)
    files = _model_files(result) if isinstance(result, ModelFile) else {}
    for each in page.exhibits:
        files |= {name: svg_file(text) for name, text in each.figures.items()}
        files |= {name: csv_bytes(lines) for name, lines in each.sheets.items()}
    return files | _files_of_any_folder(page)


def study_files(study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception]) -> Files:
    """Return the files of a study's own folder: its report, and its tables for a paper."""
    page = Page(study, results, failures)
    tables = [each.table for each in page.exhibits]
    return _files_of_any_folder(page) | {
        "tables.html": page.html(has_details=False),
        "tables.tex": latex(tables),
        "tables.docx": word(study.title, page.paragraphs, page.exhibits, page.flow),
    }


def files_for_a_site(study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception]) -> Files:
    page = Page(study, results, failures)
    tables = word(study.title, page.paragraphs, page.exhibits, page.flow)
    return {"report.html": page.html(has_details=False), "tables.docx": tables}


def _files_of_any_folder(page: Page) -> Files:
    files = {"report.html": page.html(), "silofit.R": resources.files(__package__).joinpath("silofit.R").read_bytes()}
    return files | ({"flow.svg": svg_file(page.flow)} if page.flow else {})


def _model_files(model: ModelFile) -> Files:
    flow = flow_table(model)
    tables = {"coefficients.csv": coefficient_rows(model), "flow.csv": [flow.headings, *flow.lines]}
    if model.heterogeneity:
        tables["by_site.csv"] = [["term", "site", "estimate", "std.error", "estimate.without"]] + [
            [term, site, *each.sites.get(site, (None, None)), each.without.get(site)]
            for term, each in model.heterogeneity.items()
            for site in each.sites | each.without
        ]
    files = {name: csv_bytes(rows) for name, rows in tables.items()}
    if model.covariance:
        files["vcov.csv"] = _matrix_csv(*_covariance(model, model.covariance))
    return files


def _covariance(model: ModelFile, stored: CovarianceMatrix) -> tuple[list[str], list[list[float]]]:
    """Return the terms and the matrix of vcov.csv. Under site effects the first is the sites' mean intercept."""
    if not (model.site_intercepts and model.has_intercept):
        return stored.terms, stored.matrix
    shares = model.intercept_shares(None)
    rows = np.vstack([np.append(shares, np.zeros(len(model.terms))), np.eye(len(stored.terms))])
    return [INTERCEPT, *stored.terms], (rows @ np.array(stored.matrix) @ rows.T).tolist()


def _matrix_csv(names: list[str], matrix: list[list[float]]) -> bytes:
    """Write the matrix quickly: it may have millions of numbers, and a row of them in JSON is a row of CSV."""
    lines = (
        csv_text([[name, ""]])[:-1].encode() + to_json(row)[1:-1] + b"\n"
        for name, row in zip(names, matrix, strict=True)
    )
    return csv_bytes([["term", *names]]) + b"".join(lines)
