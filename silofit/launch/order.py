"""How a local run is to be started."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from silofit_common.errors import SilofitError
from silofit_server.session.progress import Progress

if TYPE_CHECKING:
    from silofit_server.session.session import Watch


@dataclass(frozen=True, kw_only=True)
class Launch:
    runtime: str | None = None
    out: Path | None = None
    policy: Path | None = None  # without one, the sites refuse nothing
    resume: bool = False
    overwrite: bool = False
    progress: Progress = field(default_factory=Progress)
    stragglers: float = 0.0
    watch: "Watch | None" = None


def add_complaints(error: SilofitError, complaints: list[str]) -> None:
    """The user of a local run owns every site, so one message can hold what the sites kept to themselves."""
    error.args = ("\n  ".join([str(error), *list(dict.fromkeys(complaints))[:4]]),)
