"""From a study file to what a site permits of it. The site works this out itself, from its own copy."""

from pathlib import Path

from silofit_client.answers.survey import declared_columns
from silofit_client.release.approval import Permit, without_constants
from silofit_client.site import Site
from silofit_common.console import stay_quiet
from silofit_common.design.plan import Cleaning
from silofit_common.errors import InputError
from silofit_common.job import Job
from silofit_common.maths.accounting import cost_of
from silofit_common.meaning import meaning_of, tree_meaning
from silofit_common.names import key
from silofit_common.study import Study, read_work
from silofit_server.compile import compile
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import select
from silofit_server.survey.survey import outline


def read_study(path: Path) -> Study:
    """A job file is a study of one analysis."""
    work = read_work(path)
    if isinstance(work, Job) and work.joined:
        raise InputError(f"{path}: a site can be held only to horizontal analyses.")
    return work if isinstance(work, Study) else Study({"job": work})


def permits_of(study: Study, site: Site) -> list[Permit]:
    permits = []
    for name, job in study.analyses.items():
        columns = declared_columns(site.source.clean(site.head(), Cleaning.of(job), site.na))
        try:
            selection = select(job, Catalogue({site.name: columns}), job.features, job.target, stay_quiet)
        except InputError as error:
            site.say(f"This site cannot serve '{name}'. {error}")
            continue
        formula = job.parsed(selection.features)
        curves = (each for each in (formula.variables if formula else ()) if each.shape)
        dotted = any(each.has_dot for each in (formula, *job.completed()) if each)
        permits.append(
            Permit(
                meaning=meaning_of(job),
                selection=selection,
                requests=tuple(compile(job).analysis.asks(outline(job, selection))),
                any_subset=dotted or not (job.formula or job.features or job.describe),
                cost=cost_of(job.epsilon, job.dp_delta) if job.epsilon else 0.0,
                curved=frozenset(tree_meaning(without_constants(each.tree)) for each in curves),
                unsure=frozenset(key(column) for column, kind in columns.kinds.items() if kind == "empty"),
            )
        )
    return permits
