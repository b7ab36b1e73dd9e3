"""Before any analysis runs, the sites approve the whole study and screen it. So a study gets one verdict."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from silofit_common.console import Say, stay_quiet
from silofit_common.design.selection import Cleaning, Selection
from silofit_common.errors import InputError
from silofit_common.names import listing
from silofit_common.spec.study import Study
from silofit_common.statistics.screening import Decision, Propose, Reason, Screen, Screened
from silofit_server.analyses.lookup import procedure_for
from silofit_server.analyses.surveyed import hello_for
from silofit_server.federation.courier import Courier
from silofit_server.federation.cover import Verdict
from silofit_server.federation.federation import Federation, RefusalError, Stage, VerdictError
from silofit_server.federation.mask_decision import SMALLEST_GROUP, reason_not_to_mask
from silofit_server.grids.base import NamedGrid
from silofit_server.session.clearance import Clearance
from silofit_server.study.errors import all_at_once, errors_of_levels
from silofit_server.survey.columns import Catalogue

APPROVAL_POLL_SECONDS = 1.0


class UnapprovedError(InputError):
    """Some custodian has not decided yet."""


def proposal_of(study: Study) -> Propose:
    options = {name: job.options.model_dump_json(exclude_unset=True) for name, job in study.analyses.items()}
    return Propose(title=study.title, purpose=study.purpose, analyst=study.analyst, analyses=options)


@dataclass
class _Prepared:
    screened: list[Screened] = field(default_factory=list)
    selections: dict[str, Selection] = field(default_factory=dict)  # by analysis, without its companions'
    errors: dict[str, InputError] = field(default_factory=dict)  # of the analyses that do not fit the sites' columns


@dataclass(frozen=True)
class Clearing:
    grid: NamedGrid
    roster: tuple[str, ...]
    wait: float
    say: Say
    sites_may_restart: bool = False  # between two analyses
    submitted: Propose | None = None  # a standing server waits for a site that is away, and never goes on without it

    def clear(self, study: Study, continues: bool = False) -> Clearance:
        """Raises InputError with every reason, if a site refuses any analysis, or one cannot run."""
        analyses = [job.analysis for job in study.analyses.values()]
        federation = Federation(Courier(self.grid, max(each.round_timeout for each in analyses)), self.wait, self.say)
        federation.roster = list(self.roster)
        federation.stage = Stage("the approval")
        may_skip = all(each.skip_refusing_sites and not each.joined for each in analyses)
        decisions = self._approval(federation, study, continues, may_skip)
        notes = self._go_on_without(federation, _refusals(decisions), may_skip)
        guarded = [decisions[site].guards for site in federation.roster]
        # Only a fingerprint can tell that a site has come back with other rows, between two analyses.
        is_screened = any(guarded) or self.sites_may_restart
        is_screened &= not all(each.joined or each.noise for each in analyses)
        is_checked = len(analyses) > 1  # a single analysis finds its own errors before its first sum
        allow_pairs = all(each.min_group <= SMALLEST_GROUP for each in decisions.values())
        verdict = Verdict({}, {}, False)
        prepared = _Prepared()
        while is_screened or is_checked:
            federation.stage = Stage("the screening")
            try:
                prepared = self._prepare(federation, study, any(guarded), allow_pairs)
                if is_screened:
                    verdict = federation.screen(
                        Screen(analyses=tuple(prepared.screened), roster=tuple(federation.roster))
                    )
                reasons = verdict.reasons
                if is_checked and not reasons:
                    prepared.errors |= errors_of_levels(federation, study, prepared.selections)
            except RefusalError as error:
                reasons = {site: (Reason(text=fault.text),) for site, fault in error.faults.items()}
            if is_checked and prepared.errors and not (reasons and may_skip):
                raise all_at_once(study, prepared.errors, VerdictError(reasons) if reasons else None)
            if not reasons:
                break
            notes += self._go_on_without(federation, reasons, may_skip)
        if verdict.why_kept_back and any(job.options.asks_by_site for job in study.analyses.values()):
            cause = verdict.why_kept_back[0].text
            notes += (f"Some sites keep their own figures back. With those, the study would be refused by {cause}.",)
        digests = {
            name: {site: own[name] for site, own in verdict.digests.items() if name in own} for name in study.analyses
        }
        needs_every_site = verdict.relies_on_all or self.submitted is not None
        return Clearance(
            roster=tuple(federation.roster),
            guards=all(guarded),
            any_guards=any(guarded),
            allow_pairs=allow_pairs,
            needs_every_site=needs_every_site,
            digests=digests,
            notes=notes,
            has_room=all(decisions[site].has_room for site in federation.roster),
        )

    def _approval(self, federation: Federation, study: Study, continues: bool, may_skip: bool) -> dict[str, Decision]:
        proposal = (self.submitted or proposal_of(study)).but(continues=continues)
        decisions: dict[str, Decision] = {}
        waiting = list(federation.roster)
        started = time.monotonic()
        while True:
            decisions |= federation.ask(proposal, waiting).clear
            told, waiting = waiting, [site for site, each in decisions.items() if each.state == "waiting"]
            if not waiting or (_refusals(decisions) and not may_skip):
                return decisions
            wanted = f"{listing(waiting, 50)} to approve study {decisions[waiting[0]].study}"
            if self.submitted or (self.wait and time.monotonic() - started > self.wait):
                raise UnapprovedError(
                    f"Gave up after {self.wait:g} s of waiting for {wanted}. "
                    "Its custodian does that with `silofit approve`.",
                    for_sites="The study was not approved in time.",
                )
            if waiting != told or time.monotonic() - started < APPROVAL_POLL_SECONDS:
                self.say(f"Waiting for {wanted}.")
            time.sleep(APPROVAL_POLL_SECONDS)

    def _go_on_without(
        self, federation: Federation, reasons: Mapping[str, Sequence[Reason]], may_skip: bool
    ) -> tuple[str, ...]:
        if not reasons:
            return ()
        remaining = [site for site in federation.roster if site not in reasons]
        if not may_skip or not remaining:
            raise VerdictError(reasons, "The sites refuse this, so nothing has run and no result was opened.")
        federation.roster = remaining
        return (f"{VerdictError(reasons)} The run goes on without {listing(reasons)}.",)

    def _prepare(self, federation: Federation, study: Study, guards: bool, allow_pairs: bool) -> _Prepared:
        """Work out each analysis's rows and requests from the sites' columns."""
        count = len(federation.roster)
        catalogues: dict[Cleaning, Catalogue] = {}
        prepared = _Prepared()
        for name, job in study.with_companions():
            analysis = job.analysis
            if (
                analysis.joined or analysis.noise
            ):  # the first are judged once the ids are matched, and noise needs no guard
                continue
            procedure = procedure_for(analysis)
            try:
                why_unmasked = reason_not_to_mask(analysis, count, self.grid.in_one_process and not guards, allow_pairs)
                if analysis.cleaning not in catalogues or why_unmasked:
                    catalogues[analysis.cleaning] = Catalogue(federation.ask(hello_for(job, why_unmasked)).clear)
                catalogue = catalogues[analysis.cleaning]
                catalogue.check_named(analysis)
                selection = procedure.select(catalogue, stay_quiet)
                manifest = procedure.manifest(selection)
            except RefusalError:
                raise
            except InputError as error:
                prepared.errors.setdefault(name, error)
                continue
            if name not in prepared.errors:
                prepared.selections.setdefault(name, selection)
            prepared.screened.append(
                Screened(name=name, requests=manifest, pooled=not why_unmasked and analysis.picked(count) == count)
            )
        return prepared


def _refusals(decisions: Mapping[str, Decision]) -> dict[str, Sequence[Reason]]:
    return {
        site: [Reason(text=f"approval: {each.reason}")] for site, each in decisions.items() if each.state == "refused"
    }
