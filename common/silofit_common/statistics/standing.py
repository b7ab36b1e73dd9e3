"""The requests that only a standing server makes. They carry nothing from the data."""

from typing import Annotated, Literal

from pydantic import Field

from silofit_common.fields import Label
from silofit_common.limits import MAX_ANALYSES
from silofit_common.packet import Blob, Packet
from silofit_common.statistics.request import Request, Says
from silofit_common.statistics.screening import Exported


class Mark(Packet):
    mark: Annotated[Label, Says("a mark that changes when its custodian decides on a study")] = ""


class AskForMark(Request):
    """The server proposes a study again only when a site's mark has changed."""

    route = "query.mark"
    clear = Mark
    is_a_poll = True


class AskForExport(Request):
    """A finished study that is submitted again runs anew only if a site's table has changed."""

    route = "query.export"
    clear = Exported


class Deliver(Request):
    """The end of a submitted study. The site chooses where its files go."""

    route = "query.deliver"

    study: str = Field(pattern="^[0-9a-f]{16}$")
    status: Literal[0, 1, 2]
    message: str = Field(default="", max_length=2000)
    is_busy: bool = False  # with another study, so the site must not leave yet
    files: dict[Literal["report.html", "tables.docx"], Blob] = {}
    models: dict[Label, Blob] = Field(default={}, max_length=MAX_ANALYSES)  # by the name of the analysis
