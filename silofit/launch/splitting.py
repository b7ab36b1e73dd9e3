"""One table, split into a site for each value of --site-column."""

from dataclasses import replace

import numpy as np

from silofit.launch.process import settle_arrow
from silofit_client.rows.usable import usable_column
from silofit_client.tables.reading import Source
from silofit_common.console import say
from silofit_common.design.schema import CATEGORY_KINDS
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.limits import MAX_SITES
from silofit_common.names import counted, key
from silofit_common.spec.job import Job
from silofit_common.spec.options import Options
from silofit_common.statistics.request import local_faults


def split_into_sites(source: Source, jobs: list[Job], site_column: str) -> list[tuple[str, Source]]:
    """Return each site's name and rows."""
    settle_arrow()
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
