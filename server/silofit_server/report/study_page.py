"""A study's report, and its tables for a paper."""

from collections.abc import Mapping
from importlib import resources

from silofit_common.names import joined_by_and
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.report.documents import latex, word
from silofit_server.report.exhibit import Exhibit, each_once
from silofit_server.report.exhibits import exhibits_of
from silofit_server.report.flow_diagram import flow_diagram
from silofit_server.report.methods import methods
from silofit_server.report.model_tables import models_table
from silofit_server.report.page import template
from silofit_server.report.shortfall import shortfalls
from silofit_server.report.svg import svg_file


def r_functions() -> dict[str, bytes]:
    return {"silofit.R": resources.files(__package__).joinpath("silofit.R").read_bytes()}


def study_files(study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception]) -> dict[str, bytes]:
    """The labels are the study's present ones, so an amendment can change them after an analysis has finished."""
    results = {name: each.model_copy(update={"labels": each.labels | study.labels}) for name, each in results.items()}
    models = results_of_kind(ModelFile, results)
    exhibits = each_once([exhibit for name, each in results.items() for exhibit in exhibits_of(each, name)])
    if len(models) > 1:
        exhibits.append(Exhibit(models_table("The models side by side", models)))
    tables = [each.table for each in exhibits]
    paragraphs = methods(study, results, failures)
    flow = flow_diagram(models)
    page = {"title": study.title, "exhibits": exhibits, "paragraphs": paragraphs, "flow": flow}
    return {
        "report.html": results_page(results, True, **page, failures=failures),
        "tables.html": results_page(results, False, **page, failures={}),
        "tables.tex": latex(tables),
        "tables.docx": word(study.title, paragraphs, tables),
        **({"flow.svg": svg_file(flow)} if flow else {}),
        **r_functions(),
    }


def files_for_a_site(
    study: Study, results: Mapping[str, Result], failures: Mapping[str, Exception]
) -> dict[str, bytes]:
    files = study_files(study, results, failures)
    return {"report.html": files["tables.html"], "tables.docx": files["tables.docx"]}


def results_page(results: Mapping[str, Result], has_details: bool, **parts: object) -> bytes:
    noted: dict[str, list[str]] = {}  # the analyses that have each note
    for name, result in results.items():
        for note in result.notes if has_details else ():
            noted.setdefault(note, []).append(name)
    notes = [f"{note} ({joined_by_and(names)})" if len(results) > 1 else note for note, names in noted.items()]
    page = template("study.html.j2").render(
        unprotected=next(filter(None, (each.lack_of_protection for each in results.values())), None),
        shortfalls=shortfalls(results),
        notes=notes,
        models=results_of_kind(ModelFile, results) if has_details else {},
        **parts,
    )
    return page.encode()
