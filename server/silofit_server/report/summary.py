"""What the terminal shows of a result, and of a study."""

from collections.abc import Mapping
from dataclasses import replace
from functools import singledispatch

from silofit_common.console import printable
from silofit_common.names import counted
from silofit_common.results.flow import flow_table
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_server.report.exhibits import each_once, exhibits_of, findings_of
from silofit_server.report.model_tables import models_table
from silofit_server.report.sentences import facts, headline
from silofit_server.report.shortfall import shortfall, shortfalls
from silofit_server.report.tables import coefficient_table, section_tables, site_table


def study_text(results: Mapping[str, Result]) -> str:
    """Return every analysis's tables, with those of the models side by side."""
    models = results_of_kind(ModelFile, results)
    side_by_side = [name for name, model in models.items() if not model.univariable]
    found = ((findings_of if name in side_by_side else exhibits_of)(each, name) for name, each in results.items())
    tables = [each.table for each in each_once([exhibit for own in found for exhibit in own])]
    tables += models_table("The models side by side", models).in_parts(150) if models else []
    return "\n\n".join([*map(printable, shortfalls(results)), *(each.as_text() for each in tables)])


@singledispatch
def summary_text(result: Result) -> str:
    return "\n\n".join(each.table.as_text() for each in exhibits_of(result))


@summary_text.register
def _model_text(model: ModelFile) -> str:
    opening = [headline(model)]
    if model.rounds > 1:
        opening.append(counted(model.rounds, "round"))
    if model.exchanges:
        opening.append(counted(model.exchanges, "exchange"))
    tables = [*section_tables(model), site_table(model)]
    if model.flow or any(site.excluded or site.dropped or site.suppressed for site in model.sites.values()):
        tables.insert(-1, flow_table(model))
    blocks = [
        shortfall(model),
        ", ".join(opening) + ".",
        coefficient_table(model).as_text(),
        "\n".join(facts(model)),
        *(replace(table, caption="").as_text() for table in tables),
        *(each.table.as_text() for each in (exhibits_of if model.univariable else findings_of)(model)),
        model.masking_sentence(),
    ]
    return printable("\n\n".join(block for block in blocks if block))
