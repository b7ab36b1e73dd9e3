"""What the built-in strategies share, beside Flower's `Strategy`.

A strategy keeps nothing itself. All that changes is in `Training`, which is checkpointed, so a resumed run gets the
same bits.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.maths.penalty import Penalty
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Curvature
from silofit_common.wire import flower
from silofit_server.rounds.asking import outline_of_evaluation
from silofit_server.rounds.grid import SummingGrid
from silofit_server.rounds.scale import first_scale
from silofit_server.rounds.start import starting_coefficients
from silofit_server.rounds.steps import StepRule, steepest_site
from silofit_server.session.checkpoint import Training


class RoundStrategy(Strategy):
    wants_gradient: ClassVar[bool] = False  # from every site, before each round
    can_be_paced: ClassVar[bool] = False
    has_controls: ClassVar[bool] = False  # control variates, as SCAFFOLD has

    def __init__(self, sites: SummingGrid) -> None:
        self.sites = sites
        self.analysis = sites.analysis
        self.survey = sites.survey
        self.loss = sites.analysis.model.loss
        self.steps = StepRule(sites.analysis, sites.survey, self.has_controls)

    @property
    def state(self) -> Training:
        return self.sites.state

    # For configure_train and aggregate_train

    def messages_to(
        self, picked: Sequence[str], arrays: ArrayRecord, config: ConfigRecord, kind: str = "train"
    ) -> list[Message]:
        nodes = self.sites.connected()
        message = Message(RecordDict({"arrays": arrays, "config": config}), nodes[picked[0]], kind)
        return flower.copies(message, [nodes[site] for site in picked])

    def resistant_mean(self, updates: Floats) -> Floats:
        """Return what the job's `aggregate` puts in the weighted mean's place, with every site counting alike.

        It goes coordinate by coordinate (Yin et al. 2018). A trimmed mean cuts one site at least.
        """
        most = (len(updates) - 1) // 2
        trimmed = min(max(int(self.analysis.trim * len(updates) + 1e-9), 1), most)
        cut = most if self.analysis.aggregate == "median" else trimmed
        return np.asarray(np.sort(updates, axis=0)[cut : len(updates) - cut].mean(axis=0))

    # The rest of Flower's interface. The round loop asks for the pooled loss itself, when it is due.

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        """Flower's loop logs the rest."""

    # Before the first round

    @classmethod
    def paces(cls, analysis: RegressionByRounds) -> bool:
        """Return whether each site sets its own step, from the round's reach. A site's own rule takes a plain one."""
        return cls.can_be_paced and analysis.lr == "auto" and analysis.model.loss.smooth and not analysis.local

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        """One request of each kind that `first_state` and the rounds make."""
        curvature = [Curvature(plan=plan, batch_size=0)] if analysis.lr == "auto" and not cls.paces(analysis) else []
        return [*curvature, outline_of_evaluation(analysis, plan, cls.wants_gradient)]

    def first_state(self, model: ModelFile | None = None) -> Training:
        analysis = self.analysis
        if analysis.has_resistant_aggregate and (picked := analysis.picked(len(self.survey.sites))) < 3:
            raise InputError(f"--aggregate {analysis.aggregate} needs 3 sites in a round to outvote one, not {picked}.")
        plan, penalty = self.design()
        paced = self.paces(analysis)
        curvature = None
        if analysis.lr == "auto" and not paced:
            curvature = steepest_site(plan, self.batch_size, self.sites.federation.ask)
        return Training(
            plan=plan,
            l1=penalty.l1,
            l2=penalty.l2,
            curvature=curvature,
            coefficients=starting_coefficients(analysis, self.survey, plan, model),
            delta=first_scale(analysis.model, self.survey),
            mu=0.1 if analysis.mu == "adaptive" else analysis.mu,
            paced=paced,
            shuffled=analysis.lr == "auto" if analysis.sampling == "auto" else analysis.sampling == "shuffled",
        )

    def design(self) -> tuple[Plan, Penalty]:
        return self.survey.plan, self.survey.penalty(self.survey.plan, self.analysis.model.l1, self.analysis.model.l2)

    @property
    def batch_size(self) -> int:
        return 0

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

    # For the round loop

    def remarks(self) -> dict[str, Any]:
        """For the round's line of history."""
        return {}


def updates_in(replies: Sequence[Message], name: str = "arrays") -> tuple[Floats, Floats]:
    """Return each reply's array, and its number of rows."""
    updates = [reply.content.array_records[name].to_numpy_ndarrays()[0] for reply in replies]
    rows = [reply.content.metric_records["metrics"]["num-examples"] for reply in replies]
    return np.array(updates), np.array(rows, np.float64)


def mean_metrics(replies: Sequence[Message]) -> MetricRecord:
    return aggregate_metricrecords([reply.content for reply in replies], "num-examples")
