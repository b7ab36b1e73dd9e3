"""One run from start to end, on any Grid: gather the sites, fit, write the model, and tell the sites how it went."""

from contextlib import closing
from pathlib import Path

from silofit_common.errors import DivergenceError, InputError, RunError, SilofitError
from silofit_common.limits import MAX_SITES
from silofit_common.names import listing
from silofit_common.results.loading import as_kind, load_result
from silofit_common.results.model import ModelFile
from silofit_common.results.other_models import VerticalModel
from silofit_common.results.result import Result
from silofit_common.spec.job import Job
from silofit_common.spec.study import UNNAMED, Study
from silofit_common.statistics.joined import MAX_PARTIES
from silofit_common.statistics.survey import Finish
from silofit_server.analyses.companions import add_companions
from silofit_server.analyses.lookup import procedure_for
from silofit_server.analyses.procedure import Output, Procedure
from silofit_server.analyses.scoring import Scoring
from silofit_server.analyses.surveyed import rejoin
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import Federation, ForgottenError, RefusalError
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.grids.base import NamedGrid
from silofit_server.session.progress import Progress
from silofit_server.session.session import Session, Setup
from silofit_server.session.store import Store
from silofit_server.study.clearing import Clearing
from silofit_server.study.farewell import farewell, tell_sites

RESUME_PATIENCE = 30.0  # for every site to come back, before a resumed run settles for a quorum
LATE_FAREWELL_PATIENCE = 8.0
MOST_RESTARTS = 10


def scoring_setup(
    model: ModelFile, sites: int | None, names: tuple[str, ...], wait: float, progress: Progress
) -> Setup:
    vertical = as_kind(
        VerticalModel, model, f"--score is for vertical models. Score this {model.mode} one with `silofit predict`."
    )
    names = names or tuple(model.sites)
    store = Store(None, Job.of(model.options))
    return Setup(store=store, sites=sites or len(names), names=names, wait=wait, score=vertical, progress=progress)


def open_session(grid: NamedGrid, setup: Setup) -> Session:
    if not 1 <= setup.sites <= MAX_SITES:
        raise InputError(f"A run takes 1 to {MAX_SITES:,} sites, not {setup.sites:,}.")
    analysis = setup.store.job.analysis
    if analysis.joined and not 2 <= setup.sites <= MAX_PARTIES:
        raise InputError(f"{analysis.title} needs 2 to {MAX_PARTIES} parties, and has {setup.sites}.")
    courier = Courier(grid, analysis.round_timeout)
    return Session(setup, Federation(courier, setup.wait, setup.progress.say))


def run(grid: NamedGrid, setup: Setup) -> Result:
    with closing(setup.store):
        return _run(grid, setup)


def _run(grid: NamedGrid, setup: Setup) -> Result:
    session = open_session(grid, setup)
    store = setup.store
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
        tell_sites(session, lambda site: outcome)
        raise
    finally:
        setup.progress.close()
    farewell(session, None if setup.score else model)
    return model


def convene(session: Session) -> None:
    """Fix the roster, get the sites' verdict, and decide on masking. No data is sent before that."""
    setup = session.setup
    federation = session.federation
    checkpoint = session.checkpoint
    grid = federation.courier.grid
    clearance = setup.clearance
    if setup.store.resumed:
        if setup.sites != len(checkpoint.invited) or not set(setup.names) <= set(checkpoint.invited):
            raise InputError(f"Cannot resume with other sites. The run began with {listing(checkpoint.invited)}.")
        federation.gather(setup.sites, checkpoint.invited, patience=RESUME_PATIENCE)
    else:
        checkpoint.invited = federation.gather(setup.sites, setup.names)
        if clearance is None:
            clearing = Clearing(grid, tuple(checkpoint.invited), setup.wait, setup.progress.say)
            clearance = clearing.clear(Study({setup.analysis or UNNAMED: session.job}), setup.continues)
        checkpoint.guarded = clearance.guards
        checkpoint.secure_reason = reason_not_to_mask(
            session.job.analysis, setup.sites, grid.in_one_process and not clearance.any_guards, clearance.allow_pairs
        )
    if clearance:
        federation.roster = list(clearance.roster)
        checkpoint.refused = sorted(set(checkpoint.invited) - set(clearance.roster) | set(checkpoint.refused))
        checkpoint.needs_every_site |= clearance.needs_every_site
        session.screened_digests.update(clearance.digests.get(setup.analysis or UNNAMED, {}))
        for note in clearance.notes:
            session.note(note)
    federation.needs_every_site = checkpoint.needs_every_site
    federation.secure = checkpoint.secure_reason is None
    if checkpoint.secure_reason:
        setup.progress.say(f"Secure aggregation is off: {checkpoint.secure_reason}.")


def _fit(session: Session) -> Result:
    store = session.setup.store
    courier = session.federation.courier
    for note in store.repairs if store.resumed else session.job.notes:
        session.note(note)
    result: Result = with_restarts(session, procedure_for(session.job.analysis))
    add_companions(session, result)
    result.labels |= session.setup.labels
    result.notes = session.checkpoint.notes
    result.exchanges = courier.exchanges
    store.checkpoint.traffic = courier.traffic
    store.checkpoint.bytes_down = courier.bytes_down

    def files() -> dict[str, bytes]:
        from silofit_server.report.files import analysis_files  # a run without a folder need not load the templates
        from silofit_server.report.page import Run

        return analysis_files(result, Run(store.history(), courier.traffic, session.job.unused))

    store.finish(result, files)
    return result


def _score(session: Session, model: VerticalModel) -> ModelFile:
    rows = with_restarts(session, Scoring(model))
    session.say(f"Scored {rows:,} shared rows. The predictions are at '{model.label_holder}'.")
    return model


def with_restarts(session: Session, procedure: Procedure[Output]) -> Output:
    """Start over without sites that refuse, if the job allows, or with a new secret after a party restarts."""
    analysis = session.job.analysis
    federation = session.federation
    restarts = 0
    while True:
        try:
            return procedure.run(session)
        except ForgottenError as error:
            if (restarts := restarts + 1) > MOST_RESTARTS:
                raise
            session.say(f"{error} Starting over with new keys.")
        except RefusalError as error:
            remaining = [site for site in federation.roster if site not in error.sites]
            if analysis.joined or not remaining:
                raise
            if federation.has_summed or session.setup.store.resumed:
                raise InputError(
                    f"{error} That came after other results were computed. Repeating them without that site would "
                    "reveal its own figures, so the run stops."
                ) from None
            if not analysis.skip_refusing_sites:
                raise
            session.note(f"{error} The run goes on without {listing(error.sites)}.")
            federation.roster = remaining
            session.checkpoint.refused += error.sites


def _repeat_farewell(session: Session) -> Result:
    """The last server may have died between writing the model and telling the sites."""
    store = session.setup.store
    model = load_result(store.folder or Path())
    if session.setup.analysis and store.checkpoint.survey:  # the rest of its study must be of the same rows
        session.federation.gather(len(store.checkpoint.invited), store.checkpoint.invited, patience=0.0)
        session.federation.secure = store.checkpoint.secure_reason is None
        rejoin(session, store.checkpoint.survey)
    if not store.checkpoint.sites_told:
        session.federation.gather(
            len(store.checkpoint.invited), store.checkpoint.invited, patience=LATE_FAREWELL_PATIENCE
        )
        farewell(session, model, last_try=True)
    return model
