"""Telling the sites how an analysis ended, and giving each its copy of the result."""

from collections.abc import Callable

from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.results.result import Result
from silofit_common.statistics.survey import Finish
from silofit_server.federation.federation import describe
from silofit_server.session.session import Session

FAREWELL_SECONDS = 30.0


SLOWEST_BYTES_PER_SECOND = 16_000  # a link that is dead, and not just slow, is found by keepalive


LARGEST_FAREWELL = MAX_MESSAGE_BYTES - 2**20  # leaves room for a site's own figures


def tell_sites(session: Session, outcome_for: Callable[[str], Finish]) -> set[str]:
    """Returns those that heard."""
    courier = session.federation.courier
    about = {"analysis": session.setup.analysis, "stays": session.setup.is_submitted}
    if not (outcomes := {site: outcome_for(site).but(**about) for site in courier.present()}):
        return set()
    sending = sum(len(each.model or b"") for each in outcomes.values()) / SLOWEST_BYTES_PER_SECOND
    replies, faults = courier.exchange(outcomes, timeout=min(FAREWELL_SECONDS, 10 * courier.timeout) + sending)
    if faults and not any(each.status for each in outcomes.values()):
        session.say(f"Not every site took the result. {describe(faults)}")
    return set(replies)


def farewell(session: Session, result: Result | None, last_try: bool = False) -> None:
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

    told = tell_sites(session, outcome_for)
    session.checkpoint.sites_told = last_try or told >= set(session.checkpoint.invited)
    session.setup.store.save()
