"""`silofit check` with a job or a study: the site's verdict, and what would leave it. No data is sent anywhere."""

from dataclasses import replace

import numpy as np

from silofit_client.answers.survey import declared_columns
from silofit_client.gate.gate import Gate
from silofit_client.gate.groups import check_group_size, check_unmasked
from silofit_client.gate.policy import Policy
from silofit_client.rows.ids import distinct_ids
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.console import say, stay_quiet
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.limits import MAX_SITES
from silofit_common.maths.accounting import epsilon_of
from silofit_common.names import counted, key, listing
from silofit_common.spec.analyses import Analysis, Noise
from silofit_common.spec.job import Job
from silofit_common.spec.study import Study
from silofit_common.statistics.request import FaultError, Request, local_faults
from silofit_server.analyses.lookup import procedure_for
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.survey.columns import Catalogue


class Rehearsal:
    """A site whose gate works on a copy of its ledger. So each analysis counts for the next, and nothing is written."""

    def __init__(
        self, source: Source, policy: Policy, name: str, sites: int | None = None, memory: int | None = None
    ) -> None:
        site = Site(name=name, source=source, memory_limit=memory, say=stay_quiet)
        self.gate = gate = Gate(site=site, policy=policy)
        self.sites = sites  # in the run, if known
        gate.private.budget.entries()  # a ledger that is lost stops this too
        gate.private.budget = replace(gate.private.budget, policy=policy.model_copy(update={"witness": None}))
        gate.ledger.rehearse()

    def study(self, study: Study) -> tuple[str, list[str]]:
        """The verdict on each analysis, and the names of those that would fail. A single job's refusal is raised."""
        if study.only_job:
            return self.job(study.only_job), []
        blocks = []
        failed = []
        for place, (name, job) in enumerate(study.analyses.items(), 1):
            options = job.options.in_words()
            if job.options.formula or job.options.describe:
                del options["target"]
            try:
                verdict = self.job(job)
            except InputError as error:
                verdict = str(error)
                failed.append(name)
            written = "; ".join(f"{option} = {value}" for option, value in options.items())
            blocks.append(f"== Analysis {place} of {len(study.analyses)}: {name}\n{written}\n{verdict}")
        return "\n\n".join(blocks), failed

    def job(self, job: Job) -> str:
        """Raises InputError if the site would refuse the job, or could not do it."""
        site = self.gate.site
        analysis = job.analysis
        procedure = procedure_for(analysis)
        table = site.source.clean(site.head(analysis.id_of(site.name)), analysis.cleaning)
        for note in job.notes:
            say(note)
        catalogue = Catalogue({site.name: declared_columns(table)})
        if not analysis.joined:
            catalogue.check_compared(analysis.where)
            for column in analysis.named_columns:
                catalogue.spelling(column)
        selection = procedure.select(catalogue, say)
        requests = procedure.asks(procedure.outline(selection))
        why_unmasked = reason_not_to_mask(analysis, self.sites or MAX_SITES, inline=False)
        with local_faults(table.origin):
            try:
                if selection.id_column:
                    distinct_ids(table, selection.id_column, selection.match_ids)
                self._check_masking(analysis, why_unmasked)
                self.gate.private.check(self.gate.rules.footprint_of(requests[0]))
                if analysis.noise:
                    verdict = self._with_noise(analysis.noise, procedure.public_outline(selection, say))
                    levels = {}
                else:
                    rows = self._without_noise(selection, requests)
                    verdict = self._rows_in_words(job, rows)
                    levels = rows.levels
            except FaultError as error:
                if error.fault.kind != "refused":
                    raise
                raise InputError(
                    f"This site would refuse the job, by {error.fault.text}. {error.local or ''}".strip()
                ) from None
        lines = [
            *verdict,
            "",
            *self._leaving(analysis, requests, why_unmasked),
            f"Column names: {listing(table.names, 50)}.",
        ]
        lines += [f"Levels of {name}: {listing(own, 50)}." for name, own in levels.items()]
        if not self.gate.policy.share_summaries:
            lines.append("The site's own error and column means would stay here.")
        return "\n".join(lines)

    def _check_masking(self, analysis: Analysis, why_unmasked: str | None) -> None:
        if why_unmasked:
            check_unmasked(self.gate.policy)
        elif self.sites and not analysis.joined:
            check_group_size(self.gate.policy, analysis.picked(self.sites))

    def _without_noise(self, selection: Selection, requests: list[Request]) -> Rows:
        rules = self.gate.rules
        rows = rules.foresee(selection, requests)
        if not selection.id_column:
            rules.history.compare(selection, max(request.fold_count for request in requests), record=True)
        return rows

    def _rows_in_words(self, job: Job, rows: Rows) -> list[str]:
        selection = rows.selection
        policy = self.gate.policy
        causes = ""
        for cause, counts in (("missing", rows.missing), ("undefined", rows.undefined)):
            if counts:
                causes += f" ({cause}: {listing(f'{name} {count:,}' for name, count in counts.items())})"
        lines = [
            f"The policy allows this job. It would use {counted(rows.counts[0], 'row')} "
            f"and drop {rows.dropped:,}{causes}."
        ]
        if selection.where:
            lines.append(f"The filter {selection.where} excludes {counted(rows.excluded, 'row')}.")
        lines += [f"This site would work out {name} as {tree}." for name, tree in selection.derived]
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

    def _with_noise(self, noise: Noise, plan: Plan) -> list[str]:
        site = self.gate.site
        budget = self.gate.private.budget
        self.gate.policy.check_columns(plan.selection.sources)
        budget.charge(noise.cost, "", "")
        total = epsilon_of(budget.spent(budget.entries()), self.gate.policy.max_delta)
        lines = [
            f"The policy allows this job. It spends ε = {noise.epsilon:.3g} at δ = {noise.delta:g}, which brings this "
            f"site's total to {total:.3g}.",
            f"It would use {counted(sum(map(len, site.bounded(plan))), 'row')}. Any others are filtered out, "
            "incomplete, or have a level that is not declared.",
        ]
        for name in plan.selection.sources:
            low, high = noise.public.bounds.get(key(name), (-np.inf, np.inf))
            columns = (table[name].numbers for table in site.noisy_tables(plan.selection.cleaning))
            if outside := sum(int(np.count_nonzero((each < low) | (each > high))) for each in columns):
                lines.append(f"It would clip {counted(outside, 'value')} of '{name}'.")
        return [*lines, "Those counts would stay here."]

    def _leaving(self, analysis: Analysis, requests: list[Request], why_unmasked: str | None) -> list[str]:
        leaving = [self.gate.leaving(request) for request in requests]
        if analysis.joined:
            masking = "not masked, since no other party has these columns"
        elif why_unmasked:
            masking = f"not masked, since {why_unmasked}"
        else:
            masking = "masked if each has at least three sites"
        return [
            "What would leave this site, for the server to read:",
            *dict.fromkeys(f"  - {says.text}" for each in leaving for says in each.clear),
            f"What would leave as sums, {masking}:",
            *dict.fromkeys(f"  - {words}" for each in leaving for words in each.sums),
        ]
