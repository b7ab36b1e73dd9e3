"""checkpoint.json: all the state of a run."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from silofit_common.design.blur import Protection
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, first_problem
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import upper_size
from silofit_common.migrations.checkpoints import current_checkpoint
from silofit_common.migrations.formats import CHECKPOINT_FORMAT, check_format
from silofit_common.names import key
from silofit_common.packet import Array
from silofit_common.spec.options import Options
from silofit_server.federation.courier import Traffic
from silofit_server.survey.survey import Survey


class Training(BaseModel):
    """All the state of a built-in strategy. The sites hold none."""

    model_config = ConfigDict(allow_inf_nan=False)

    plan: Plan
    l1: Array
    l2: Array
    curvature: float | None = Field(default=None, gt=0)  # at the steepest site
    hessian: Array | None = None  # the pooled loss's, as an upper triangle. None while the whitening stands for it
    hessian_due: int = Field(default=0, ge=0)  # it is measured again after so many passes
    coefficients: Array
    delta: float = Field(gt=0)
    mu: float = Field(ge=0)
    round: int = Field(default=0, ge=0)
    entry: dict[str, Any] | None = None  # the last round's line of history, until its loss is known
    participation: dict[str, int] = {}
    last_turns: dict[str, int] = {}  # under --local, the last round in which each site's work counted
    first_loss: float | None = None
    last_loss: float | None = None  # that an adaptive μ has seen
    best_loss: float | None = None
    rounds_since_best: int = 0
    falls: int = 0
    paced: bool = False  # each site sets its step from the round's reach
    shuffled: bool = False
    deck: list[str] | None = None  # the sites whose turn is still to come in this cycle
    memory: dict[str, Array] = {}  # the strategy's own vectors, such as its momentum

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (
            any(vector.shape != self.coefficients.shape[-1:] for vector in (self.l1, self.l2))
            or len(self.l1) != self.plan.width
        ):
            raise ValueError("the weights do not fit the terms")
        if self.hessian is not None and self.hessian.shape != (upper_size(self.coefficients.size),):
            raise ValueError("the curvature does not fit the terms")
        if (self.l1 < 0).any() or (self.l2 < 0).any():
            raise ValueError("a penalty is negative")
        if any(
            vector.shape not in (self.coefficients.shape, (self.coefficients.size + 1,))
            for vector in self.memory.values()
        ):
            raise ValueError("the algorithm's state does not fit the terms")
        if self.entry is not None and (
            self.entry.get("round") != self.round
            or not isinstance(sites := self.entry.get("sites"), list)
            or not all(isinstance(each, str) for each in [*sites, *self.entry.get("left_out", {}).values()])
        ):
            raise ValueError("the last round's line of history is not that of the last round")
        return self

    @cached_property
    def heard(self) -> int:
        """How many times a site's work has counted."""
        return sum(self.participation.values())

    def count_in(self, sites: Sequence[str]) -> None:
        """Record that these sites' work has counted in a round."""
        vars(self)["heard"] = self.heard + len(sites)
        for site in sites:
            self.participation[site] = self.participation.get(site, 0) + 1

    @cached_property
    def penalty(self) -> Penalty:
        return Penalty(self.l1, self.l2)


class NoisyStage(BaseModel):
    """A noisy Gram matrix of [z, y]·mix."""

    mix: Array
    gram: Array
    sd: float = Field(gt=0)  # of the noise on its diagonal
    clip: float = Field(gt=0)


class Unopened(BaseModel):
    """A noisy sum that was asked, and whose total has not come."""

    attempt: str
    question: str  # a digest of the request and its sites
    costs_before: dict[str, float]


class Spent(BaseModel):
    """The state of a private run. What it has been told is kept, since asking again would cost again."""

    costs: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = {}  # μ², by site
    honest: int = 1
    unopened: Unopened | None = None
    stages: list[NoisyStage] = []
    round: int = Field(default=0, ge=0)
    coefficients: Array | None = None
    participation: dict[str, int] = {}


class Checkpoint(BaseModel):
    format: int = CHECKPOINT_FORMAT
    job: Options
    invited: list[str] = []
    refused: list[str] = []  # of those, the ones that the run goes on without
    roster: list[str] = []
    secure_reason: str | None = None
    guarded: bool | None = None  # whether every site applies its guards
    needs_every_site: bool = False
    hides_rows: list[str] = []  # the sites whose numbers of rows the result does not show
    protection: Protection = Protection()
    is_protected_late: bool = False  # so the study's screening has not seen it with that protection
    smallest_group: int = 1
    survey: Survey | None = None
    training: Training | None = None
    spent: Spent = Spent()
    exchanges: int = 0
    traffic: Traffic = {}
    bytes_down: int = 0
    notes: list[str] = []
    history_bytes: int = Field(default=0, ge=0)
    finished: bool = False
    sites_told: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.training and (not self.survey or self.training.plan.terms != self.survey.plan.terms):
            raise ValueError("its training does not fit its survey")
        if self.training and not set(self.training.deck or ()) <= set(self.roster):
            raise ValueError("its next sites are not among its sites")
        if self.training and self.training.round > self.job.rounds:
            raise ValueError("it is past its last round")
        if self.survey and not (self.roster and set(self.roster) == set(self.survey.sites) <= set(self.invited)):
            raise ValueError("its sites do not fit its survey")
        if self.survey and key(self.survey.plan.selection.target or "") != key(self.job.target):
            raise ValueError("its survey does not fit its job")
        if self.survey:
            self.survey.standardised()  # raises if its sds are impossible
        if self.sites_told and not self.finished:
            raise ValueError("it has both finished and not")
        return self


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], str(path), "checkpoint", CHECKPOINT_FORMAT)
        return Checkpoint.model_validate(current_checkpoint(stored))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else "it is cut short, or is no checkpoint"
        raise InputError(
            f"{path} is damaged ({problem}). Restore it from a backup, or start over with --overwrite and no --resume."
        ) from None
