"""The answer of multiple imputation."""

from silofit_client.answers.answer import Answer, answers
from silofit_client.site import Site
from silofit_common.maths.triangles import upper
from silofit_common.protocol.imputation import Chained


@answers(Chained)
def chained(site: Site, request: Chained) -> Answer:
    chains = site.chains(request.plan)
    grams = [upper(chains.gram(request.feature, request.draws, chain)) for chain in range(request.chains)]
    return Answer({"grams": grams, "squares": (chains.weights(request.feature) ** 2).sum()})
