"""One run from start to end, on any Grid: gather the sites, fit, write the model, and tell the sites how it went."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from silofit_common.errors import DivergenceError, InputError, RunError, SilofitError
from silofit_common.job import make_job
from silofit_common.limits import MAX_MESSAGE_BYTES, MAX_SITES
from silofit_common.names import listing
from silofit_common.protocol.joined import MAX_PARTIES
from silofit_common.protocol.survey import Finish
from silofit_common.results.description import Description, Finding, load_result
from silofit_common.results.model import ModelFile
from silofit_common.results.site_copy import shared_copy, with_own_intercept
from silofit_server.analyses.analysis import Analysis, analyse
from silofit_server.analyses.scoring import Scoring
from silofit_server.analyses.surveyed import rejoin
from silofit_server.compile import compile
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import Federation, ForgottenError, RefusalError, describe
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.grids.base import NamedGrid
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session, Setup
from silofit_server.session.store import Store

RESUME_PATIENCE = 30.0  # for every site to come back, before a resumed run settles for a quorum
FAREWELL_SECONDS = 30.0
SLOWEST_BYTES_PER_SECOND = 16_000  # a link that is dead, and not just slow, is found by keepalive
LATE_FAREWELL_PATIENCE = 8.0
MOST_RESTARTS = 10
LARGEST_FAREWELL = MAX_MESSAGE_BYTES - 2**20  # leaves room for a site's own figures
Result = TypeVar("Result")


def scoring_setup(
    model: ModelFile, sites: int | None, names: tuple[str, ...], wait: float, progress: Progress
) -> Setup:
    if not model.needs_every_party:
        raise InputError(f"--score is for vertical models. Score this {model.mode} one with `silofit predict`.")
    names = names or tuple(model.sites)
    return Setup(
        store=Store(None, make_job(**model.job)),
        sites=sites or len(names),
        names=names,
        wait=wait,
        score=model,
        progress=progress,
    )


def open_session(grid: NamedGrid, setup: Setup) -> Session:
    if not 1 <= setup.sites <= MAX_SITES:
        raise InputError(f"A run takes 1 to {MAX_SITES:,} sites, not {setup.sites:,}.")
    if (job := setup.store.checkpoint.job).joined and not 2 <= setup.sites <= MAX_PARTIES:
        raise InputError(f"--mode {job.mode} needs 2 to {MAX_PARTIES} parties, and has {setup.sites}.")
    courier = Courier(grid, job.round_timeout)
    return Session(setup, Federation(courier, setup.wait, setup.progress.say))


def run(grid: NamedGrid, setup: Setup) -> Finding:
    with closing(setup.store):
        return _run(grid, setup)


def _run(grid: NamedGrid, setup: Setup) -> Finding:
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
        trained = trained or bool(store.checkpoint.spent.costs)
        if isinstance(error, DivergenceError) or (isinstance(error, InputError) and not trained):
            store.discard()
        outcome = Finish(status=error.status, message=error.for_sites or str(error))
        _tell_sites(session, lambda site: outcome)
        raise
    finally:
        setup.progress.close()
    _farewell(session, model)
    return model


def convene(session: Session) -> None:
    """Fix the roster, and decide on masking before any data is sent."""
    setup, federation, checkpoint = session.setup, session.federation, session.checkpoint
    if setup.store.resumed:
        if setup.sites != len(checkpoint.invited) or not set(setup.names) <= set(checkpoint.invited):
            raise InputError(f"Cannot resume with other sites. The run began with {listing(checkpoint.invited)}.")
        federation.gather(setup.sites, checkpoint.invited, patience=RESUME_PATIENCE)
    else:
        checkpoint.invited = federation.gather(setup.sites, setup.names)
        checkpoint.secure_reason = reason_not_to_mask(session.job, setup.sites, federation.courier.grid.in_one_process)
    federation.secure = checkpoint.secure_reason is None
    if checkpoint.secure_reason:
        setup.progress.say(f"Secure aggregation is off: {checkpoint.secure_reason}.")


def _fit(session: Session) -> Finding:
    compiled, store = compile(session.job), session.setup.store
    for note in store.repairs if store.resumed else compiled.notes:
        session.note(note)
    [model] = with_restarts(session, [compiled.analysis])
    model.notes, model.exchanges = session.checkpoint.notes, session.federation.courier.exchanges
    store.checkpoint.traffic = session.federation.courier.traffic
    store.checkpoint.bytes_down = session.federation.courier.bytes_down

    def files() -> dict[str, bytes]:
        from silofit_server.report.page import render
        from silofit_server.report.sheets import description_files, files_of

        if isinstance(model, Description):
            return description_files(model)
        page = render(model, store.history(), store.checkpoint.traffic, compiled.unused)
        return {"report.html": page.encode()} | files_of(model)

    store.finish(model, files)
    return model


def _score(session: Session, model: ModelFile) -> ModelFile:
    [rows] = with_restarts(session, [Scoring(model)])
    session.say(f"Scored {rows:,} shared rows. The predictions are at '{model.label_holder}'.")
    return model


def with_restarts(session: Session, analyses: Sequence[Analysis[Result]]) -> list[Result]:
    """Start over without sites that refuse, if the job allows, or with a new secret after a party restarts."""
    job, federation = session.job, session.federation
    restarts = 0
    while True:
        try:
            return analyse(session, analyses)
        except ForgottenError as error:
            if (restarts := restarts + 1) > MOST_RESTARTS:
                raise
            session.say(f"{error} Starting over with new keys.")
        except RefusalError as error:
            remaining = [site for site in federation.roster if site not in error.sites]
            if job.joined or not remaining:
                raise
            if federation.has_summed or session.setup.store.resumed:
                raise InputError(
                    f"{error} Totals with that site have been opened, and opening them again without it would show its "
                    "own sums. So the run ends here."
                ) from None
            if not job.skip_refusing_sites:
                raise InputError(
                    f"{error} Change the job, or give --skip-refusing-sites to go on without that site."
                ) from None
            session.note(f"{error} The run goes on without {listing(error.sites)}.")
            federation.roster = remaining


def _tell_sites(session: Session, outcome_for: Callable[[str], Finish]) -> set[str]:
    """Returns those that heard."""
    courier = session.federation.courier
    if not (outcomes := {site: outcome_for(site).but(analysis=session.setup.analysis) for site in courier.present()}):
        return set()
    sending = sum(len(each.model or b"") for each in outcomes.values()) / SLOWEST_BYTES_PER_SECOND
    replies, faults = courier.exchange(outcomes, timeout=min(FAREWELL_SECONDS, 10 * courier.timeout) + sending)
    if faults and not any(each.status for each in outcomes.values()):
        session.say(f"Not every site took the result. {describe(faults)}")
    return set(replies)


def _farewell(session: Session, model: Finding, last_try: bool = False) -> None:
    shared = None if session.setup.score or isinstance(model, Description) else shared_copy(model)
    text = shared.to_json().encode() if shared else None
    too_large = "The model is over the message limit, so only the server has model.json." * (
        len(text or b"") > LARGEST_FAREWELL
    )
    if too_large:
        session.say(too_large)

    def outcome_for(site: str) -> Finish:
        if shared is None or too_large:
            return Finish(status=0, message=too_large)
        own = (
            with_own_intercept(shared, site).to_json().encode()
            if shared.site_intercepts or shared.random_effects
            else text
        )
        return Finish(status=0, model=own, own=model.sites.get(site))

    told = _tell_sites(session, outcome_for)
    session.checkpoint.sites_told = last_try or told >= set(session.checkpoint.invited)
    session.setup.store.save()


def _repeat_farewell(session: Session) -> Finding:
    """The last server may have died between writing the model and telling the sites."""
    store = session.setup.store
    model = load_result(store.folder or Path(), session.job)
    if session.setup.analysis and store.checkpoint.survey:  # the rest of its study must be of the same rows
        session.federation.gather(len(store.checkpoint.invited), store.checkpoint.invited, patience=0.0)
        session.federation.secure = store.checkpoint.secure_reason is None
        rejoin(session, store.checkpoint.survey)
    if not store.checkpoint.sites_told:
        session.federation.gather(
            len(store.checkpoint.invited), store.checkpoint.invited, patience=LATE_FAREWELL_PATIENCE
        )
        _farewell(session, model, last_try=True)
    return model
