"""A study's report, and its tables for a paper."""

from collections.abc import Mapping

from silofit_common.results.curves import Curves
from silofit_common.results.description import Description
from silofit_common.results.flow import flow_table
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.report.curves import curves_figure, curves_table
from silofit_server.report.documents import latex, word
from silofit_server.report.figures import figures_of
from silofit_server.report.methods import methods
from silofit_server.report.page import template
from silofit_server.report.paper import description_table, models_table
from silofit_server.report.shortfall import shortfalls


def study_files(study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception]) -> dict[str, bytes]:
    descriptions = results_of_kind(Description, results)
    models = results_of_kind(ModelFile, results)
    tables = [description_table(name, each) for name, each in descriptions.items()]
    curves = results_of_kind(Curves, results)
    tables += [curves_table(name, each) for name, each in curves.items()]
    tables += [models_table("The models side by side", models)] if models else []
    text = methods(study, results, failures)
    unprotected = next(filter(None, (each.lack_of_protection for each in results.values())), None)
    page = {
        "title": study.title,
        "unprotected": unprotected,
        "shortfalls": shortfalls(results),
        "methods": text,
        "tables": tables,
        "figures": {name: curves_figure(each) for name, each in curves.items()},
    }
    details = {name: (model, figures_of(model), flow_table(model)) for name, model in models.items()}
    notes = {name: each.notes for name, each in results.items() if name not in models}
    return {
        "report.html": template("study.html.j2")
        .render(**page, models=details, failures=failures, notes=notes)
        .encode(),
        "tables.html": template("study.html.j2").render(**page, models={}, failures={}, notes={}).encode(),
        "tables.tex": latex(tables),
        "tables.docx": word(study.title, text, tables),
    }
