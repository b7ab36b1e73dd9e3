"""The answer of multiple imputation."""

from silofit_client.answers.answer import Answer, answers
from silofit_client.site import Site
from silofit_common.maths.triangles import upper
from silofit_common.protocol.imputation import Chained


@answers(Chained)
def chained(site: Site, request: Chained) -> Answer:
    chains, grams = site.chains(request.plan), []
    observed = ~chains.gaps[request.feature][chains.incomplete]
    for chain in range(request.chains):
        rows = chains.filled(request.draws, chain, chain)[observed]
        grams.append(upper(chains.complete_gram + rows.T @ rows))
    return Answer({"grams": grams})
