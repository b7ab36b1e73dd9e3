"""What came of each analysis of a study."""

from dataclasses import dataclass, field

from silofit_common.errors import InputError, RunError, SilofitError
from silofit_common.names import listing
from silofit_common.results.result import Result
from silofit_common.spec.study import Study
from silofit_server.session.store import Store


@dataclass
class StudyOutcome:
    study: Study
    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, SilofitError] = field(default_factory=dict)
    stores: dict[str, Store] = field(default_factory=dict)  # with each analysis's history
    was_finished: bool = False  # by an earlier run

    def error(self) -> SilofitError | None:
        if not self.failures:
            return None
        kind = InputError if any(each.status == InputError.status for each in self.failures.values()) else RunError
        names = listing(f"'{name}'" for name in self.failures)
        reasons = "".join(f"\n  {name}: {error}" for name, error in self.failures.items())
        opening = f"{len(self.failures)} of the {len(self.study.analyses)} analyses did not finish"
        return kind(
            f"{opening}. The others are kept, and --resume tries these again.{reasons}",
            for_sites=f"{opening}: {names}.",
        )
