"""A loss, a statistic, a term and an analysis from outside the packages. Tests register them for their own duration."""

import numpy as np

from silofit_client.answers import Answer
from silofit_client.rows.matrix import added_up
from silofit_common.design.terms import SentTerm, Term
from silofit_common.likelihoods.links import LOG
from silofit_common.likelihoods.loss import Loss
from silofit_common.statistics.request import PlanRequest, Sum
from silofit_server.analyses.surveyed import Surveyed


class Counts(Loss):
    kind = "counts"
    title = "Poisson deviance"
    link = LOG
    steepest = 8.0

    def value(self, y, eta):
        return np.exp(eta) - y - y * (eta - np.log(np.maximum(y, 1e-300)))

    def gradient(self, y, eta):
        return np.exp(eta) - y

    def curvature(self, y, eta):
        return np.exp(eta)


class Cubes(PlanRequest):
    route = "query.cubes"

    def sums(self):
        return {"cubes": Sum("the sum of the cubes of each term", (self.plan.width,))}


def cubes(site, request):
    return Answer(added_up(lambda block: {"cubes": block.counts @ block.z**3}, site.design(request.plan).blocks()))


class Skewness(Surveyed):
    def asks_after_survey(self, plan):
        return [Cubes(plan=plan)]

    def run_on(self, session, survey):
        total = session.federation.ask(Cubes(plan=survey.standardised()))
        return dict(zip((term.name for term in survey.plan.terms), total["cubes"][1:] / survey.rows, strict=True))


class Product(Term):
    kind = "product"

    parts: tuple[SentTerm, ...]

    @property
    def name(self):
        return ":".join(part.name for part in self.parts)

    @property
    def reads(self):
        return tuple(read for part in self.parts for read in part.reads)

    def values(self, cells):
        return np.prod([part.values(cells) for part in self.parts], axis=0)
