"""Before any analysis runs, the custodians approve the whole study, and the sites' guards screen it.

Whatever would stop an analysis and needs no sum is found here too, so that the analyst hears of it all at once.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from silofit_common.console import Say, stay_quiet
from silofit_common.design.blur import EVENED, Protection
from silofit_common.design.selection import Cleaning, Selection
from silofit_common.errors import InputError
from silofit_common.formula.tree import OF_LEVELS
from silofit_common.limits import SMALLEST_GROUP
from silofit_common.names import counted, listing
from silofit_common.results.provenance import Export
from silofit_common.spec.analyses import Fitting
from silofit_common.spec.study import Study
from silofit_common.statistics.screening import (
    ApprovalState,
    Exported,
    Propose,
    Reason,
    Screen,
    Screened,
    stored_models,
)
from silofit_common.statistics.survey import Declare
from silofit_server.analyses.lookup import procedure_for
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.surveyed import hello_for
from silofit_server.federation.federation import Federation, RefusalError, Stage, VerdictError, why_the_floor
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.federation.screening import Verdicts
from silofit_server.rounds.own import names_a_mean
from silofit_server.session.session import Greetings
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.outcomes import is_reversed, with_outcome_levels, yes_or_no_levels
from silofit_server.survey.schema import check_schema

APPROVAL_POLL_SECONDS = 1.0


class UnapprovedError(InputError):
    """Some custodian has not decided yet."""


@dataclass(frozen=True, kw_only=True)
class Participants:
    """The sites that approved a study and whose guards passed it, and what they require of its analyses."""

    roster: tuple[str, ...]  # without the sites that refused, if the study may go on without them
    all_guard: bool
    any_guard: bool
    allow_pairs: bool  # every policy takes a masked sum of two sites
    needs_every_site: bool
    digests: dict[str, dict[str, str]]  # by analysis, and then by site
    notes: list[str]
    has_room: bool  # every site has the memory for several analyses at once
    protections: dict[str, Protection]  # of the analyses that need any
    exports: dict[str, Export]  # of a submitted study
    kept_back: dict[str, list[str]]  # for each analysis that asks for figures by site, the sites that give none
    greetings: Greetings  # of a single analysis, which then need not ask for the columns again

    def in_words(self) -> str:
        lines = [*self.notes, f"The study passes at {counted(len(self.roster), 'site')}. No result was opened."]
        for name in self.digests:
            protection = self.protections.get(name, Protection())
            how = f"blurred, since {' and '.join(protection.why_blurred)}" if protection.is_blurred else "exact"
            words = [f"{f'{name!r}' if name else 'The job'} will be {how}.", *[EVENED] * protection.evens_clusters]
            if sites := self.kept_back.get(name):
                words.append(
                    f"{listing(sites, 50)} will keep figures of {'its' if len(sites) == 1 else 'their'} own back."
                )
            lines += [" ".join(words)] * bool(self.digests[name])
        if self.needs_every_site:
            lines.append(
                "Some people are hidden only among the other sites' rows, so every site must stay for every sum."
            )
        if not self.all_guard:
            lines.append("Some site has switched its guards off, and so passes anything.")
        return "\n".join(lines)


def proposal_of(study: Study) -> Propose:
    options = {name: job.options.model_dump_json(exclude_unset=True) for name, job in study.analyses.items()}
    return Propose(
        title=study.title, purpose=study.purpose, analyst=study.analyst, analyses=options, models=stored_models(study)
    )


def await_approvals(
    federation: Federation, study: Study, proposal: Propose, wait: float, say: Say
) -> dict[str, ApprovalState]:
    """Ask until every custodian has decided, or one's refusal ends the study. A submitted study is asked only once."""
    federation.stage = Stage("the approval")
    approvals: dict[str, ApprovalState] = {}
    waiting = list(federation.roster)
    started = time.monotonic()
    while True:
        approvals |= federation.ask(proposal, waiting).clear
        told, waiting = waiting, [site for site, each in approvals.items() if each.state == "waiting"]
        if not waiting or (_denials(approvals) and not _may_skip_sites(study)):
            return approvals
        wanted = f"{listing(waiting, 50)} to approve study {approvals[waiting[0]].study}"
        if proposal.id or (wait and time.monotonic() - started > wait):
            raise UnapprovedError(
                f"Gave up after {wait:g} s of waiting for {wanted}. Its custodian does that with `silofit approve`.",
                for_sites="The study was not approved in time.",
            )
        if waiting != told or time.monotonic() - started < APPROVAL_POLL_SECONDS:
            say(f"Waiting for {wanted}.")
        time.sleep(APPROVAL_POLL_SECONDS)


def screen_study(
    federation: Federation, study: Study, approvals: Mapping[str, ApprovalState], needs_digests: bool
) -> Participants:
    """Get the sites' verdict. Raises InputError with every reason, if a site refuses any analysis, or one cannot run.

    Sites without guards are screened only with `needs_digests`, for a fingerprint of each analysis's rows.
    """
    notes = _go_on_without(federation, study, _denials(approvals))
    guarded = [approvals[site].guards for site in federation.roster]
    analyses = [job.analysis for job in study.analyses.values()]
    is_screened = (any(guarded) or needs_digests) and not all(each.joined or each.noise for each in analyses)
    is_checked = len(analyses) > 1  # a single analysis finds its own errors before its first sum
    allow_pairs = all(each.min_group <= SMALLEST_GROUP for each in approvals.values())
    verdict = Verdicts({}, {}, False)
    prepared = _Outlook()
    while is_screened or is_checked:
        federation.stage = Stage("the screening")
        try:
            prepared = _prepare(federation, study, any(guarded), allow_pairs)
            if is_screened:
                verdict = federation.screen(partial(screen_request, prepared.screened, tuple(federation.roster)))
            reasons = verdict.reasons
            if is_checked and not reasons:
                prepared.errors |= _errors_of_levels(federation, study, prepared.selections, verdict.protections)
        except RefusalError as error:
            reasons = {site: (Reason(text=fault.text),) for site, fault in error.faults.items()}
        if is_checked and prepared.errors and not (reasons and _may_skip_sites(study)):
            raise _all_at_once(
                study,
                prepared.errors,
                VerdictError(reasons, closing=why_the_floor(reasons, verdict.protections)) if reasons else None,
            )
        if not reasons:
            break
        notes += _go_on_without(federation, study, reasons, why_the_floor(reasons, verdict.protections))
    if verdict.why_kept_back and any(job.options.asks_by_site for job in study.analyses.values()):
        cause = verdict.why_kept_back[0].text
        notes.append(f"Some sites keep their own figures back. With those, the study would not pass: {cause}.")
    return Participants(
        roster=tuple(federation.roster),
        all_guard=all(guarded),
        any_guard=any(guarded),
        allow_pairs=allow_pairs,
        needs_every_site=verdict.relies_on_all,
        digests={
            name: {site: own[name] for site, own in verdict.digests.items() if name in own} for name in study.analyses
        },
        notes=notes,
        has_room=all(approvals[site].has_room for site in federation.roster),
        protections=verdict.protections,
        exports=exports_in(approvals),
        greetings={} if is_checked else prepared.greetings,
        kept_back={
            name: [
                site
                for site in federation.roster
                if approvals[site].guards and name not in verdict.shows_own.get(site, ())
            ]
            for name, job in study.analyses.items()
            if job.options.asks_by_site
        },
    )


def exports_in(answers: Mapping[str, Exported]) -> dict[str, Export]:
    return {site: Export(mark=each.export, saved=each.saved) for site, each in answers.items() if each.export}


def _may_skip_sites(study: Study) -> bool:
    return all(job.analysis.skip_refusing_sites and not job.analysis.joined for job in study.analyses.values())


def _denials(approvals: Mapping[str, ApprovalState]) -> dict[str, Sequence[Reason]]:
    return {
        site: [Reason(text=f"approval: {each.reason}")] for site, each in approvals.items() if each.state == "refused"
    }


def _go_on_without(
    federation: Federation, study: Study, reasons: Mapping[str, Sequence[Reason]], closing: str = ""
) -> list[str]:
    """Take the sites that refuse off the roster, and return a note on that. Raises if the study needs them."""
    if not reasons:
        return []
    remaining = [site for site in federation.roster if site not in reasons]
    if not _may_skip_sites(study) or not remaining:
        raise VerdictError(reasons, "The sites refuse this, so nothing has run and no result was opened.", closing)
    federation.roster = remaining
    return [f"{VerdictError(reasons)} The run goes on without {listing(reasons)}."]


class Prepared(NamedTuple):
    """An analysis or a companion, ready to be screened."""

    name: str
    procedure: Procedure[Any]
    selection: Selection
    pooled: bool


def screen_request(
    analyses: Sequence[Prepared], roster: tuple[str, ...], protections: Mapping[str, Protection]
) -> Screen:
    def screened(each: Prepared) -> Screened:
        selection = protections.get(each.name, Protection()).applied_to(each.selection)
        return Screened(name=each.name, requests=each.procedure.manifest(selection), pooled=each.pooled)

    return Screen(analyses=tuple(map(screened, analyses)), roster=roster)


@dataclass
class _Outlook:
    screened: list[Prepared] = field(default_factory=list)
    selections: dict[str, Selection] = field(default_factory=dict)  # by analysis, without its companions'
    errors: dict[str, InputError] = field(default_factory=dict)  # of the analyses that do not fit the sites' columns
    greetings: Greetings = field(default_factory=dict)


def _prepare(federation: Federation, study: Study, any_guard: bool, allow_pairs: bool) -> _Outlook:
    """Work out each analysis's rows and requests from the sites' columns."""
    count = len(federation.roster)
    hides_from_nobody = federation.courier.grid.in_one_process and not any_guard
    catalogues: dict[Cleaning, Catalogue] = {}
    prepared = _Outlook()
    for name, job in study.with_companions():
        analysis = job.analysis
        if analysis.joined or analysis.noise:  # the first are judged once the ids are matched, and noise needs no guard
            continue
        procedure = procedure_for(analysis)
        try:
            why_unmasked = reason_not_to_mask(analysis, count, hides_from_nobody, allow_pairs, names_a_mean(job))
            if analysis.cleaning not in catalogues or why_unmasked:
                hello = hello_for(job, why_unmasked)
                prepared.greetings[hello.model_dump_json()] = columns = federation.ask(hello).clear
                catalogues[analysis.cleaning] = Catalogue(columns)
            catalogue = catalogues[analysis.cleaning]
            catalogue.check_named(analysis)
            selection = procedure.select(catalogue, stay_quiet)
            procedure.manifest(selection)  # for its errors
        except RefusalError:
            raise
        except InputError as error:
            prepared.errors.setdefault(name, error)
            continue
        if name not in prepared.errors:
            prepared.selections.setdefault(name, selection)
        is_pooled = not why_unmasked and analysis.sums_every_site(count)
        prepared.screened.append(Prepared(name, procedure, selection, is_pooled))
    return prepared


def _errors_of_levels(
    federation: Federation, study: Study, selections: Mapping[str, Selection], protections: Mapping[str, Protection]
) -> dict[str, InputError]:
    """Return the error of each analysis that names a level wrongly. Only for such do the sites declare their levels."""
    errors = {}
    treatments: dict[str, tuple[list[str], bool]] = {}
    for name, unprotected in selections.items():
        selection = protections.get(name, Protection()).applied_to(unprotected)
        job = study.analyses[name]
        analysis = job.analysis
        try:
            if analysis.propensity:
                is_reversed(analysis.propensity, *treatments.get(str(job.options.propensity), ([], True)))
            if not (isinstance(analysis, Fitting) and _depends_on_levels(analysis, selection)):
                continue
            procedure = procedure_for(analysis)
            declared = federation.ask(Declare(selection=selection, manifest=procedure.manifest(selection))).clear
            if any(each.rows for each in declared.values()):
                check_schema(analysis, selection, declared)
                procedure.check_levels(selection, declared)
                settled = with_outcome_levels(analysis, selection, declared)
                treatments[name] = yes_or_no_levels(analysis, settled, declared)
        except RefusalError:
            raise
        except InputError as error:
            errors[name] = error
    return errors


def _depends_on_levels(analysis: Fitting, selection: Selection) -> bool:
    model = analysis.model
    outcome = selection.trees.get(str(selection.target))
    names_a_level = model.event or model.references or any(each.reference for each in model.formula.variables)
    return bool(names_a_level or (outcome and outcome.op in OF_LEVELS))


def _all_at_once(study: Study, errors: Mapping[str, InputError], verdict: InputError | None = None) -> InputError:
    """Return one error that lists these in the study's order, and then the sites' verdict if they refuse it too."""
    named = [(name, errors[name]) for name in study.analyses if name in errors]
    opening = "The study cannot run as it is, so nothing has run and no result was opened."
    closing = [str(verdict)] if verdict else []
    return InputError(
        "\n  ".join([opening, *(f"Analysis '{name}': {error}" for name, error in named), *closing]),
        for_sites=" ".join([opening, *(f"Analysis '{name}': {error.for_sites or error}" for name, error in named)]),
    )
