"""An analysis declares what it will ask for, runs, and returns a typed result. A session is a list of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from silofit_common.design.plan import Plan
from silofit_common.protocol.request import PlanRequest, Request
from silofit_server.session.session import Session

Result = TypeVar("Result", covariant=True)


class Analysis(ABC, Generic[Result]):
    @abstractmethod
    def asks(self, plan: Plan) -> list[Request]:
        """One request of each kind that a site will get, given a plan with its columns and no terms yet.

        A site judges these before it sends any sum, and `silofit check` lists what their answers hold.
        """

    @abstractmethod
    def run(self, session: Session, others: Sequence["Analysis[Any]"] = ()) -> Result:
        """`others` are the analyses that will follow on the same survey."""


def manifest_of(analyses: Sequence[Analysis[Any]], plan: Plan) -> tuple[Request, ...]:
    return tuple(each for analysis in analyses for each in analysis.asks(plan) if isinstance(each, PlanRequest))


def analyse(session: Session, analyses: Sequence[Analysis[Result]]) -> list[Result]:
    return [analysis.run(session, analyses[index + 1 :]) for index, analysis in enumerate(analyses)]
