"""A Flower strategy of the user's own. Its code runs at the server alone, on the same grid and loop as ours."""

import logging
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import Strategy

from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, RunError, SilofitError
from silofit_common.outside import error_in_words, load_named
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.spec.job import Job
from silofit_common.spec.strategies import FLOWERS_MEANS, is_own
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Train
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.grid import SummingGrid
from silofit_server.rounds.loop import Loop
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

_MINIMUMS = ("min_available_nodes", "min_train_nodes", "min_evaluate_nodes")


def own_strategy(reference: str) -> Strategy:
    """From FILE.py:NAME or MODULE:NAME, which is a class or a function that needs no arguments."""
    make = load_named("--strategy", reference)
    name = reference.rpartition(":")[2]
    try:
        strategy = make()
    except Exception as error:
        raise InputError(
            f"{name} cannot be made without arguments ({error_in_words(error)}). Name a function that makes it."
        ) from None
    if not isinstance(strategy, Strategy):
        raise InputError(f"{name} gives no Strategy of flwr.serverapp.strategy.")
    return strategy


def takes_only_a_mean(strategy: Strategy) -> bool:
    """Return whether one reply with the sites' total serves it as well as a reply from each, so that masks can."""
    if hasattr(strategy, "takes_only_a_mean"):
        return bool(strategy.takes_only_a_mean)
    kinds = [getattr(stock, name) for name in FLOWERS_MEANS]
    hooks = ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn")
    return (
        any(type(strategy).aggregate_train is kind.aggregate_train for kind in kinds)
        and type(strategy).aggregate_evaluate is stock.FedAvg.aggregate_evaluate
        and all(getattr(strategy, name, None) is getattr(stock.FedAvg(), name) for name in hooks)
    )


def names_a_mean(job: Job) -> bool:
    """Return whether the job has a strategy of the user's own that masks can serve."""
    return is_own(job.options.strategy) and takes_only_a_mean(own_strategy(job.options.strategy))


def check_masks(strategy: Strategy, secure: str) -> None:
    if secure == "on" and not takes_only_a_mean(strategy):
        raise InputError(
            f"{type(strategy).__name__} cannot go with --secure on: it may need each site's own update, and masks give "
            "one reply with their weighted mean. If that is all it uses, add `takes_only_a_mean = True` to its class."
        )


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
            each.but(by_own_strategy=not analysis.is_stock_mean) if isinstance(each, Train) else each
            for each in super().asks(analysis, plan)
        ]


def grid_for_flower(session: Session, analysis: RegressionByRounds, survey: Survey) -> tuple[SummingGrid, ConfigRecord]:
    """Return the sites as a Flower strategy of the user's own finds them, and the config that it starts from."""
    grid = SummingGrid(session, analysis, survey)
    grid.is_for_own_code = not analysis.is_stock_mean
    grid.replies_by_site = not session.federation.secure
    work = LocalWork(grid)
    grid.begin(work.first_state(session.setup.start))
    config = ConfigRecord({"lr": work.common_step(1), "lr-decay": analysis.lr_decay or 0.0})
    if work.mu:
        config["proximal-mu"] = work.mu
    return grid, config


def train_with(
    strategy: Strategy, session: Session, grid: SummingGrid, arrays: ArrayRecord, config: ConfigRecord
) -> Fit:
    if isinstance(strategy, stock.FedXgbBagging | stock.FedXgbCyclic):
        raise InputError(f"{type(strategy).__name__} combines XGBoost's trees, and these sites fit a linear model.")
    count = len(grid.connected())
    if (needed := max(getattr(strategy, name, 0) for name in _MINIMUMS)) > count:
        raise InputError(f"The strategy would wait for {needed} sites, and there are {count}. Lower its minimums.")
    session.setup.store.forget_history()
    with seeded(grid.analysis.seed):
        return Loop(session, grid, strategy).run(arrays, config)


def train_by_own_strategy(session: Session, analysis: RegressionByRounds, survey: Survey) -> Fit:
    """The strategy's state is its own, and is not in the checkpoint. So a resumed run trains from the first round."""
    reference = session.job.options.strategy
    strategy = own_strategy(reference)
    grid, config = grid_for_flower(session, analysis, survey)
    if isinstance(strategy, stock.FedProx) and "proximal-mu" in config:
        raise InputError(
            "Flower's FedProx sends its own proximal_mu, so --mu would have no effect. Name a function that returns "
            "FedProx(proximal_mu=...), or use --strategy fedprox."
        )
    step = cast(float, config["lr"])
    session.say(f"The strategy gets the sites' step size as config['lr'] = {step:.3g}.")
    logging.getLogger("flwr").setLevel(logging.WARNING)
    try:
        return train_with(strategy, session, grid, ArrayRecord([grid.state.coefficients]), config)
    except (SilofitError, OSError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = next((each for each in reversed(frames) if reference.startswith(each.filename)), frames[-1])
        raise RunError(
            f"--strategy {reference} failed at line {last.lineno} of {last.filename} ({error_in_words(error)}).",
            for_sites="The server's own strategy failed.",
        ) from None
