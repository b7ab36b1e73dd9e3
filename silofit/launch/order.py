"""How a local run is to be started."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError, SilofitError
from silofit_common.outside import load_rule
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.spec.job import Job
from silofit_server.session.progress import Progress, on_standard_error

if TYPE_CHECKING:
    from silofit_server.session.session import Watch


@dataclass(frozen=True)
class SiteCode:
    """The user's own code, which the sites of a local run get from their owner and never from the server."""

    rule: str | None = None  # FILE.py:NAME, from --local
    mods: Sequence[Any] = ()

    @classmethod
    def of(cls, jobs: Iterable[Job], mods: Sequence[Any] = ()) -> Self:
        rules = {job.options.local for job in jobs if isinstance(job.analysis, RegressionByRounds)}
        if len(rules) > 1:
            raise InputError(
                "A site has one local rule, so every analysis that trains by rounds needs the same --local."
            )
        if rule := next(iter(rules), None):
            load_rule(rule)  # a fault in it shows before any site starts
        return cls(rule, mods)


@dataclass(frozen=True, kw_only=True)
class Launch:
    runtime: str | None = None
    out: Path | None = None
    policy: Path | None = None  # without one, the sites refuse nothing
    resume: bool = False
    overwrite: bool = False
    progress: Progress = field(default_factory=Progress)
    stragglers: float = 0.0
    code: SiteCode = SiteCode()
    watch: "Watch | None" = None

    @classmethod
    def of(
        cls, out: Path | str | None = None, policy: Path | str | None = None, verbose: bool = False, **given: Any
    ) -> Self:
        """Return the launch that the arguments of the Python API ask for."""
        progress = on_standard_error() if verbose else Progress()
        return cls(out=Path(out) if out else None, policy=Path(policy) if policy else None, progress=progress, **given)

    def site_policy(self) -> Policy:
        """Return every site's policy. The user of a local run owns them all, so the job is taken as approved."""
        if self.policy is None:
            return Policy.unrestricted()
        return Policy.load(self.policy).model_copy(update={"require_approval": False})


def add_complaints(error: SilofitError, complaints: list[str]) -> None:
    """Add to the error what the sites kept to themselves, since the user of a local run owns them all."""
    error.args = ("\n  ".join([str(error), *list(dict.fromkeys(complaints))[:4]]),)
