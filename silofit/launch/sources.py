"""From what the user passes to one table for each site."""

import re
from collections.abc import Mapping
from typing import Any

from silofit.predict.frames import readable
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source, require_file
from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.formula.formula import parse_formula
from silofit_common.limits import MAX_LEVELS, MAX_SITES
from silofit_common.names import key, site_name
from silofit_common.spec.job import Job
from silofit_common.spec.study import Study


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
        from silofit.launch.splitting import split_into_sites

        named = split_into_sites(named[0][1], jobs, site_column)
    names = [site_name(name) for name, _ in named]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two sites would be named '{max(names, key=names.count)}'. A site is named by its file, so rename one."
        )
    return {name: source for name, (_, source) in zip(names, named, strict=True)}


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
