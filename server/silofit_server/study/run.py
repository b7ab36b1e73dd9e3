"""One analysis on sites that have been convened: fit it, write its result, and tell the sites how it went."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from silofit_common.errors import DivergenceError, InputError, RunError, SilofitError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.statistics.survey import Finish
from silofit_server.analyses.companions import add_companions
from silofit_server.analyses.lookup import procedure_for
from silofit_server.analyses.procedure import Output, Procedure
from silofit_server.federation.federation import ForgottenError, ProtectionError, RefusalError, describe
from silofit_server.federation.screening import MOST_AMENDMENTS
from silofit_server.session.session import Session

MOST_RESTARTS = 10
FAREWELL_SECONDS = 30.0
SLOWEST_BYTES_PER_SECOND = 16_000  # a link that is dead, and not just slow, is found by keepalive
LARGEST_FAREWELL = MAX_MESSAGE_BYTES - 2**20  # leaves room for a site's own figures


@contextmanager
def handling_failure(session: Session) -> Iterator[None]:
    """If the analysis fails, tell the sites, and discard a checkpoint from which it could only fail again."""
    store = session.setup.store
    try:
        yield
    except OSError as error:
        failure = RunError(
            f"Cannot write {error.filename or store.folder}: {error.strerror}. The last checkpoint is intact. "
            "Mend that, then continue with --resume.",
            can_pass=True,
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
        session.setup.progress.close()


def analyse(session: Session) -> Result:
    """Carry out the session's analysis and its companions, and write the result."""
    store = session.setup.store
    courier = session.federation.courier
    for note in store.repairs if store.resumed else session.job.notes:
        session.note(note)
    result = _with_protection(session)
    _hide_few_rows(result, session.checkpoint.hides_rows)
    result.labels |= session.setup.labels
    result.notes = session.checkpoint.notes
    result.exchanges = courier.exchanges
    result.provenance = session.setup.provenance
    store.checkpoint.traffic = courier.traffic
    store.checkpoint.bytes_down = courier.bytes_down

    def files() -> dict[str, bytes]:
        from silofit_server.report.files import analysis_files  # a run without a folder need not load the templates
        from silofit_server.report.page import Run

        return analysis_files(result, Run(store.history(), courier.traffic, session.job.unused))

    store.finish(result, files)
    return result


def _with_protection(session: Session) -> Result:
    """Return the result with its companions. Start over if a late screening finds that they must be blurred."""
    checkpoint = session.checkpoint
    notes = list(checkpoint.notes)
    for _ in range(MOST_AMENDMENTS):
        session.federation.protection = checkpoint.protection
        for note in checkpoint.protection.notes:
            session.note(note)
        try:
            result: Result = with_restarts(session, procedure_for(session.job.analysis))
            add_companions(session, result)
        except ProtectionError as error:
            checkpoint.protection = error.protection
            checkpoint.is_protected_late = True
            checkpoint.survey = checkpoint.training = None
            checkpoint.notes = list(notes)
            continue
        if session.federation.courier.is_rough and isinstance(result, ModelFile) and result.inference:
            result.approximate_errors = True
            session.note(
                f"{result.approximations[-1]} The coefficients are not affected. The sites do not say which levels, "
                "since that would point to those people. Merging small levels can give exact errors."
            )
        return result
    raise ProtectionError(checkpoint.protection)


def _hide_few_rows(result: Result, sites: list[str]) -> None:
    if sites:
        total = sum(result.sites[site].rows for site in sites)
        result.hidden_rows = total if total >= max(result.sites[site].least for site in sites) else 0
        result.sites |= {site: result.sites[site].without_rows() for site in sites}


def with_restarts(session: Session, procedure: Procedure[Output]) -> Output:
    """Run the procedure. Start over without sites that refuse, if the job allows, or after a party restarts."""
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


def farewell(session: Session, result: Result | None, last_try: bool = False) -> None:
    """Tell the sites that the analysis has finished, and give each its copy of the result."""
    copies = (
        result.copies_for(session.federation.courier.present()) if result and not session.setup.is_submitted else {}
    )
    message = ""
    if max(map(len, copies.values()), default=0) > LARGEST_FAREWELL:
        message = "The model is over the message limit, so only the server has model.json."
        session.say(message)
        copies = {}

    def outcome_for(site: str) -> Finish:
        if result is None or site not in copies:
            return Finish(status=0, message=message)
        return Finish(status=0, model=copies[site], own=result.sites.get(site))

    told = _tell_sites(session, outcome_for)
    session.checkpoint.sites_told = last_try or told >= set(session.checkpoint.invited)
    session.setup.store.save()


def _tell_sites(session: Session, outcome_for: Callable[[str], Finish]) -> set[str]:
    """Send each site how the analysis ended, and return those that heard."""
    courier = session.federation.courier
    about = {"analysis": session.setup.analysis, "stays": session.setup.is_submitted}
    if not (outcomes := {site: outcome_for(site).but(**about) for site in courier.present()}):
        return set()
    sending = sum(len(each.model or b"") for each in outcomes.values()) / SLOWEST_BYTES_PER_SECOND
    replies, faults = courier.exchange(outcomes, timeout=min(FAREWELL_SECONDS, 10 * courier.timeout) + sending)
    if faults and not any(each.status for each in outcomes.values()):
        session.say(f"Not every site took the result. {describe(faults)}")
    return set(replies)
