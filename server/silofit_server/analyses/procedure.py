"""How the server carries out an analysis."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Declaration
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue

Output = TypeVar("Output", covariant=True)


class Procedure(ABC, Generic[Output]):
    @abstractmethod
    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        """Return the rows and columns that it uses, of sites that have these columns."""

    def outline(self, selection: Selection) -> Plan:
        """Return a stand-in for its plan in a manifest, before the terms are known."""
        return Plan.unscaled(selection, (), {})

    def public_outline(self, selection: Selection, note: Say) -> Plan:
        """Return as much of its plan as is known without any sum. With noise, that is all of it."""
        return self.outline(selection)

    @abstractmethod
    def asks(self, plan: Plan) -> list[Request]:
        """Return one request of each kind that a site will get, given the outline.

        A site judges these before it sends any sum, and `silofit check` lists what their answers hold.
        """

    def check_levels(self, selection: Selection, declared: Mapping[str, Declaration]) -> None:
        """Raise InputError if it cannot run with the levels that the sites have declared. No sum is needed for that."""

    @abstractmethod
    def run(self, session: Session) -> Output: ...

    def manifest(self, selection: Selection) -> tuple[Request, ...]:
        return tuple(request for request in self.asks(self.outline(selection)) if request.about)
