"""Running many settings on the same sites."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from silofit.compare.baselines import Errors, coefficient_error, errors_everywhere, fit_alone, pooled_fit, recorded_fit
from silofit.compare.settings import Setting
from silofit.launch.hosting import hosted
from silofit.launch.order import Launch
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.console import Say
from silofit_common.errors import DivergenceError
from silofit_common.results.model import ModelFile
from silofit_common.spec.job import Job
from silofit_server.rounds.own import own_strategy
from silofit_server.session.checkpoint import Training

Slopes = Mapping[str, float]


class Cost(NamedTuple):
    """So far, the survey included. Up is from the sites to the server."""

    exchanges: int
    bytes_up: int
    bytes_down: int


class Point(NamedTuple):
    """After one round."""

    excess_loss: float  # above the pooled fit's, as a share of it
    coefficient_error: float
    truth_error: float | None
    cost: Cost


@dataclass(frozen=True, kw_only=True)
class Trial:
    label: str
    kind: str  # federated, pooled or alone
    job: Job
    strategy: str = ""
    stragglers: float = 0.0
    errors: Errors | None = None  # None if it diverged, or if the site cannot fit alone
    coefficient_error: float | None = None
    truth_error: float | None = None
    cost: Cost | None = None
    curve: list[Point] = field(default_factory=list)

    @property
    def excess_loss(self) -> float | None:
        return self.curve[-1].excess_loss if self.curve else None


@dataclass(frozen=True, kw_only=True)
class _Yardstick:
    sources: Mapping[str, Source]
    pooled: ModelFile
    loss: float
    truth: Slopes | None

    def distances(self, slopes: Slopes) -> tuple[float, float | None]:
        from_truth = None if self.truth is None else coefficient_error(slopes, self.truth, self.pooled)
        return coefficient_error(slopes, self.pooled.coefficients, self.pooled), from_truth

    def point(self, loss: float, slopes: Slopes, cost: Cost) -> Point:
        return Point(loss / (self.loss or 1.0) - bool(self.loss), *self.distances(slopes), cost)

    def judged(self, result: Trial, model: ModelFile) -> Trial:
        from_pooled, from_truth = self.distances(model.coefficients)
        errors = errors_everywhere(model, self.sources, result.job, self.pooled)
        return replace(result, errors=errors, coefficient_error=from_pooled, truth_error=from_truth)


def compare(
    sources: Mapping[str, Source],
    settings: list[Setting],
    seeds: int,
    say: Say,
    *,
    alone: bool = True,
    policy: Path | None = None,
    truth: Slopes | None = None,
) -> list[Trial]:
    sources = {site: Source(source.read(), source.options) for site, source in sources.items()}
    results: list[Trial] = []
    baselines: list[Trial] = []
    yardsticks: dict[tuple[str, int], _Yardstick] = {}
    for number, setting in enumerate(settings, 1):
        say(f"{number}/{len(settings)}  {setting.label}")
        for seed in range(setting.job.options.seed, setting.job.options.seed + seeds):
            job = setting.job.but(seed=seed)
            which = (
                setting.objective,
                seed if job.options.test_fraction or job.options.cv else -1,
            )  # else the seed does not move it
            if which not in yardsticks:
                pooled, loss = pooled_fit(sources, job)
                yardsticks[which] = _Yardstick(sources=sources, pooled=pooled, loss=loss, truth=truth)
                baselines += _baselines(yardsticks[which], job, setting.objective, alone)
            results.append(_run(yardsticks[which], replace(setting, job=job), policy))
    return results + sorted(baselines, key=lambda each: each.kind != "pooled")


def _slopes(state: Training) -> Slopes:
    plan = state.plan
    slopes = plan.unrotated(state.coefficients)[plan.intercepts :] / plan.scale
    return {term.name: slope for term, slope in zip(plan.terms, slopes.tolist(), strict=True)}


def _run(yardstick: _Yardstick, setting: Setting, policy: Path | None) -> Trial:
    strategy = setting.label.split()[0]
    result = Trial(
        label=setting.label, kind="federated", job=setting.job, strategy=strategy, stragglers=setting.stragglers
    )
    try:
        with np.errstate(all="ignore"):
            model, curve, cost = (_run_own if setting.own else _run_ours)(yardstick, setting, policy)
    except DivergenceError:
        return result
    return replace(yardstick.judged(result, model), curve=curve, cost=cost)


def _run_ours(yardstick: _Yardstick, setting: Setting, policy: Path | None) -> tuple[ModelFile, list[Point], Cost]:
    seen: list[tuple[Slopes, Cost]] = []
    how = Launch(
        runtime="inline",
        stragglers=setting.stragglers,
        policy=policy,
        watch=lambda state, courier: seen.append(
            (_slopes(state), Cost(courier.exchanges, courier.bytes_up, courier.bytes_down))
        ),
    )
    model, store = recorded_fit(yardstick.sources, setting.job, how)
    spent = store.checkpoint
    cost = Cost(
        model.exchanges, sum(size for sent in spent.traffic.values() for _, size in sent.values()), spent.bytes_down
    )
    rounds = zip(store.history(), seen or [(model.coefficients, cost)], strict=True)
    return model, [yardstick.point(entry["loss"], *each) for entry, each in rounds], cost


def _run_own(yardstick: _Yardstick, setting: Setting, policy: Path | None) -> tuple[ModelFile, list[Point], Cost]:
    """Run the user's strategy. The loss after each round is measured for the plot alone, so it counts as no cost."""
    logging.getLogger("flwr").setLevel(logging.WARNING)
    strategy = own_strategy(str(setting.own))
    rules = Policy.load(policy) if policy else Policy.unrestricted()
    curve = []
    with hosted("inline", yardstick.sources, setting.job, rules) as sites:
        grid = sites.grid
        survey = Cost(*sites.spent)

        def cost() -> Cost:
            return Cost(
                survey.exchanges + grid.exchanges, survey.bytes_up + grid.bytes_up, survey.bytes_down + grid.bytes_down
            )

        model = sites.run(strategy, lambda: curve.append(yardstick.point(sites.loss(), _slopes(sites.state), cost())))
    return model.file, curve, cost()


def _baselines(yardstick: _Yardstick, job: Job, objective: str, alone: bool) -> list[Trial]:
    results = [yardstick.judged(Trial(label=f"pooled{objective}", kind="pooled", job=job), yardstick.pooled)]
    for site, source in yardstick.sources.items() if alone else ():
        own = fit_alone(site, source, job, yardstick.pooled)
        result = Trial(label=f"{site} alone{objective}", kind="alone", job=job)
        results.append(yardstick.judged(result, own) if own else result)
    return results
