"""From what the user passes to one table for each site."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from silofit.predict.frames import readable
from silofit_client.rows.usable import usable_column
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source, require_file
from silofit_common.console import say
from silofit_common.design.schema import CATEGORY_KINDS
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.formula.formula import parse_formula
from silofit_common.limits import MAX_LEVELS, MAX_SITES
from silofit_common.names import counted, key, site_name
from silofit_common.spec.job import Job
from silofit_common.spec.options import Options
from silofit_common.spec.study import Study
from silofit_common.statistics.request import local_faults


def by_site_column(job: Job, site_column: str | None) -> Job:
    """Return the job with `site` wherever it groups by the column that names the sites."""
    if not site_column:
        return job
    options = job.options
    changes = {name: "site" for name in ("by", "cluster") if key(getattr(options, name) or "") == key(site_column)}
    if options.formula and key(group := parse_formula(options.formula).group) == key(site_column):
        changes["formula"] = re.sub(rf"\|\s*`?{re.escape(group)}`?\s*\)", "| site)", options.formula)
    if options.formula and key(site_column) != "site":  # a Cox model's formula already says strata(site)
        by_the_column = rf"(?i)\+\s*strata\(\s*`?{re.escape(site_column)}`?\s*\)\s*(?=.*strata\(site\))"
        changes["formula"] = re.sub(by_the_column, "", changes.get("formula", options.formula))
    return job.but(**changes)


def site_sources(data: Any, study: Study, site_column: str | None, options: ReadOptions) -> dict[str, Source]:
    jobs = list(study.analyses.values())
    if isinstance(data, Mapping) and not (site_column and site_column in data):
        named = [(str(name), Source(readable(each), options, f"the table of '{name}'")) for name, each in data.items()]
    else:
        listed = enumerate(data if isinstance(data, list | tuple) else [data], 1)
        named = [(f"site-{n}", Source(readable(each), options, f"data frame {n}")) for n, each in listed]
        named = [(source.stem or name, source) for name, source in named]
    if not 1 <= len(named) <= MAX_SITES:
        raise InputError(f"A run takes 1 to {MAX_SITES:,} tables, not {len(named):,}.")
    for _, source in named:
        if source.path:
            require_file(source.path)
    if site_column:
        if len(named) > 1 or jobs[0].analysis.joined:
            raise InputError("--site-column splits one table into the sites of a horizontal run. Give one file.")
        named = _split(named[0][1], jobs, site_column)
    names = [site_name(name) for name, _ in named]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two sites would be named '{max(names, key=names.count)}'. A site is named by its file, so rename one."
        )
    return {name: source for name, (_, source) in zip(names, named, strict=True)}


def _split(source: Source, jobs: list[Job], site_column: str) -> list[tuple[str, Source]]:
    job = jobs[0].options
    named = {key(name) for each in jobs for name in each.analysis.named_columns}
    needs_it = key(site_column) in named
    for each in jobs:
        _check_use_of_site_column(each.options, site_column, needs_it)
    table = source.read([site_column])
    if (count := table[site_column].distinct()) > MAX_SITES:
        raise InputError(f"Column '{site_column}' would make {count:,} sites, and the limit is {MAX_SITES:,}.")
    # Faults in cells are found before the split, while their row numbers are still the file's.
    seen = source.clean(table, Cleaning.of(job))
    categorical = {key(name) for name in job.categorical}
    plain = len(jobs) == 1 and not (job.formula or job.without_a_model or job.epsilon)
    with local_faults(table.origin):
        usable_column(table, site_column, categorical=True)
        for name in (job.target, *(job.features or table.names)) if plain else ():
            if seen[name].kind != "date" and key(name) not in map(
                key, (site_column, job.id_column or "", job.cluster or "")
            ):
                usable_column(seen, name, key(name) in categorical or seen[name].kind in CATEGORY_KINDS)
    for note in table.notes:
        say(note)
    sites = table[site_column].categories
    if homeless := int(np.count_nonzero(sites.codes < 0)):
        say(f"{table.origin}: {counted(homeless, 'row')} without a value in '{site_column}' will be left out.")
    columns = {}
    for name, column in table.columns.items():
        if name != key(site_column) or needs_it:  # what the reader and the dictionary have to say is said once, here
            columns[name] = replace(
                column, remarks=(), label=seen[name].label, typed_category=seen[name].typed_category
            )
            for remark in column.remarks if name in named or (plain and not job.features) else ():
                say(f"{table.origin}, column '{column.name}': {remark}.")
    rest = replace(table, columns=columns, notes=())
    return [(label, Source(rest.take(np.flatnonzero(sites.codes == code)))) for code, label in enumerate(sites.labels)]


def _check_use_of_site_column(options: Options, site_column: str, is_named: bool) -> None:
    """Refuse a job with --target whose model would hold the sites' column. A formula that names it means it."""
    if options.formula or options.without_a_model:
        return
    if key(site_column) in map(key, (options.target, *(options.features or ()))):
        raise InputError(
            f"'{site_column}' names the sites, so it is not in the model. For its effect, use --site-effects."
        )
    if is_named and not options.features:
        raise InputError(f"'{site_column}' names the sites and is used too, so list the model's columns in --features.")


def describable(sources: Mapping[str, Source], by: str | None, id_column: str | None) -> list[str]:
    """Return the columns that every table has, but for dates, ids and free text."""
    tables = [source.read() for source in sources.values()]
    found = []
    for name in (name for name in tables[0].names if key(name) not in (key(by or ""), key(id_column or ""))):
        columns = [table[name] for table in tables if name in table]
        if len(columns) < len(tables):
            say(f"Column '{name}' is left out: not every site has it.")
        elif any(
            c.problem
            or c.kind == "date"
            or (c.kind == "text" and c.distinct() > max(20, min(MAX_LEVELS, len(c.numbers) / 3)))
            for c in columns
        ):
            say(f"Column '{name}' is left out: it holds dates, ids or free text.")
        else:
            found.append(name)
    if not found:
        raise InputError("No column is left to describe.")
    return found
