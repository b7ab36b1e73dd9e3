"""The answer of multiple imputation."""

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, Weighting, over_the_rows
from silofit_client.site import Site
from silofit_common.maths.triangles import upper
from silofit_common.statistics.imputation import Chained


def _footprint(site: Site, request: Chained) -> Footprint:
    footprint = over_the_rows(site, request).but(for_imputation=True)
    if not request.plan.selection.row_weights and request.plan.predicts_by != "count":
        return footprint
    weighting = Weighting(
        "the weights of the imputation",
        "Use --missing drop",
        lambda: site.chains(request.plan).row_weights(request.feature),
    )
    return footprint.but(weightings=(weighting,))


@answers(Chained, _footprint)
def chained(site: Site, request: Chained) -> Answer:
    chains = site.chains(request.plan)
    grams = [upper(chains.gram(request.feature, request.draws, chain)) for chain in range(request.chains)]
    return Answer({"grams": grams, "squares": (chains.row_weights(request.feature) ** 2).sum()})
