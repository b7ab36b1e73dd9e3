"""What a study would mean for one site's table, for the approval sheet."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from silofit.deploy.studies import Facts
from silofit.deploy.trial import TrialScreening
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.migrations.approvals import is_a_plain_sum, plain_sum
from silofit_common.names import key, listing
from silofit_common.spec.study import Study

_LIKELY_IDENTIFIER = re.compile(
    r"(^|[^a-z])(id|mrn|nhs|ssn|name|surname|dob|birth|born|address|postcode|zip|phone|email|iban|passport)([^a-z]|$)"
)


def _columns_of(study: Study, site: Site) -> list[str]:
    """Return the columns that the study may use. With a dot in a formula, that is all of them."""
    head = _head(study, site)
    analyses = [job.analysis for job in study.analyses.values()]
    if any(formula.has_dot for each in analyses for formula in (*each.own_formulas, *each.complete)):
        return head.names
    named = [name for each in analyses for name in (*each.named_columns, each.id_of(site.name)) if name]
    return list(dict.fromkeys(head[name].name for name in named if name in head))


def _head(study: Study, site: Site) -> Table:
    return site.head(next(iter(study.analyses.values())).analysis.id_of(site.name))


def _used_parts(study: Study, site: Site) -> Iterator[Table]:
    used = list(map(key, _columns_of(study, site)))
    is_joined = any(job.analysis.joined for job in study.analyses.values())
    parts = site.parts() if site.is_large and not is_joined else [_head(study, site)]
    return (replace(part, columns={name: part.columns[name] for name in used}) for part in parts)


def data_checksum(study: Study, site: Site) -> str:
    """Return a checksum that changes with a new export that differs in a column of the study."""
    return f"rows {sum(part.checksum() for part in _used_parts(study, site)) % 2**64:016x}"


def is_of_this_table(facts: Facts, study: Study, site: Site) -> bool:
    if not is_a_plain_sum(facts.data):
        return facts.data == data_checksum(study, site)
    sums = (
        plain_sum(len(part), ((each.numbers, each.words) for each in part.columns.values()))
        for part in _used_parts(study, site)
    )
    return facts.data == f"{sum(sums) % 2**64:016x}"


def facts_of(study: Study, site: Site, policy: Policy, sites: tuple[str, ...] = ()) -> Facts:
    head = _head(study, site)
    trial = TrialScreening(site, policy, len(sites) or None, sites)
    previews = trial.previews(study)
    levels: dict[str, list[str]] = {}
    for preview in previews.values():
        for column, names in preview.levels.items():
            levels[column] = list(dict.fromkeys([*levels.get(column, ()), *names]))
    analyses: dict[str, list[str]] = {}  # that have each conclusion
    for name, preview in previews.items():
        analyses.setdefault(" ".join(map(str.strip, preview.conclusions())), []).append(name)
    lines = [f"{listing(names, 200)}: {text}" if any(names) else text for text, names in analyses.items()]
    return Facts(
        data=data_checksum(study, site),
        columns={name: _doubt_about(head[name]) for name in _columns_of(study, site)},
        levels=levels,
        seen_alone=list(dict.fromkeys(words for each in previews.values() for words in each.seen_alone)),
        verdict=lines,
        blurred=list(dict.fromkeys(why for each in previews.values() for why in each.protection.why_blurred)),
        draws=trial.draws,
    )


def _doubt_about(column: Column) -> str:
    if _LIKELY_IDENTIFIER.search(column.name.lower()):
        return "its name suggests that it identifies people"
    if column.kind == "date":
        return "it holds dates, which can identify people"
    is_code = column.kind == "text" or not np.nansum(column.numbers % 1)
    if is_code and column.distinct() > max(20, 0.95 * len(column.numbers)):
        return "nearly every row has its own value, as with an id"
    return ""
