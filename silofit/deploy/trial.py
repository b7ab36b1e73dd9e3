"""`silofit check` with a job or a study: the site's verdict, and what would leave it. No data is sent anywhere."""

from dataclasses import dataclass, field, replace

import numpy as np

from silofit_client.answers.survey import declare, declared_columns
from silofit_client.gate.gate import Gate
from silofit_client.gate.masking import check_group_size, check_unmasked
from silofit_client.gate.policy import Policy
from silofit_client.gate.pooling import PooledScreening
from silofit_client.gate.screening import MOST_DETAILS
from silofit_client.rows.ids import distinct_ids
from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import Name
from silofit_client.rules.names import named_here
from silofit_client.site import Site
from silofit_client.uses.use import Use, use_of
from silofit_common.console import stay_quiet
from silofit_common.design.blur import EVENED, Protection
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.formula.status import event_of
from silofit_common.formula.wording import condition_in_words
from silofit_common.limits import MAX_SITES, SMALLEST_GROUP
from silofit_common.maths.accounting import epsilon_of
from silofit_common.names import counted, key, listing
from silofit_common.spec.analyses import Analysis, Fitting, Noise
from silofit_common.spec.job import Job
from silofit_common.spec.study import UNNAMED, Study
from silofit_common.statistics.request import FaultError, Request, clear_fields
from silofit_common.statistics.screening import Reason, Verdict
from silofit_common.statistics.survey import Declaration, Declare
from silofit_server.analyses.lookup import procedure_for
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.federation.screening import amended
from silofit_server.study.screening import Prepared, screen_request
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.outcomes import with_outcome_levels

_OTHER_SITES = "(the other sites)"


@dataclass
class Preview:
    """What the site would answer to one analysis, and what would leave it."""

    refusals: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what the other sites' rows may lift
    about_rows: list[str] = field(default_factory=list)
    seen_alone: list[str] = field(default_factory=list)
    leaving: list[str] = field(default_factory=list)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    protection: Protection = field(default_factory=Protection)

    def conclusions(self) -> list[str]:
        protection = self.protection
        blurred = [f"This site would blur it, since {' and '.join(protection.why_blurred)}."] * protection.is_blurred
        return [*self._verdict(), *blurred, *[EVENED] * protection.evens_clusters]

    def _verdict(self) -> list[str]:
        if self.refusals:
            return self.refusals
        if self.doubts:
            return [
                "This site's rows alone would not hide everybody. "
                "It will answer only if the other sites' rows do, which "
                "`silofit server --screen` finds out. By itself it would refuse, by:",
                *(f"  {each}." for each in self.doubts),
            ]
        return ["The policy allows this job."]

    def add_companion(self, analysis: Analysis, preview: "Preview") -> None:
        """Add a table of balance, or the model of a subgroup."""
        self.about_rows.append(f"{analysis.title} of {listing(dict.fromkeys(analysis.own_columns), 50)} goes with it.")
        self.levels |= preview.levels
        self.leaving[-1:-1] = [line for line in preview.leaving if line not in self.leaving]

    def text(self) -> str:
        if self.refusals:
            return "\n".join(self.conclusions())
        levels = [f"Levels of {name}: {listing(own, 50)}." for name, own in self.levels.items()]
        return "\n".join([*self.conclusions(), *self.about_rows, "", *self.leaving, *levels])


class TrialScreening:
    """A gate that works on a copy of the site's ledger, so nothing is written."""

    def __init__(self, site: Site, policy: Policy, sites: int | None = None, roster: tuple[str, ...] = ()) -> None:
        self.gate = gate = Gate(site=site, policy=policy, complain=stay_quiet)
        self.sites = sites  # in the run, if known
        gate.ledger.work_on_a_copy()
        gate.private.budget.entries()  # a ledger that is lost stops this too
        gate.private.budget = replace(gate.private.budget, policy=policy.model_copy(update={"witness": None}))
        with gate.ledger.opened() as ledger:
            self.draws = ledger.draws()
            self._roster = roster or ledger.last_roster() or (site.name, _OTHER_SITES)  # the likeliest
        self.details: list[str] = []  # of the refusals, such as the row that stands out

    def study(self, study: Study) -> tuple[str, list[str]]:
        """Return the verdict on each analysis, and the names of those that would fail. A job's refusal is raised."""
        previews = self.previews(study)
        details = " ".join(list(dict.fromkeys(self.details))[:MOST_DETAILS])
        if study.only_job:
            if (preview := previews[UNNAMED]).refusals:
                raise InputError(f"{preview.text()} {details}".strip())
            return "\n".join(filter(None, [preview.text(), details])), []
        blocks = []
        for place, (name, job) in enumerate(study.analyses.items(), 1):
            options = job.options.in_words()
            if job.options.formula or job.options.without_a_model:
                del options["target"]
            written = "; ".join(f"{option} = {value}" for option, value in options.items())
            blocks.append(f"== Analysis {place} of {len(study.analyses)}: {name}\n{written}\n{previews[name].text()}")
        return "\n\n".join(filter(None, [*blocks, details])), [name for name, each in previews.items() if each.refusals]

    def previews(self, study: Study) -> dict[str, Preview]:
        previews = {name: Preview() for name in study.analyses}
        screened: list[Prepared] = []
        selections: dict[str, list[Selection]] = {}  # an analysis's own, and its companions'
        for name, job in study.with_companions():
            if previews[name].refusals:
                continue
            try:
                is_companion = name in selections
                preview = Preview() if is_companion else previews[name]
                selection, own = self._prepare(name, job, preview)
                selections.setdefault(name, []).append(selection)
                screened += own
                if is_companion:
                    previews[name].add_companion(job.analysis, preview)
            except FaultError as error:
                fault = error.fault
                if fault.kind == "refused":
                    previews[name].refusals.append(f"{_refusal(fault.text)} {error.local or ''}".strip())
                else:
                    source = self.gate.site.source
                    previews[name].refusals.append(error.local or f"{source.path or source.label}: {fault.text}.")
            except InputError as error:
                previews[name].refusals.append(str(error))
        self._screen(screened, previews, selections)
        return previews

    def _prepare(self, name: str, job: Job, preview: Preview) -> tuple[Selection, list[Prepared]]:
        """Work out all but the guards' verdict, which is on the whole study."""
        site = self.gate.site
        analysis = job.analysis
        procedure = procedure_for(analysis)
        table = site.source.clean(site.head(analysis.id_of(site.name)), analysis.cleaning, site.na)
        catalogue = Catalogue({site.name: declared_columns(table)})
        if not analysis.joined:
            catalogue.check_compared(analysis.where)
            for column in analysis.named_columns:
                catalogue.spelling(column)
        preview.about_rows += job.notes
        selection = procedure.select(catalogue, preview.about_rows.append)
        requests = procedure.asks(procedure.outline(selection))
        count = self.sites or MAX_SITES
        why_unmasked = reason_not_to_mask(
            analysis, count, inline=False, allow_pairs=self.gate.policy.min_group <= SMALLEST_GROUP
        )
        if selection.id_column:
            distinct_ids(table, selection.id_column, selection.join.match_ids)
        self._check_masking(analysis, why_unmasked)
        self.gate.private.check(requests[0], self.gate.guards.footprint_of(requests[0]))
        self.gate.policy.check_selection(selection)
        if not self.sites and (fewest := analysis.fewest_sites_for_masks or 0) > SMALLEST_GROUP:
            why_unmasked = f"masks need {fewest} sites with these settings, and the run may have fewer"
        self._list_what_leaves(analysis, requests, why_unmasked, preview)
        preview.leaving.append(f"Column names: {listing(table.names, 50)}.")
        if analysis.noise:
            preview.about_rows += self._with_noise(
                analysis.noise, procedure.public_outline(selection, preview.about_rows.append)
            )
            return selection, []
        self.gate.guards.foresee(procedure.manifest(selection), (), name)
        preview.about_rows += self._rows_in_words(job, site.rows(selection))
        preview.about_rows += _event_in_words(analysis, site, selection)
        # An event that the job names makes the levels FALSE and TRUE, which are no names from the table.
        preview.levels = {
            column: levels
            for column, levels in site.rows(selection).levels.items()
            if column != selection.target or not set(levels) <= {"FALSE", "TRUE"}
        }
        pooled = not (why_unmasked or analysis.joined) and analysis.sums_every_site(count)
        return selection, [Prepared(name, procedure, selection, pooled)]

    def _with_protections(
        self, screened: list[Prepared]
    ) -> tuple[PooledScreening, list[Reason], dict[str, Protection]]:
        """Screen as a run would, until nothing more needs protection. Returns the last screening and its reasons."""
        protections: dict[str, Protection] = {}
        while True:
            with self.gate.ledger.opened() as ledger:
                ledger.drop_unreleased()
                state = PooledScreening(self.gate.guards, screen_request(screened, self._roster, protections), ledger)
            final = state.final_reasons()
            if not (lifted := [each for each in final if each.lifted_by]):
                return state, final, protections
            protections = amended(protections, lifted, {self.gate.site.name: state.marks()}.copy)

    def _screen(
        self, screened: list[Prepared], previews: dict[str, Preview], selections: dict[str, list[Selection]]
    ) -> None:
        state, final, protections = self._with_protections(screened)
        for name, protection in protections.items():
            previews[name].protection = protection
        at_home = state.at_home
        for reason in dict.fromkeys([*final, *(at_home.reasons_at_home(pooled_too=True) if at_home else ())]):
            for name in reason.analyses or [each.name for each in screened]:
                if reason in final:
                    previews[name].refusals.append(_refusal(reason.text))
                elif reason.lifted_by:
                    how = "blur it" if reason.lifted_by == "blur" else "leave out some last rows"
                    previews[name].about_rows.append(
                        f"Unless other sites' rows help, this site would {how}: {reason.text}."
                    )
                elif reason.text not in previews[name].doubts:
                    previews[name].doubts.append(reason.text)
        if at_home is None:
            return
        self.details += at_home.details
        for name, own in selections.items():
            uses = [
                use for use in map(use_of, map(previews[name].protection.applied_to, own)) if use.key in at_home.census
            ]
            named = [(use, set(named_here(at_home.census[use.key]))) for use in uses]
            previews[name].levels = {
                column: tuple(level for level in levels if _is_named(column, level, named))
                for column, levels in previews[name].levels.items()
            }

    def _with_noise(self, noise: Noise, plan: Plan) -> list[str]:
        site = self.gate.site
        budget = self.gate.private.budget
        self.gate.policy.check_columns(plan.selection.sources)
        site.check_nothing_is_guessed(plan.selection.sources)
        budget.charge(noise.cost, "", "")
        total = epsilon_of(budget.spent(budget.entries()), self.gate.policy.max_delta)
        lines = [
            f"It spends ε = {noise.epsilon:.3g} at δ = {noise.delta:g}, which brings this site's total to {total:.3g}.",
            f"It would use {counted(sum(map(len, site.bounded(plan))), 'row')}. Any others are filtered out, "
            "incomplete, or have a level that is not declared.",
        ]
        for name in plan.selection.sources:
            low, high = noise.public.bounds.get(key(name), (-np.inf, np.inf))
            columns = (table[name].numbers for table in site.noisy_tables(plan.selection.cleaning))
            if outside := sum(int(np.count_nonzero((each < low) | (each > high))) for each in columns):
                lines.append(f"It would clip {counted(outside, 'value')} of '{name}'.")
        return [*lines, "Those counts would stay here."]

    def _check_masking(self, analysis: Analysis, why_unmasked: str | None) -> None:
        if why_unmasked:
            check_unmasked(self.gate.policy)
        elif self.sites and not analysis.joined:
            check_group_size(self.gate.policy, analysis.picked(self.sites))

    def _rows_in_words(self, job: Job, rows: Rows) -> list[str]:
        selection = rows.selection
        policy = self.gate.policy
        causes = ""
        for cause, counts in (("missing", rows.missing), ("undefined", rows.undefined)):
            if counts:
                causes += f" ({cause}: {listing(f'{name} {count:,}' for name, count in counts.items())})"
        lines = [f"It would use {counted(rows.counts[0], 'row')} and drop {rows.dropped:,}{causes}."]
        if selection.where:
            lines.append(f"The filter {selection.where} excludes {counted(rows.excluded, 'row')}.")
        lines += [
            f"This site would work out {name} as {tree}." for name, tree in selection.derived if tree.op != "place"
        ]
        if job.analysis.joined:
            lines.append("The overlap with the other parties may be smaller.")
        else:
            lines.append("Other sites' levels may add terms.")
        if job.options.cv or job.options.test_fraction:
            lines.append(
                f"Rows are dealt by the site's name, here '{self.gate.site.name}'. Give the run's with --kit or --name."
            )
        if policy.guards and not policy.ledger:
            lines.append("The policy names no ledger, so earlier runs are not known.")
        return lines

    def _list_what_leaves(
        self, analysis: Analysis, requests: list[Request], why_unmasked: str | None, preview: Preview
    ) -> None:
        leaving = [self.gate.leaving(request) for request in requests]
        clear = list(dict.fromkeys(says.text for each in leaving for says in each.clear))
        sums = list(dict.fromkeys(words for each in leaving for words in each.sums))
        verdict = dict.fromkeys(says.text for says in clear_fields(Verdict).values() if says.text not in clear)
        preview.seen_alone = [*clear, *verdict]
        if analysis.joined:
            why_unmasked = "no other party has these columns"
        if why_unmasked:
            preview.seen_alone.append(f"all its sums, since {why_unmasked}")
        preview.leaving = [
            "What would leave this site, for the server to read:",
            *(f"  - {words}" for words in clear),
            f"What would leave as sums, {f'not masked, since {why_unmasked}' if why_unmasked else 'masked'}:",
            *(f"  - {words}" for words in sums),
            f"Before any sum, the screening would send: {'; '.join(verdict)}.",
        ]
        if not self.gate.policy.share_summaries:
            preview.leaving.append("The site's own error and column means would stay here.")


def _event_in_words(analysis: Analysis, site: Site, selection: Selection) -> list[str]:
    """Return what a status would mean, if the other sites have the same levels."""
    is_timed = selection.outcome is not None and selection.outcome.is_timed
    if not (isinstance(analysis, Fitting) and is_timed and len(site.rows(selection).outcome_levels) > 1):
        return []
    declared = declare(site, Declare(selection=selection)).clear
    assert isinstance(declared, Declaration)
    declared = declared.but(min_count=site.suppression.limits.min_count)
    try:
        status = with_outcome_levels(analysis, selection, {site.name: declared}).trees[str(selection.target)]
    except InputError as error:
        return [f"By this site's levels, the run would stop. {error}"]
    event, *others = (condition_in_words(event_of(status, cause)) for cause in status.labels[1:])
    competing = f" It competes with {' and '.join(others)}." if others else ""
    return [f"By this site's levels, the event is {event}.{competing}"]


def _refusal(text: str) -> str:
    return f"This site would refuse the job, by {text}."


def _is_named(column: str, level: str, named: list[tuple[Use, set[Name]]]) -> bool:
    return any(use.level_name(column, level) in names for use, names in named)
