"""From the flat job to the objects that run it. Nothing past this point asks for the name of a kind."""

from collections.abc import Iterator
from dataclasses import dataclass

from silofit_common.job import Job, flag
from silofit_common.losses import LOSSES
from silofit_common.losses.loss import Loss
from silofit_common.names import joined_by_and
from silofit_common.results.description import Finding
from silofit_server.analyses.analysis import Analysis
from silofit_server.analyses.describing import Describe
from silofit_server.analyses.imputing import Imputing
from silofit_server.analyses.private import Private
from silofit_server.analyses.regression import Regression
from silofit_server.analyses.transfer import Transfer
from silofit_server.analyses.vertical import Vertical
from silofit_server.exact.fit import Exactly
from silofit_server.exact.mixed import Mixed
from silofit_server.inference.covariance import COVARIANCES
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.loop import InRounds

ROUND_OPTIONS = (
    "rounds",
    "target_loss",
    "patience",
    "fraction",
    "lr",
    "lr_decay",
    "init",
    "min_sites",
    "sampling",
    "aggregate",
    "trim",
)


@dataclass(frozen=True)
class Compiled:
    analysis: Analysis[Finding]
    unused: dict[str, str]  # the options that this job does not read, each with the reason
    notes: list[str]  # on those of them that the user gave


def compile(job: Job) -> Compiled:
    loss, unused = LOSSES[job.loss_name].of(job), dict[str, str]()
    for option, reason in _unused(job, loss):
        unused.setdefault(option, reason)
    return Compiled(_analysis(job, loss), unused, _notes(job, unused))


def compile_regression(job: Job) -> Regression:
    loss = LOSSES[job.loss_name].of(job)
    if not job.exact:
        return Regression(job, loss, InRounds(ALGORITHMS[job.strategy], job, loss), None)
    errors = "cluster" if job.cluster else loss.covariance if job.errors == "classical" else job.errors
    if job.weights and errors == "huber":
        errors = None
    kind, method = Imputing if job.missing == "impute" else Regression, (Mixed if job.random else Exactly)(job, loss)
    return kind(job, loss, method, COVARIANCES[errors] if errors and not job.penalised else None)


def _analysis(job: Job, loss: Loss) -> Analysis[Finding]:
    if job.epsilon:
        return Private(job, loss)
    if job.describe:
        return Describe(job)
    if job.joined:
        return Vertical(job, loss) if job.mode == "vertical" else Transfer(job, loss)
    return compile_regression(job)


def _unused(job: Job, loss: Loss) -> Iterator[tuple[str, str]]:
    """An option may come several times, and its first reason counts."""
    mode = f"with --mode {job.mode}"
    of_algorithms = dict.fromkeys(option for kind in ALGORITHMS.values() for option in kind.options)
    if job.joined:
        idle = ["strategy"] * (job.strategy != "exact") + [*ROUND_OPTIONS, *of_algorithms]
        yield from ((option, f"{mode}, which is solved in one pass") for option in idle)
        yield "skip_refusing_sites", f"{mode}, which needs every party"
        if job.secure != "on":
            yield "secure", f"{mode}, which always masks its cross products"
    else:
        yield "match_ids", "in horizontal mode, which joins nothing"
    if job.exact:
        reason = "with --strategy exact, which uses every site and trains in no rounds"
        yield from ((option, reason) for option in (*ROUND_OPTIONS, *of_algorithms))
        if not job.penalised:
            yield "scaling", "on an exact fit with no penalty, which is the same under every scaler"
    for option in of_algorithms:
        users = [name for name, kind in ALGORITHMS.items() if option in kind.options]
        if job.strategy not in users:
            yield option, f"without --strategy {users[0]}" if len(users) == 1 else f"with --strategy {job.strategy}"
    if job.aggregate != "trimmed-mean":
        yield "trim", "without --aggregate trimmed-mean"
    if job.fraction == 1:
        yield "sampling", "when every site trains in every round"
    for name, kind in LOSSES.items():
        yield from ((option, f"without --loss {name}") for option in kind.options if option not in loss.options)
    if job.epsilon:
        yield from ((option, "with --epsilon, which steps on whole tables") for option in ("batch_size", "backend"))
        if job.local_epochs == 1:
            yield "mu", "with one local epoch"
    else:
        yield "dp_delta", "without --epsilon"
    if job.missing != "impute":
        yield "imputations", "without --missing impute"
    if job.cluster:
        yield "errors", "with --cluster, whose errors are robust already"
    if not job.exact or job.penalised or job.mode == "transfer" or loss.covariance != "classical":
        yield "errors", "on this fit, which has no classical standard errors"


def _notes(job: Job, unused: dict[str, str]) -> list[str]:
    flags: dict[str, list[str]] = {}
    for option, reason in unused.items():
        if option in job.model_fields_set and (value := getattr(job, option)) is not None and value is not False:
            flags.setdefault(reason, []).append(flag(option))
    return [
        f"{joined_by_and(names)} {'has' if len(names) == 1 else 'have'} no effect {reason}."
        for reason, names in flags.items()
    ]
