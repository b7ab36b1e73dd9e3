"""A Flower strategy of the user's own. Its code runs at the server alone, and the sites answer as for FedProx."""

import logging
import random
import runpy
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import DivergenceError, InputError, RunError, SilofitError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import JOB_ENTRY, Measure, Train
from silofit_common.wire.arrays import weights_in
from silofit_common.wire.flower import to_bytes
from silofit_server.grids.base import NamedGrid, Relay
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.sampling import Sampler
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy


def own_strategy(reference: str) -> "Strategy":
    """From FILE.py:NAME or MODULE:NAME, which is a class or a function that needs no arguments."""
    from flwr.serverapp.strategy import Strategy

    place, _, name = reference.rpartition(":")
    try:
        is_file = place.endswith(".py")
        make = _names_in(place, Path(place).read_bytes())[name] if is_file else resolve_name(reference)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"--strategy {reference} cannot be loaded ({_in_words(error)}).") from None
    try:
        strategy = make()
    except Exception as error:
        raise InputError(
            f"{name} cannot be made without arguments ({_in_words(error)}). Name a function that makes it."
        ) from None
    if not isinstance(strategy, Strategy):
        raise InputError(f"{name} gives no Strategy of flwr.serverapp.strategy.")
    return strategy


@lru_cache
def _names_in(file: str, content: bytes) -> dict[str, Any]:
    """The file is run again only if its content has changed."""
    return runpy.run_path(file)


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Flower's strategies sample from Python's global generator. NumPy's, which gives its noise, is left unseeded."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


class LocalWork(FedProx):
    """What a site does for a Flower strategy, whose config has one step size for all the sites."""

    can_be_paced = False

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        return [
            each.but(by_own_strategy=True) if isinstance(each, Train) else each for each in super().asks(analysis, plan)
        ]


class WatchedGrid(Relay[NamedGrid]):
    """The Grid that the strategy gets. It keeps count, and lets no round fail in silence."""

    def __init__(
        self, grid: NamedGrid, picked: Callable[[int], Collection[str]] | None, roster: Collection[str]
    ) -> None:
        """Wrap the grid. With `picked`, only those sites train in a round, whomever the strategy addresses."""
        super().__init__(grid)
        self._picked = picked
        self._roster = roster
        self.last_trained: list[str] = []
        self.rounds = self.exchanges = self.bytes_down = self.bytes_up = 0
        self.participation = Counter[str]()

    def connected(self) -> dict[str, int]:
        """Return the roster's connected sites in order, so that a seeded draw among them repeats."""
        return {site: node for site, node in sorted(self._grid.connected().items()) if site in self._roster}

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        messages = list(messages)
        names = {node: site for site, node in self.connected().items()}
        if not messages:
            return []
        trains = messages[0].metadata.message_type.startswith("train")
        if trains and self._picked and len(messages) == len(names):
            picked = self._picked(self.rounds + 1)
            messages = [each for each in messages if names[each.metadata.dst_node_id] in picked]
        self.bytes_down += sum(len(to_bytes(each)) for each in messages)
        replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        if replies and all(each.has_error() for each in replies):
            raise InputError(f"No site can answer this strategy: {replies[0].error.reason}.")
        self.rounds = self.rounds + trains
        self.exchanges = self.exchanges + 1
        self.bytes_up += sum(len(to_bytes(each)) for each in replies)
        if trains:
            self.last_trained = sorted(names[each.metadata.src_node_id] for each in replies if each.has_content())
            self.participation.update(self.last_trained)
        return replies


class FlowerLoop:
    """Surveyed sites, with the `grid`, the first `arrays` and the `config` that a Flower strategy starts from."""

    def __init__(self, session: Session, analysis: RegressionByRounds, survey: Survey) -> None:
        self._session = session
        self._work = LocalWork(analysis, survey)
        self.state = self._work.start(session.federation.ask, session.setup.start)
        sampler = Sampler(analysis, session.federation.roster, self.state.shuffled)
        picked = (lambda number: sampler.draw(number).picked) if analysis.fraction < 1 else None
        self.grid = WatchedGrid(session.federation.courier.grid, picked, session.federation.roster)
        self.count = len(survey.sites)
        self.arrays = ArrayRecord([self.state.coefficients])
        first_step = self._work.common_step(self.state, Round(number=1))
        self.config = ConfigRecord({JOB_ENTRY: self._job(), "lr": first_step, "lr-decay": analysis.lr_decay or 0.0})

    def _job(self) -> list[bytes]:
        return self._work.request(self.state, Round(number=1)).but(budget=None).pack()

    def train(self, strategy: "Strategy", watch: Callable[[], None] | None = None) -> ArrayRecord:
        """Run it for the job's rounds. `watch` is called after each, when `state` has the new weights."""
        from flwr.serverapp.strategy import FedXgbBagging, FedXgbCyclic

        if isinstance(strategy, FedXgbBagging | FedXgbCyclic):
            raise InputError(f"{type(strategy).__name__} combines XGBoost's trees, and these sites fit a linear model.")
        if (needed := getattr(strategy, "min_available_nodes", 0)) > self.count:
            raise InputError(
                f"The strategy would wait for {needed} sites, and there are {self.count}. Lower its minimums."
            )

        def after_round(number: int, arrays: ArrayRecord) -> None:
            if number and watch:
                self.state.coefficients = self._weights(arrays)
                self.state.round = number
                watch()

        analysis = self._work.analysis
        configs: dict[str, Any] = {"train_config": self.config, "evaluate_config": self.config}
        result = strategy.start(
            self.grid, self.arrays, analysis.rounds, analysis.round_timeout, evaluate_fn=after_round, **configs
        )
        return result.arrays

    def loss(self) -> float:
        """The pooled objective at the weights in `state`. An automatic δ follows them."""
        state = self.state
        request = Measure(**self._work.measured(state))
        total = self._session.federation.ask(request, need=self._work.analysis.quorum(self.count))
        self._work.follow_scale(state, request, total.sums)
        self.config[JOB_ENTRY] = self._job()
        return float(total["loss"] / total["rows"]) + state.penalty.value(state.coefficients)

    def _weights(self, arrays: ArrayRecord) -> Floats:
        if not arrays:
            raise InputError("The strategy gave no weights: it aggregated no round. Its log says why.")
        try:
            coefficients = weights_in(arrays, self.state.plan.width)
        except ValueError as error:
            raise InputError(f"These weights cannot be used: {error}.") from None
        if not np.isfinite(coefficients).all():
            raise DivergenceError("the strategy's weights are no longer finite")
        return coefficients

    def fit_of(self, arrays: ArrayRecord) -> Fit:
        return Fit(
            plan=self.state.plan,
            coefficients=self._weights(arrays),
            likelihood=SumOfLosses(loss=self._work.loss.rescaled(self.state.delta)),
            spread=self._work.survey.target_size,
            participation=self.grid.participation,
            rounds=self.grid.rounds,
            quorum=self._work.analysis.quorum(self.count),
            penalty=self.state.penalty,
        )


def train_by_own_strategy(session: Session, analysis: RegressionByRounds, survey: Survey) -> Fit:
    """The strategy's state is its own, and is not in the checkpoint. So a resumed run trains from the first round."""
    reference = session.job.options.strategy
    strategy = own_strategy(reference)
    loop = FlowerLoop(session, analysis, survey)
    logging.getLogger("flwr").setLevel(logging.WARNING)
    session.say(f"{type(strategy).__name__} on {survey.rows:,} rows, from round 1.")

    def record_round() -> None:
        loss = loop.loss()
        if not np.isfinite(loss):
            raise DivergenceError("the strategy's loss is no longer finite")
        session.setup.store.record({"round": loop.state.round, "sites": loop.grid.last_trained, "loss": loss})
        session.setup.progress.round(loop.state.round, analysis.rounds, loss)

    try:
        with seeded(analysis.seed):
            arrays = loop.train(strategy, record_round)
    except (SilofitError, OSError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = next((each for each in reversed(frames) if reference.startswith(each.filename)), frames[-1])
        raise RunError(
            f"--strategy {reference} failed at line {last.lineno} of {last.filename} ({_in_words(error)}).",
            for_sites="The server's own strategy failed.",
        ) from None
    session.federation.courier.exchanges += loop.grid.exchanges
    return loop.fit_of(arrays)
