"""The contract of a request: the sums that answer it, and the fields that stay in the clear.

Each of those is declared with the words for it. A site's audit log, `silofit check` and the report take their lists of
what leaves a site from these declarations, and a site can send nothing that is not declared.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.bands import Bands
from silofit_common.design.plan import Plan, SentPlan
from silofit_common.errors import InputError
from silofit_common.packet import Array, Packet

Sums = dict[str, Floats]


class Sum(NamedTuple):
    """A field that the server only adds up, and that secure aggregation masks."""

    says: str
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Says:
    """Annotates a field that the server reads site by site."""

    text: str
    summary: bool = False  # it is one of the site's own figures, and is None unless the policy shares those
    unguarded: bool = False  # it can show single people, and is None unless the policy has no guards
    from_data: bool = True  # false for keys and the like
    from_policy: bool = False  # the gate fills in the policy's rule of the same name


@cache
def clear_fields(kind: type[Packet] | None) -> dict[str, Says]:
    """Raises StopIteration for a field that has no words."""
    fields = kind.model_fields if kind else {}
    return {name: next(each for each in field.metadata if isinstance(each, Says)) for name, field in fields.items()}


REQUESTS: dict[str, type["Request"]] = {}


class Request(Packet):
    route: ClassVar[str]  # Flower's message type
    clear: ClassVar[type[Packet] | None] = None  # the part of the answer that the server reads site by site
    follows_a_fit: ClassVar[bool] = False  # it has coefficients or noise of its own, so no two are the same question

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "route" in vars(cls):
            REQUESTS[cls.route] = cls

    def sums(self) -> dict[str, Sum]:
        return {}

    @property
    def is_narrow(self) -> bool:
        """Whether its sums fit the narrow ring: none is over 2⁸⁶, and what is under 2⁻⁸⁸ does not matter."""
        return False

    is_a_poll: ClassVar[bool] = False  # it comes every second, so the audit log takes only an answer that has changed

    @property
    def asks_for_own_figures(self) -> bool:
        """Whether its answer is to hold figures for the site alone, if it has fields for any."""
        return True

    @property
    def parts(self) -> tuple["Request", ...]:
        """This request, and any others that are answered in the same exchange."""
        return (self,)

    @property
    def concerns(self) -> tuple["Request", ...]:
        """The requests that it asks a site to judge, but not to answer."""
        return ()

    @property
    def to_screen(self) -> tuple["Request", ...]:
        """The requests that a screening must pass, if a site doubts this one."""
        return (self,)

    @property
    def question(self) -> object:
        """What two requests must share for the approval of one to cover the other."""
        return type(self)

    @property
    def about(self) -> Plan | None:
        """The plan whose rows it asks about, if any."""
        return None

    @property
    def bands_of_time(self) -> Bands | None:
        """The bands of follow-up, if its sums show each by itself. An approval binds them."""
        return None

    @property
    def standing(self) -> tuple[bytes, ...]:
        """Those of its packed parts that are the same in every round. A site keeps them, so they travel once."""
        return ()

    @property
    def fold_count(self) -> int:
        """Above 1 if it concerns cross-validation folds, which the policy then binds one by one."""
        return 1

    @cached_property
    def all_sums(self) -> dict[str, Sum]:
        return {name: each for part in self.parts for name, each in part.sums().items()}

    @cached_property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in self.all_sums.values())

    @cached_property
    def summed(self) -> tuple[str, ...]:
        """The sums in words."""
        return tuple(dict.fromkeys(each.says for each in self.all_sums.values() if each.shape[-1:] != (0,)))

    def flatten(self, sums: Mapping[str, Any]) -> Floats:
        vector = np.concatenate([sums[name] for name in self.all_sums], axis=None, dtype=np.float64)
        return vector.reshape(self.size)

    def split(self, vector: Floats) -> Sums:
        sums = {}
        start = 0
        for name, (_, shape) in self.all_sums.items():
            sums[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return sums


def _take_request(value: Any, info: ValidationInfo) -> Request:
    if isinstance(value, Request):
        return value
    if not isinstance(value, dict) or not isinstance(route := value.get("route"), str) or route not in REQUESTS:
        raise ValueError("is no request that is known here")
    return REQUESTS[route].model_validate(value.get("fields"), context=info.context)


def _put_request(request: Request, info: SerializationInfo) -> dict[str, Any]:
    return {"route": request.route, "fields": request.model_dump(mode="json", context=info.context)}


# A request inside another.
SentRequest = Annotated[Request, PlainValidator(_take_request), PlainSerializer(_put_request)]


class PlanRequest(Request):
    """A question about the rows and terms of a plan."""

    plan: SentPlan

    @property
    def about(self) -> Plan:
        return self.plan


class ModelRequest(PlanRequest):
    """A question about given coefficients."""

    follows_a_fit = True

    coefficients: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the coefficients."""
        return (self.plan.width,)

    @model_validator(mode="after")
    def _check_coefficients(self) -> Self:
        if self.coefficients.shape != self.shape:
            raise ValueError("the coefficients do not fit the design")
        return self


# "doubt" says that the site can answer only if the other sites' rows are shown to hide its own.
# "forgot" says that it lacks a part of the request that was only named.
FaultKind = Literal[
    "refused", "doubt", "input", "diverged", "stale", "forgot", "changed", "error", "passing", "lost", "late"
]


class Fault(Packet):
    """Why a site gave no answer. The text names rules and columns, never a row or a value."""

    kind: FaultKind
    text: str = Field(max_length=2000)
    weightings: int = 0  # of a doubt about weights that depend on the fit: how many sets of them the request has


class FaultError(Exception):
    """Raised at a site to answer with a fault. `local` is the fuller story, which stays there."""

    def __init__(
        self, kind: FaultKind, text: str, local: str | None = None, weightings: int = 0, can_pass: bool = False
    ) -> None:
        super().__init__(text)
        self.fault = Fault(kind=kind, text=text[:2000], weightings=weightings)
        self.local = local
        self.can_pass = can_pass


def refusal(rule: str, reason: str, local: str | None = None) -> FaultError:
    return FaultError("refused", f"{rule}: {reason}", local)


@contextmanager
def local_faults(origin: str) -> Iterator[None]:
    """Raise a fault with its details, since on one machine there is no server to keep them from."""
    try:
        yield
    except FaultError as error:
        raise InputError(error.local or f"{origin}: {error.fault.text}.") from None
