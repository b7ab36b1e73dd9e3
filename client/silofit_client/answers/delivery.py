"""Taking the report of a submitted study."""

import gc

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import plumbing
from silofit_client.site import Site
from silofit_common.console import one_line
from silofit_common.files import write_atomically
from silofit_common.results.loading import parse_model
from silofit_common.spec.study import check_name
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.standing import Deliver
from silofit_common.statistics.survey import Finish


@answers(Deliver, plumbing)
def deliver(site: Site, request: Deliver) -> Answer:
    site.announce(
        f"Study {request.study} {f'has ended. {one_line(request.message)}' if request.status else 'has finished.'}"
    )
    if site.on_end:
        site.on_end(request.study)
    if site.reports and request.files:
        folder = site.reports / request.study
        try:
            for name, text in request.models.items():
                parse_model(text, "The server's model").save(folder / (name and check_name(name)) / "model.json")
            for file, data in request.files.items():
                write_atomically(folder / file, data)
        except OSError as error:
            raise FaultError("input", "it cannot save the report", f"Cannot write in {folder}: {error}") from None
        site.announce(f"Its report is {folder / 'report.html'}.")
    if request.study in site.proposed and not (site.stays or request.is_busy):
        site.finished = Finish(status=request.status, message=request.message)
    gc.collect()
    return Answer()
