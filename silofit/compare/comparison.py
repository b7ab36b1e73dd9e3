"""Running many settings on the same sites."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from silofit.compare.baselines import Errors, Judge, coefficient_error, fit_alone, pooled_fit, recorded_fit
from silofit.compare.pooled_rows import PooledRows
from silofit.compare.settings import Setting
from silofit.launch.order import Launch
from silofit_client.tables.reading import Source
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.errors import DivergenceError
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import in_class
from silofit_common.spec.analyses import Fitting
from silofit_common.spec.job import Job
from silofit_server.federation.courier import Courier
from silofit_server.session.checkpoint import Training

MOST_SITES_ALONE = 50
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
    loss: float
    accuracy: float | None = None
    test_rmse: float | None = None
    test_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class Trial:
    label: str
    kind: str  # federated, pooled or alone
    job: Job
    method: str = ""  # the part of the label that names a line in a figure
    conditions: tuple[str, ...] = ()  # the part that names its panel
    stragglers: float = 0.0
    errors: Errors | None = None  # None if it diverged, or if the site cannot fit alone
    coefficient_error: float | None = None
    truth_error: float | None = None
    cost: Cost | None = None
    curve: list[Point] = field(default_factory=list)

    @property
    def excess_loss(self) -> float | None:
        return self.curve[-1].excess_loss if self.curve else None

    @property
    def rounds_to_target(self) -> int | None:
        """The first round after which the pooled loss was at or below --target-loss."""
        target = self.job.options.target_loss
        reached = (number for number, point in enumerate(self.curve, 1) if target is not None and point.loss <= target)
        return next(reached, None)


class _Yardstick:
    """The pooled fit, and the pooled rows."""

    def __init__(self, sources: Mapping[str, Source], job: Job, truth: Slopes | None) -> None:
        self.sources = sources
        self.pooled, self._loss = pooled_fit(sources, job)
        self._truth = truth
        self._judge = Judge(sources, job, self.pooled)
        self._rows: tuple[bytes, PooledRows] | None = None

    def _distances(self, slopes: Slopes) -> tuple[float, float | None]:
        from_truth = None if self._truth is None else coefficient_error(slopes, self._truth, self.pooled)
        return coefficient_error(slopes, self.pooled.coefficients, self.pooled), from_truth

    def point(self, loss: float, slopes: Slopes, cost: Cost) -> Point:
        return Point(loss / (self._loss or 1.0) - bool(self._loss), *self._distances(slopes), cost, loss)

    def after_a_round(self, job: Job, state: Training, cost: Cost) -> Point:
        plan = state.plan
        if self._rows is None or self._rows[0] != plan.wire:
            self._rows = plan.wire, PooledRows.of(self.sources, plan)
        assert isinstance(job.analysis, Fitting)
        figures = self._rows[1].figures(job.analysis.model.loss.rescaled(state.delta), state.coefficients)
        loss = figures.loss + state.penalty.value(state.coefficients)
        return self.point(loss, _slopes(plan, state), cost)._replace(**figures._replace(loss=loss)._asdict())

    def judged(self, result: Trial, model: ModelFile) -> Trial:
        from_pooled, from_truth = self._distances(model.coefficients)
        errors = self._judge.errors_of(model)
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
            seed_moves_it = job.options.test_fraction or job.options.cv
            which = setting.objective, seed if seed_moves_it else -1
            if which not in yardsticks:
                yardsticks[which] = _Yardstick(sources, job, truth)
                baselines += _baselines(yardsticks[which], job, setting.objective, alone)
            results.append(_run(yardsticks[which], replace(setting, job=job), policy))
    return results + sorted(baselines, key=lambda each: each.kind != "pooled")


def _slopes(plan: Plan, state: Training) -> Slopes:
    slopes = plan.unrotated(state.coefficients)[..., plan.intercepts :] / plan.scale
    names = [term.name for term in plan.terms]
    if slopes.ndim > 1:
        names = [
            in_class(level, name)
            for level in plan.selection.trees[str(plan.selection.target)].labels[1:]
            for name in names
        ]
    return dict(zip(names, slopes.ravel().tolist(), strict=True))


def _run(yardstick: _Yardstick, setting: Setting, policy: Path | None) -> Trial:
    job = setting.job
    result = Trial(
        label=setting.label,
        kind="federated",
        job=job,
        method=setting.method,
        conditions=setting.conditions,
        stragglers=setting.stragglers,
    )
    curve = []

    def watch(state: Training, courier: Courier) -> None:
        curve.append(yardstick.after_a_round(job, state, Cost(courier.exchanges, courier.bytes_up, courier.bytes_down)))

    how = Launch(runtime="inline", stragglers=setting.stragglers, policy=policy, watch=watch)
    try:
        with np.errstate(all="ignore"):
            model, store = recorded_fit(yardstick.sources, job, how)
    except DivergenceError:
        return result
    spent = store.checkpoint
    sent = sum(size for each in spent.traffic.values() for _, size in each.values())
    cost = Cost(model.exchanges, sent, spent.bytes_down)
    at_once = [] if curve else [yardstick.point(next(store.history())["loss"], model.coefficients, cost)]
    return replace(yardstick.judged(result, model), curve=curve or at_once, cost=cost)


def _baselines(yardstick: _Yardstick, job: Job, objective: str, alone: bool) -> list[Trial]:
    """Return the pooled fit, and some sites' own. Of many classes, a single site seldom has them all."""
    results = [yardstick.judged(Trial(label=f"pooled{objective}", kind="pooled", job=job), yardstick.pooled)]
    sites = list(yardstick.sources) if alone and not yardstick.pooled.loss.outcome.is_unordered else []
    for place in np.linspace(0, len(sites) - 1, min(len(sites), MOST_SITES_ALONE)).round():
        site = sites[int(place)]
        own = fit_alone(site, yardstick.sources[site], job, yardstick.pooled)
        result = Trial(label=f"{site} alone{objective}", kind="alone", job=job)
        results.append(yardstick.judged(result, own) if own else result)
    return results
