"""What a site receives when a study has ended."""

from pathlib import Path
from typing import Literal

from silofit_common.errors import RunError
from silofit_common.results.loading import finished_results
from silofit_common.spec.study import Study
from silofit_common.statistics.standing import Deliver
from silofit_server.consortium.queue import Entry
from silofit_server.report.files import files_for_a_site
from silofit_server.study.run import LARGEST_FAREWELL


def delivery_for(site: str, entry: Entry, study: Study, folder: Path) -> Deliver:
    """A site that took no part in the study gets no report."""
    status: Literal[0, 2] = 0 if entry.state == "finished" else 2
    news = Deliver(study=entry.id, status=status, message=entry.for_sites[:2000])
    results = finished_results(folder, study.analyses) if entry.has_results else {}
    if not any(site in each.sites for each in results.values()):
        return news
    failures = {name: RunError() for name in study.analyses if name not in results}
    files = files_for_a_site(study, {name: each.as_seen_by(site) for name, each in results.items()}, failures)
    models = {name: copies[site] for name, each in results.items() if (copies := each.copies_for([site]))}
    fits = sum(map(len, (*files.values(), *models.values()))) < LARGEST_FAREWELL
    return news.but(files=files, models=models if fits else {})
