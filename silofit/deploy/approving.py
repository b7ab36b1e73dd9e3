"""From a study file to what a site permits of it. The site works this out itself, from its own copy."""

import math
from collections.abc import Mapping

from silofit.deploy.studies import id_of
from silofit_client.answers.survey import declared_columns
from silofit_client.gate.approval import Approval, ApprovedAnalysis, ApprovedSpending
from silofit_client.site import Site
from silofit_client.uses.use import without_constants
from silofit_common.console import stay_quiet
from silofit_common.errors import InputError
from silofit_common.migrations.allowances import allowance_name
from silofit_common.names import key
from silofit_common.spec.job import Job
from silofit_common.spec.meaning import meaning_of, tree_meaning
from silofit_common.spec.study import Study
from silofit_common.statistics.screening import StoredModel
from silofit_server.analyses.lookup import procedure_for
from silofit_server.survey.columns import Catalogue


def approval_of(study: Study, site: Site, count: int, models: Mapping[str, StoredModel]) -> Approval:
    """Return what the site permits. It expects the masks that so many sites have."""
    analyses = []
    for name, job in study.with_companions():
        try:
            analyses.append(_approved(job, site, count, models.get(job.options.validate or "")))
        except InputError as error:
            site.say(f"This site cannot serve '{name or 'the job'}'. {error}")
    spending = ApprovedSpending(allowance_name(study), sum(each.cost for each in analyses))
    return Approval(id_of(study), analyses, spending)


def _approved(job: Job, site: Site, count: int, model: StoredModel | None) -> ApprovedAnalysis:
    analysis = job.analysis
    procedure = procedure_for(analysis)
    columns = declared_columns(site.source.clean(site.head(analysis.id_of(site.name)), analysis.cleaning, site.na))
    selection = procedure.select(Catalogue({site.name: columns}), stay_quiet)
    requests = procedure.asks(procedure.outline(selection))
    curves = (each for formula in analysis.own_formulas for each in formula.variables if each.shape)
    return ApprovedAnalysis(
        meaning=meaning_of(analysis),
        selection=selection,
        requests=tuple(requests),
        any_subset=any(formula.has_dot for formula in (*analysis.own_formulas, *analysis.complete)),
        cost=analysis.noise.cost if analysis.noise else 0.0,
        curved=frozenset(tree_meaning(without_constants(each.tree)) for each in curves),
        unsure=frozenset(key(column) for column, kind in columns.kinds.items() if kind == "empty"),
        is_masked=count >= (analysis.fewest_sites_for_masks or math.inf),
        may_skip_sites=analysis.skip_refusing_sites,
        coefficients=tuple(model.coefficients.values()) if model else None,
    )
