"""The answer of multiple imputation."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, fit_weighting, over_the_rows
from silofit_client.answers.roughening import RARE_SD
from silofit_client.rows.blurring import weights_near_one
from silofit_client.rows.imputing import Chains
from silofit_client.rows.matrix import added_up
from silofit_client.rules.inputs import People, Stream
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import gram_with
from silofit_common.maths.triangles import upper
from silofit_common.statistics.imputation import Chained


class _Chain:
    """One chain of a request, at its last draw."""

    def __init__(self, site: Site, chains: Chains, request: Chained, place: int) -> None:
        draws = request.draws[place]
        self._models = request.models
        self._draw = request.models.draw(draws[-1])
        if request.starts:
            self._rows = chains.at_the_start()
        else:
            self._rows = chains.after(draws, request.first_chain + place, site.suppression.is_in_force)
        self.person = self._rows.analysis.person
        self._chains = chains
        self._seed = (
            chains.seed_of(draws, request.first_chain + place, "rough") if site.suppression.is_in_force else None
        )

    def _rough_gram(self, weights: Floats, purpose: str) -> Floats:
        """Return a Gram matrix with factors of its own. The ratio of two would else give a rare pair's fitted value."""
        features, rows = self._rows.features, self._chains.rows
        factors = weights_near_one(rows, f"{self._seed} {purpose}", RARE_SD)[rows.train] if self._seed else 1.0
        return upper(gram_with(features.z, features.weigh(weights * factors)))

    @cached_property
    def _chances(self) -> Floats:
        """Of each class of each drawn category, in each row."""
        chances = [np.zeros((0, len(self._rows.features)))]
        for name in self._models.classes:
            scores = self._draw.features[name].coefficients @ self._rows.features.z.T
            odds = np.exp(scores - scores.max(axis=0))
            chances.append(odds / odds.sum(axis=0))
        return np.vstack(chances)

    def information(self) -> Floats:
        """NaN where a fitted value is impossible, since no sum of the analysis is sent then."""
        likelihood = self._models.likelihood
        block = self._rows.analysis
        parameters = self._draw.parameters
        losses = likelihood.loss_at(parameters).value(block.y, block.eta(likelihood.split(parameters)[0]))
        return np.where(np.isfinite(losses), likelihood.row_information(block, parameters), np.nan)

    def chance(self, place: int) -> Floats:
        return self._rows.features.weigh(self._chances[place])

    def doubt(self, place: int) -> Floats:
        """Return how much each row's class is in doubt. A gradient rests on those rows."""
        return np.asarray(self.chance(place) * (1 - self._chances[place]))

    def sums(self) -> dict[str, Any]:
        features = self._rows.features
        members = [
            self._rows.values[name] == each for name, count in self._models.classes.items() for each in range(count)
        ]
        residuals = self._chances - np.reshape(members, self._chances.shape)
        return self._of_the_analysis() | {
            "rows": self._rows.rows,
            "gram": self._rough_gram(np.ones(len(features)), "gram"),
            "class_gradients": features.weigh(residuals) @ features.z,
            "class_grams": [self._rough_gram(each, f"class {place}") for place, each in enumerate(self._chances)],
        }

    def _of_the_analysis(self) -> dict[str, Any]:
        likelihood = self._models.likelihood
        block = self._rows.analysis
        parameters = self._draw.parameters
        loss = likelihood.loss_at(parameters)
        eta = block.eta(likelihood.split(parameters)[0]) + likelihood.baseline(block, parameters)
        expansion = likelihood.expand(block, parameters, expected=True)
        squares = loss.gradient(block.y, eta) ** 2 / np.maximum(loss.information(block.y, eta), 1e-300)
        sums = {
            "gradient": expansion.gradient,
            "hessian": upper(expansion.hessian),
            "pearson": block.weigh(squares).sum(),
        }
        if all((np.abs(each) < 1e60).all() for each in (expansion.value, *sums.values())):
            return sums | {"outside": 0}
        return {name: np.zeros_like(each) for name, each in sums.items()} | {"outside": 1}


def _footprint(site: Site, request: Chained) -> Footprint:
    models = request.models
    in_memory = lru_cache(maxsize=1)(
        lambda place: _Chain(site, site.chains(request.plan, request.recipe), request, place)
    )

    def stream(place: int, weights: Callable[[_Chain], Floats]) -> Stream:
        def people() -> Iterator[People]:
            chains = site.chains(request.plan, request.recipe)
            for part in chains.parts():
                chain = in_memory(place) if part is chains else _Chain(site, part, request, place)
                yield People(chain.person, weights(chain))

        return people

    weightings = []
    for place in range(len(request.draws)):
        if models.likelihood.row_loss().is_a_likelihood:
            weightings.append(fit_weighting(stream(place, _Chain.information), may_be_impossible=True))
        for index, name in enumerate(name for name, count in models.classes.items() for _ in range(count)):
            what = f"the weights in the imputation of '{name}'"
            cure = "Merge its rare levels, or leave out a feature that nearly decides it"
            for weights in (_Chain.chance, _Chain.doubt):
                weightings.append(Weighting(what, cure, stream(place, partial(weights, place=index))))
    return over_the_rows(site, request).weighted_by(*weightings)


@answers(Chained, _footprint)
def chained(site: Site, request: Chained) -> Answer:
    def sums_of(chains: Chains) -> dict[str, Any]:
        own = [_Chain(site, chains, request, place).sums() for place in range(len(request.draws))]
        return {name: np.reshape([each[name] for each in own], kind.shape) for name, kind in request.sums().items()}

    sums = added_up(sums_of, site.chains(request.plan, request.recipe).parts())
    is_inside = sums["outside"] == 0  # else the sums of the other parts would show which rows are impossible
    of_the_analysis = {name: (sums[name].T * is_inside).T for name in ("gradient", "hessian", "pearson")}
    return Answer(sums | of_the_analysis | {"outside": 1 * ~is_inside})
