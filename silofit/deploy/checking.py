"""`silofit check`: how a site's file is read, and what a job would take from it. No data is sent anywhere."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from silofit_client.answers.survey import declared_columns
from silofit_client.design.ids import distinct_ids
from silofit_client.design.usable import usable_column
from silofit_client.release.gate import Gate
from silofit_client.release.policy import Policy
from silofit_client.release.rules import Rules
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.console import say, stay_quiet
from silofit_common.design.plan import Cleaning, Selection
from silofit_common.errors import InputError
from silofit_common.job import Job, ranges
from silofit_common.limits import MAX_LEVELS, MAX_SITES
from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import counted, key, listing
from silofit_common.protocol.request import FaultError, Request, local_faults
from silofit_common.protocol.survey import CATEGORY_KINDS, Declare
from silofit_common.study import Study
from silofit_server.compile import compile
from silofit_server.federation.mask_decision import reason_not_to_mask
from silofit_server.private.public import public_plan
from silofit_server.report.summary import table_text
from silofit_server.report.wording import number
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select
from silofit_server.survey.survey import outline


def describe_table(table: Table, policy: Policy, parts: Iterable[Table] | None = None) -> str:
    """If the table is only the head of a large one, counts and ranges come from all its `parts`."""
    rows, missing, ends = 0, Counter[str](), defaultdict[str, list[float]](list)
    for part in parts or [table]:
        rows += len(part)
        for name, column in part.columns.items():
            missing[name] += int(column.is_missing.sum())
            if not np.isnan(column.numbers).all():
                ends[name] += [np.nanmin(column.numbers), np.nanmax(column.numbers)]
    lines = []
    for name, column in table.columns.items():
        kind = "category" if column.kind in CATEGORY_KINDS else "number" if column.kind == "mixed" else column.kind
        remarks = "; ".join(_remarks(table, column, policy, missing[name] > rows / 2))
        lines.append([column.name, kind, f"{missing[name]:,}", _values(column, ends[name]), remarks])
    heading = f"{table.origin}: {counted(rows, 'row')}, {counted(len(table.columns), 'column')}."
    return "\n".join(
        [
            heading,
            *[f"It is read in parts. Levels and remarks are those of its first {len(table):,} rows."] * bool(parts),
            *table.notes,
            *policy.doubts(table),
            "",
            table_text(["column", "read as", "missing", "values", "remarks"], lines, left=5),
        ]
    )


def _values(column: Column, ends: list[float]) -> str:
    if column.problem or column.kind == "empty":
        return ""
    if column.kind in ("number", "mixed") and ends:
        return f"{number(min(ends))} to {number(max(ends))}"
    return f"{column.distinct():,} different" if column.distinct() > 12 else listing(column.categories.labels, 4)


def _remarks(table: Table, column: Column, policy: Policy, mostly_missing: bool) -> list[str]:
    remarks, is_category = [*filter(None, [column.label]), *column.remarks], column.kind in CATEGORY_KINDS
    if is_category and column.distinct() <= MAX_LEVELS and column.categories.merged:
        remarks.append(f"{listing(column.categories.merged, 4)} merge with other spellings, unless under --keep-case")
    if not column.problem and column.distinct() == 1:
        remarks.append("constant here")
    if mostly_missing:
        remarks.append("mostly missing")
    site = Site(name="", source=Source(table), say=stay_quiet)
    rules, names = Rules(site, policy.model_copy(update={"min_rows": 0, "min_rows_per_term": 0})), (column.name,)
    try:
        rules.check_columns(names)
        usable_column(table, column.name, is_category)
        if column.kind != "empty" and (is_category or column.distinct() <= 2):
            rules.rows(Selection(target=None, features=names, categorical=names * is_category))
        remarks += [f"a risk, by {risk.rule}" for risk in rules.warnings]
    except FaultError as error:
        remarks.append(
            f"refused by {error.fault.text}" if error.fault.kind == "refused" else error.local or error.fault.text
        )
    return remarks


def rehearse(
    source: Source, job: Job, policy: Policy, name: str, sites: int | None = None, memory: int | None = None
) -> str:
    """Put the site's rules to the job. Raises InputError if the site would refuse it, or could not do it."""
    return _rehearse(_gate_that_writes_nothing(source, policy, name, memory), job, sites)


def _gate_that_writes_nothing(source: Source, policy: Policy, name: str, memory: int | None) -> Gate:
    gate = Gate(site=Site(name=name, source=source, memory_limit=memory, say=stay_quiet), policy=policy)
    gate.private.budget.entries()  # a ledger that is lost stops this too
    gate.private.budget = replace(gate.private.budget, policy=policy.model_copy(update={"witness": None}))
    return gate


def rehearse_study(
    source: Source, study: Study, policy: Policy, name: str, sites: int | None = None, memory: int | None = None
) -> tuple[str, list[str]]:
    """The verdict on each analysis, and the names of those that would fail. Each counts in the next one's ledger."""
    gate, blocks, failed = _gate_that_writes_nothing(source, policy, name, memory), [], []
    gate.rules.ledger.rehearse()
    for place, (title, job) in enumerate(study.analyses.items(), 1):
        options = "; ".join(
            f"{option} = {value}"
            for option, value in job.in_words().items()
            if option != "target" or not (job.formula or job.describe)
        )
        gate.rules.warnings = []
        try:
            verdict = _rehearse(gate, job, sites, record=True)
        except InputError as error:
            verdict = str(error)
            failed.append(title)
        blocks.append(f"== Analysis {place} of {len(study.analyses)}: {title}\n{options}\n{verdict}")
    return "\n\n".join(blocks), failed


def _rehearse(gate: Gate, job: Job, sites: int | None, record: bool = False) -> str:
    name, policy = gate.site.name, gate.policy
    table, compiled = (
        gate.site.source.clean(gate.site.head(job.id_of(name) if job.joined else None), Cleaning.of(job)),
        compile(job),
    )
    for note in compiled.notes:
        say(note)
    learns = job.source not in (None, name)  # in a transfer run, a party that is not the source
    target = job.target if not job.joined or (job.outcome_columns[0] in table and not learns) else None
    features = [each for each in job.features if each in table] if job.joined and job.features else job.features
    catalogue = Catalogue({name: declared_columns(table)})
    if not job.joined:
        catalogue.check_compared(job)
        for column in job.named_columns:
            catalogue.spelling(column)
    selection = select(job, catalogue, features, target, say)
    requests = compiled.analysis.asks(outline(job, selection))
    why_unmasked = reason_not_to_mask(job, sites or MAX_SITES, inline=False)
    with local_faults(table.origin):
        try:
            if job.joined:
                distinct_ids(table, job.id_of(name), job.match_ids)
            if why_unmasked:
                gate.rules.check_unmasked()
            elif sites and not job.joined:
                gate.rules.check_group_size(job.picked(sites))
            gate.private.check(requests[0])
            if job.epsilon:
                return _private_verdict(gate, job, selection, requests, why_unmasked, record)
            rows = gate.rules.judge(Declare(selection=selection, manifest=tuple(requests)))
            if record:
                gate.rules.compare_with_ledger(selection, job.cv or 1, record=True)
        except FaultError as error:
            if error.fault.kind != "refused":
                raise
            raise InputError(
                f"This site would refuse the job, by {error.fault.text}. {error.local or ''}".strip()
            ) from None
    kinds = {"missing": rows.missing, "undefined": rows.undefined}
    causes = "".join(
        f" ({kind}: {listing(f'{n} {c:,}' for n, c in each.items())})" for kind, each in kinds.items() if each
    )
    lines = [
        f"The policy allows this job. It would use {counted(rows.counts[0], 'row')} and drop {rows.dropped:,}{causes}.",
        *[f"The filter {selection.where} excludes {counted(rows.excluded, 'row')}."] * bool(selection.where),
        *(f"This site would work out {name} as {tree}." for name, tree in selection.derived),
        "The overlap with the other parties may be smaller." if job.joined else "Other sites' levels may add terms.",
        *(
            f"Warning: a person could be singled out ({risk.rule}): {risk.reason}. {risk.local}"
            for risk in dict.fromkeys(gate.rules.warnings)
        ),
        *(
            [f"Rows are dealt by the site's name, here '{name}'. Give the run's with --kit or --name."]
            * bool(job.cv or job.test_fraction)
        ),
        *(["The policy names no ledger, so earlier runs are not known."] * (gate.rules.guards and not policy.ledger)),
        "",
        *_leaving(gate, job, requests, why_unmasked),
        f"Column names: {listing(table.names, 50)}.",
        *(f"Levels of {name}: {listing(levels, 50)}." for name, levels in rows.levels.items()),
    ]
    if not policy.share_summaries:
        lines.append("The site's own error and column means would stay here.")
    return "\n".join(lines)


def _private_verdict(
    gate: Gate, job: Job, selection: Selection, requests: list[Request], why_unmasked: str | None, record: bool
) -> str:
    gate.rules.check_selection(selection)
    plan, budget, policy = public_plan(job, selection, say).layout.plan, gate.private.budget, gate.policy
    cost, table = cost_of(job.epsilon or 0.0, job.dp_delta), gate.site.head()
    total = epsilon_of(budget.spent(budget.entries()) + cost, policy.max_delta)
    if record:
        budget.charge(cost, "", "")
    rows = sum(map(len, gate.site.bounded(plan)))
    lines = [
        f"The policy allows this job. It spends ε = {job.epsilon:.3g} at δ = {job.dp_delta:g}, which brings "
        f"this site's total to {total:.3g}.",
        f"It would use {counted(rows, 'row')}. Any others are filtered out, incomplete, or "
        "have a level that is not declared.",
    ]
    for name in selection.sources:
        low, high = ranges(job.bounds).get(key(name), (-np.inf, np.inf))
        columns = (each[name].numbers for each in gate.site.noisy_tables(selection.cleaning))
        if outside := sum(int(np.count_nonzero((each < low) | (each > high))) for each in columns):
            lines.append(f"It would clip {counted(outside, 'value')} of '{name}'.")
    return "\n".join(
        [
            *lines,
            "Those counts would stay here.",
            "",
            *_leaving(gate, job, requests, why_unmasked),
            f"Column names: {listing(table.names, 50)}.",
        ]
    )


def _leaving(gate: Gate, job: Job, requests: list[Request], why_unmasked: str | None) -> list[str]:
    leaving = [gate.leaving(request) for request in requests]
    if job.joined:
        masking = "not masked, since no other party has these columns"
    else:
        masking = f"not masked, since {why_unmasked}" if why_unmasked else "masked if each has at least three sites"
    return [
        "What would leave this site, for the server to read:",
        *dict.fromkeys(f"  - {says.text}" for each in leaving for says in each.clear),
        f"What would leave as sums, {masking}:",
        *dict.fromkeys(f"  - {words}" for each in leaving for words in each.sums),
    ]
