"""From what the user passes to one table for each site."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from silofit_client.design.usable import usable_column
from silofit_client.tables.column import Column
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.reading import Source, require_file
from silofit_common.console import say
from silofit_common.design.plan import Cleaning
from silofit_common.errors import InputError
from silofit_common.job import Job, by_column, recodings
from silofit_common.limits import MAX_SITES
from silofit_common.names import counted, key, site_name
from silofit_common.protocol.request import local_faults
from silofit_common.protocol.survey import CATEGORY_KINDS


def site_sources(data: Any, job: Job, site_column: str | None, options: ReadOptions) -> dict[str, Source]:
    if isinstance(data, Mapping) and not (site_column and site_column in data):
        named = [(str(name), Source(each, options, f"the table of '{name}'")) for name, each in data.items()]
    else:
        listed = enumerate(data if isinstance(data, list | tuple) else [data], 1)
        named = [(f"site-{n}", Source(each, options, f"data frame {n}")) for n, each in listed]
        named = [(source.stem or name, source) for name, source in named]
    if not 1 <= len(named) <= MAX_SITES:
        raise InputError(f"A run takes 1 to {MAX_SITES:,} tables, not {len(named):,}.")
    for _, source in named:
        if source.path:
            require_file(source.path)
    if site_column:
        if len(named) > 1 or job.joined:
            raise InputError("--site-column splits one table into the sites of a horizontal run. Give one file.")
        named = _split(named[0][1], job, site_column)
    names = [site_name(name) for name, _ in named]
    if len(set(names)) < len(names):
        raise InputError(
            f"Two sites would be named '{max(names, key=names.count)}'. A site is named by its file, so rename one."
        )
    return {name: source for name, (_, source) in zip(names, named, strict=True)}


def _split(source: Source, job: Job, site_column: str) -> list[tuple[str, Source]]:
    if key(site_column) in map(key, (job.target, *(job.features or ()))):
        raise InputError(
            f"'{site_column}' names the sites, so it is not in the model. For its effect, use --site-effects."
        )
    table = source.read([site_column])
    needs_it = key(site_column) in map(key, job.named_columns)
    if (count := table[site_column].distinct()) > MAX_SITES:
        raise InputError(f"Column '{site_column}' would make {count:,} sites, and the limit is {MAX_SITES:,}.")
    # Faults in cells are found before the split, while their row numbers are still the file's.
    seen, categorical = source.clean(table, Cleaning.of(job)), {key(name) for name in job.categorical}
    with local_faults(table.origin):
        usable_column(table, site_column, categorical=True)
        for name in () if job.formula else (job.target, *(job.features or table.names)):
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
            for remark in column.remarks if not job.features or name in map(key, (job.target, *job.features)) else ():
                say(f"{table.origin}, column '{column.name}': {remark}.")
    named = by_column(job.na), recodings(job.recode)
    for name, column in columns.items():
        if column.coded is not None:
            columns[name] = _without_codes(
                column, [each for found in named for each in found.get(name, ())], name == key(job.target)
            )
    if needs_it and not job.features and key(site_column) != key(job.cluster or "") and not job.formula:
        raise InputError(
            f"'{site_column}' names the sites and is in the filter, so list the model's columns in --features."
        )
    rest = replace(table, columns=columns, notes=())
    return [(label, Source(rest.take(np.flatnonzero(sites.codes == code)))) for code, label in enumerate(sites.labels)]


def _without_codes(column: Column, named: list[str], is_target: bool) -> Column:
    """A labelled column as its codes or as its labels. Cells that the job names by the other keep that spelling."""
    plain = replace(column, coded=None, typed_category=True)
    if is_target and column.coded is not None:
        plain = Column(column.name, column.coded, label=column.label)
    for value in named:
        plain = plain.with_value(column.holding(value), value)
    return plain
