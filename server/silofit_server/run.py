"""One run from start to end, on any Grid: gather the sites, fit, write the model, and tell the sites how it went."""

from collections.abc import Callable
from typing import TypeVar

from flwr.serverapp import Grid

from silofit_common.errors import DivergenceError, InputError, RunError, SilofitError
from silofit_common.job import make_job
from silofit_common.limits import MAX_MESSAGE_BYTES, MAX_SITES
from silofit_common.model import ModelFile
from silofit_common.names import listing
from silofit_common.protocol.envelope import request_parts, size_of
from silofit_common.protocol.survey import Finish
from silofit_server.federation.courier import Courier, Reply
from silofit_server.federation.federation import Federation, ForgottenError, RefusalError, describe
from silofit_server.federation.secrecy import reason_not_to_mask
from silofit_server.grids.inline import InlineGrid
from silofit_server.horizontal import fit_horizontal
from silofit_server.joined.scoring import score_jointly
from silofit_server.joined.transfer import fit_transfer
from silofit_server.joined.vertical import fit_vertical
from silofit_server.progress import Progress
from silofit_server.session import Session, Setup
from silofit_server.store import Store

MODES = {"horizontal": fit_horizontal, "vertical": fit_vertical, "transfer": fit_transfer}
RESUME_PATIENCE = 30.0  # for every site to come back, before a resumed run settles for a quorum
FAREWELL_SECONDS = 30.0
LATE_FAREWELL_PATIENCE = 8.0
MOST_RESTARTS = 10
LARGEST_FAREWELL = MAX_MESSAGE_BYTES - 4096  # leaves room for Flower's metadata
Result = TypeVar("Result")


def scoring_setup(
    model: ModelFile, sites: int | None, names: tuple[str, ...], wait: float, progress: Progress
) -> Setup:
    if model.mode != "vertical":
        raise InputError(f"--score is for vertical models. Score this {model.mode} one with `silofit predict`.")
    names = names or tuple(model.sites)
    return Setup(Store(None, make_job(**model.job)), sites or len(names), names, wait, score=model, progress=progress)


def open_session(grid: Grid, setup: Setup) -> Session:
    if not 1 <= setup.sites <= MAX_SITES:
        raise InputError(f"A run takes 1 to {MAX_SITES:,} sites, not {setup.sites:,}.")
    courier = Courier(grid, setup.store.checkpoint.job.round_timeout)
    return Session(setup, Federation(courier, setup.wait, setup.progress.say))


def run(grid: Grid, setup: Setup) -> ModelFile:
    session, store = open_session(grid, setup), setup.store
    try:
        if store.checkpoint.finished:
            return _repeat_farewell(session)
        convene(session)
        model = _score(session, setup.score) if setup.score else _fit(session)
    except OSError as error:
        failure = RunError(
            f"Cannot write {error.filename or store.folder}: {error.strerror}. The last checkpoint is intact. "
            "Mend that, then continue with --resume."
        )
        raise failure from None  # the sites are not told, so that they wait for the resumed server
    except SilofitError as error:
        trained = store.checkpoint.training is not None and store.checkpoint.training.round > 0
        if isinstance(error, DivergenceError) or (isinstance(error, InputError) and not trained):
            store.discard()
        _tell_sites(session, Finish(status=error.status, message=str(error)))
        raise
    finally:
        setup.progress.close()
    _farewell(session, model)
    return model


def convene(session: Session) -> None:
    """Fix the roster, and decide on masking before any data is sent."""
    setup, federation, checkpoint = session.setup, session.federation, session.setup.store.checkpoint
    if setup.store.resumed:
        if setup.sites != len(checkpoint.invited) or not set(setup.names) <= set(checkpoint.invited):
            raise InputError(f"Cannot resume with other sites. The run began with {listing(checkpoint.invited)}.")
        federation.gather(setup.sites, checkpoint.invited, patience=RESUME_PATIENCE)
    else:
        checkpoint.invited = federation.gather(setup.sites, setup.names)
        checkpoint.secure_reason = reason_not_to_mask(
            session.job, setup.sites, isinstance(federation.courier.grid, InlineGrid)
        )
    federation.secure = checkpoint.secure_reason is None
    if checkpoint.secure_reason:
        setup.progress.say(f"Secure aggregation is off: {checkpoint.secure_reason}.")
    elif session.job.secure == "off":
        session.note(f"--mode {session.job.mode} always masks its cross products, so --secure off has no effect.")


def _fit(session: Session) -> ModelFile:
    model = _with_restarts(session, MODES[session.job.mode])
    model.notes, model.exchanges = session.setup.store.checkpoint.notes, session.federation.courier.exchanges
    session.setup.store.checkpoint.traffic = session.federation.courier.traffic
    session.setup.store.finish(model)
    return model


def _score(session: Session, model: ModelFile) -> ModelFile:
    rows = _with_restarts(session, lambda each: score_jointly(each, model))
    session.setup.progress.say(f"Scored {rows:,} shared rows. The predictions are at '{model.label_holder}'.")
    return model


def _with_restarts(session: Session, work: Callable[[Session], Result]) -> Result:
    """Start over without sites that refuse, if the job allows, or with a new secret after a party restarts."""
    job, federation, checkpoint = session.job, session.federation, session.setup.store.checkpoint
    restarts = 0
    while True:
        try:
            return work(session)
        except ForgottenError as error:
            if (restarts := restarts + 1) > MOST_RESTARTS:
                raise
            session.setup.progress.say(f"{error} Starting over with new keys.")
        except RefusalError as error:
            remaining = [site for site in federation.roster if site not in error.sites]
            if job.mode != "horizontal" or not remaining:
                raise
            if not job.skip_refusing_sites:
                raise InputError(f"{error} Change the job, or go on without with --skip-refusing-sites.") from None
            session.note(f"{error} The run goes on without {listing(error.sites)}.")
            federation.roster, checkpoint.survey, checkpoint.training, checkpoint.history_bytes = (
                remaining,
                None,
                None,
                0,
            )


def _tell_sites(session: Session, outcome: Finish) -> set[str]:
    """Returns those that heard."""
    courier, replies = session.federation.courier, dict[str, Reply]()
    if sites := courier.present():
        replies, faults = courier.exchange(
            dict.fromkeys(sites, outcome), timeout=min(FAREWELL_SECONDS, 10 * courier.timeout)
        )
        if faults and outcome.status == 0:
            session.setup.progress.say(f"Not every site took the result. {describe(faults)}")
    return set(replies)


def _farewell(session: Session, model: ModelFile, last_try: bool = False) -> None:
    outcome = Finish(status=0, model=None if session.setup.score else model.to_json())
    if size_of(request_parts(outcome)) > LARGEST_FAREWELL:
        outcome = Finish(status=0, message="The model is over the message limit, so only the server has model.json.")
        session.setup.progress.say(outcome.message)
    told = _tell_sites(session, outcome)
    session.setup.store.checkpoint.sites_told = last_try or told >= set(session.setup.store.checkpoint.invited)
    session.setup.store.save()


def _repeat_farewell(session: Session) -> ModelFile:
    """The last server may have died between writing the model and telling the sites."""
    store = session.setup.store
    model = ModelFile.load(store.folder or "")
    if not store.checkpoint.sites_told:
        session.federation.gather(
            len(store.checkpoint.invited), store.checkpoint.invited, patience=LATE_FAREWELL_PATIENCE
        )
        _farewell(session, model, last_try=True)
    return model
