"""What would stop a study's analyses, found before any sum. The analyst then hears of it all at once."""

from collections.abc import Mapping

from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.tree import OF_LEVELS
from silofit_common.spec.analyses import Fitting
from silofit_common.spec.study import Study
from silofit_common.statistics.survey import Declare
from silofit_server.analyses.lookup import procedure_for
from silofit_server.federation.federation import Federation, RefusalError
from silofit_server.survey.outcomes import with_outcome_levels, yes_or_no_levels
from silofit_server.survey.schema import check_schema
from silofit_server.survey.treatment import is_reversed


def errors_of_levels(
    federation: Federation, study: Study, selections: Mapping[str, Selection]
) -> dict[str, InputError]:
    """By analysis. The sites declare their levels only for the analyses that depend on what those are."""
    errors = {}
    treatments: dict[str, tuple[list[str], bool]] = {}
    for name, selection in selections.items():
        job = study.analyses[name]
        analysis = job.analysis
        try:
            if analysis.propensity:
                is_reversed(analysis.propensity, *treatments.get(str(job.options.propensity), ([], True)))
            if not (isinstance(analysis, Fitting) and _depends_on_levels(analysis, selection)):
                continue
            procedure = procedure_for(analysis)
            declared = federation.ask(Declare(selection=selection, manifest=procedure.manifest(selection))).clear
            if any(each.rows for each in declared.values()):
                check_schema(analysis, selection, declared)
                procedure.check_levels(selection, declared)
                settled = with_outcome_levels(analysis, selection, declared)
                treatments[name] = yes_or_no_levels(analysis, settled, declared)
        except RefusalError:
            raise
        except InputError as error:
            errors[name] = error
    return errors


def _depends_on_levels(analysis: Fitting, selection: Selection) -> bool:
    model = analysis.model
    outcome = selection.trees.get(str(selection.target))
    names_a_level = model.event or model.references or any(each.reference for each in model.formula.variables)
    return bool(names_a_level or (outcome and outcome.op in OF_LEVELS))


def all_at_once(study: Study, errors: Mapping[str, InputError], verdict: InputError | None = None) -> InputError:
    """One error that lists these, in the study's order, and then the sites' own verdict if they refuse it too."""
    named = [(name, errors[name]) for name in study.analyses if name in errors]
    opening = "The study cannot run as it is, so nothing has run and no result was opened."
    closing = [str(verdict)] if verdict else []
    return InputError(
        "\n  ".join([opening, *(f"Analysis '{name}': {error}" for name, error in named), *closing]),
        for_sites=" ".join([opening, *(f"Analysis '{name}': {error.for_sites or error}" for name, error in named)]),
    )
