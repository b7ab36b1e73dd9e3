"""An algorithm says how to start, what to ask in a round, and what to do with the total.

It keeps nothing itself. All that changes is in `Training`, which is checkpointed, so a resumed run gets the same bits.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import DELTA_PER_MEDIAN
from silofit_common.maths.penalty import Penalty
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request, Sums
from silofit_common.statistics.training import Curvature, Measure, MeasuringRequest
from silofit_server.federation.federation import Federation
from silofit_server.federation.totals import Ask, Total
from silofit_server.rounds.start import starting_coefficients
from silofit_server.rounds.steps import StepRule, steepest_site
from silofit_server.session.checkpoint import Training
from silofit_server.survey.survey import Survey

MEDIAN_GRID = 2.0 ** np.linspace(-3, 3, 25)  # times the last median, for an automatic δ


@dataclass(frozen=True, kw_only=True)
class Round:
    number: int
    gradient: Floats | None = None  # the pooled one at the present coefficients, if the algorithm wants it
    stragglers: dict[str, int] = field(default_factory=dict)  # simulated: the epochs that these sites will finish


@dataclass(frozen=True)
class Algorithm(ABC):
    analysis: RegressionByRounds
    survey: Survey

    wants_gradient: ClassVar[bool] = False  # from every site, before each round
    keeps_partial_work: ClassVar[bool] = True  # if not, a round goes on without its stragglers
    can_be_paced: ClassVar[bool] = False
    has_controls: ClassVar[bool] = False  # control variates, as SCAFFOLD has

    @cached_property
    def loss(self) -> Loss:
        return self.analysis.model.loss

    @cached_property
    def steps(self) -> StepRule:
        return StepRule(self.analysis, self.survey, self.has_controls)

    @classmethod
    def paces(cls, analysis: RegressionByRounds) -> bool:
        """Return whether each site sets its own step, from the round's reach."""
        return cls.can_be_paced and analysis.lr == "auto" and analysis.model.loss.smooth

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        """One request of each kind that `start` and the rounds make."""
        curvature = [Curvature(plan=plan, batch_size=0)] if analysis.lr == "auto" and not cls.paces(analysis) else []
        return [*curvature, Measure(**outline_of_measure(analysis, plan), gradient=cls.wants_gradient)]

    def start(self, ask: Ask, model: ModelFile | None = None) -> Training:
        if self.analysis.has_resistant_aggregate and (picked := self.analysis.picked(len(self.survey.sites))) < 3:
            raise InputError(
                f"--aggregate {self.analysis.aggregate} needs 3 sites in a round to outvote one, not {picked}."
            )
        analysis = self.analysis
        (plan, penalty) = self.design(ask)
        curvature = None
        paced = self.paces(analysis)
        if analysis.lr == "auto" and not paced:
            curvature = steepest_site(plan, self.batch_size, ask)
        return Training(
            plan=plan,
            l1=penalty.l1,
            l2=penalty.l2,
            curvature=curvature,
            coefficients=starting_coefficients(analysis, self.survey, plan, model),
            delta=self._first_scale,
            mu=0.1 if analysis.mu == "adaptive" else analysis.mu,
            paced=paced,
            shuffled=analysis.lr == "auto" if analysis.sampling == "auto" else analysis.sampling == "shuffled",
        )

    @property
    def _first_scale(self) -> float:
        """Of the loss, such as Huber's δ. A loss without a scale ignores it."""
        if self.loss.scale and not self.analysis.model.finds_scale:
            return self.loss.scale
        return 1.345 * self.survey.target_size * (self.loss.scale_per_median / DELTA_PER_MEDIAN)

    def prepare(self, state: Training, this: Round, federation: Federation) -> None:
        """Ask all the sites for what the round needs beforehand."""
        if state.paced:
            self.steps.measure(state, this.number, federation)

    @abstractmethod
    def request(self, state: Training, this: Round) -> MeasuringRequest:
        """What a picked site is asked."""

    @abstractmethod
    def step(self, state: Training, this: Round, total: Total) -> Floats:
        """The next coefficients. It may change the state's `memory`."""

    def combined(self, total: Total, name: str) -> Floats:
        """The mean of a sum over the rows, or what the job's `aggregate` puts in its place."""
        if not self.analysis.has_resistant_aggregate:
            return total[name] / total["rows"]
        return resistant_mean(self.analysis, np.array([each[name] / each["rows"] for each in total.each]))

    def design(self, ask: Ask) -> tuple[Plan, Penalty]:
        return self.survey.plan, self.survey.penalty(self.survey.plan, self.analysis.model.l1, self.analysis.model.l2)

    def observe(self, state: Training, loss: float) -> None:  # noqa: B027  (most algorithms have no use for it)
        """Told each round's pooled loss, before the state's `last_loss` moves on."""

    def remarks(self, state: Training) -> dict[str, Any]:
        """For the round's line of history."""
        return {}

    def doubts(self) -> list[str]:
        """For the user, before training starts."""
        if self.paces(self.analysis):
            return []
        analysis = self.analysis
        sizes = self.survey.standardised().scale
        doubts = []
        if analysis.model.scaling == "none" and sizes.max(initial=1) > 30 * sizes.min(initial=1):
            doubts.append("The features differ widely in size, so with --scaling none training will be very slow.")
        if analysis.has_resistant_aggregate and analysis.lr == "auto":
            doubts.append(
                "Warning: the start and the step come from plain sums, so a site with wild values can still spoil this "
                f"run. --aggregate {analysis.aggregate} resists one best with --strategy fedavg, "
                "and the mse or huber loss."
            )
        return doubts

    @property
    def adapts(self) -> bool:
        """Whether the next request depends on the last evaluation."""
        return self.wants_gradient

    @property
    def batch_size(self) -> int:
        return 0

    def measured(self, state: Training) -> dict[str, Any]:
        """The fields with which a request measures the present coefficients."""
        follows = self.analysis.model.finds_scale
        thresholds = tuple((state.delta / self.loss.scale_per_median * MEDIAN_GRID).tolist()) if follows else ()
        loss = self.loss.rescaled(state.delta)
        return {"plan": state.plan, "coefficients": state.coefficients, "loss": loss, "thresholds": thresholds}

    def follow_scale(self, state: Training, asked: MeasuringRequest, sums: Sums) -> None:
        """An automatic δ follows the median size of the residuals."""
        if asked.thresholds:
            shares = sums["below"] / max(float(sums["rows"]), 1.0) + 1e-12 * np.arange(len(MEDIAN_GRID))  # no ties
            median = float(np.interp(0.5, shares, asked.thresholds))
            state.delta = max(self.loss.scale_per_median * median, 1e-12 * self.survey.target_size)


def resistant_mean(analysis: RegressionByRounds, updates: Floats) -> Floats:
    """Coordinate by coordinate, with every site counting alike (Yin et al. 2018). A trimmed mean cuts one at least."""
    most = (len(updates) - 1) // 2
    cut = most if analysis.aggregate == "median" else min(max(int(analysis.trim * len(updates) + 1e-9), 1), most)
    return np.asarray(np.sort(updates, axis=0)[cut : len(updates) - cut].mean(axis=0))


def outline_of_measure(analysis: RegressionByRounds, plan: Plan) -> dict[str, Any]:
    """Stands for `Algorithm.measured` in a manifest."""
    return {
        "plan": plan,
        "coefficients": np.zeros(plan.width),
        "loss": analysis.model.loss,
        "thresholds": (1.0,) if analysis.model.finds_scale else (),
    }
