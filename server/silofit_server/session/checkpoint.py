"""checkpoint.json: all the state of a run."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, first_problem
from silofit_common.files import read_text
from silofit_common.job import Job
from silofit_common.maths.penalty import Penalty
from silofit_common.packet import Array
from silofit_common.results.model import versioned
from silofit_server.federation.courier import Traffic
from silofit_server.survey.survey import Survey

CHECKPOINT_FORMAT = 2


class Training(BaseModel):
    """All the state of a round-based strategy. The sites hold none."""

    plan: Plan
    l1: Array
    l2: Array
    curvature: float
    weights: Array
    delta: float
    mu: float
    round: int = 0
    entry: dict[str, Any] | None = None  # the last round's line of history, until its loss is known
    participation: dict[str, int] = {}
    first_loss: float | None = None
    last_loss: float | None = None
    best_loss: float | None = None
    rounds_since_best: int = 0
    falls: int = 0

    @cached_property
    def penalty(self) -> Penalty:
        return Penalty(self.l1, self.l2)


class Checkpoint(BaseModel):
    format: int = CHECKPOINT_FORMAT
    job: Job
    invited: list[str] = []
    roster: list[str] = []
    secure_reason: str | None = None
    smallest_group: int = 1
    survey: Survey | None = None
    training: Training | None = None
    exchanges: int = 0
    traffic: Traffic = {}
    notes: list[str] = []
    history_bytes: int = 0
    finished: bool = False
    sites_told: bool = False


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    stored = versioned(read_text(path), str(path), "checkpoint", CHECKPOINT_FORMAT)
    try:
        return Checkpoint.model_validate(_from_format_1(stored) if stored["format"] == 1 else stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({first_problem(error)}). Start over with --overwrite.") from None


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """There a term was a column with or without a level, and had no kind."""
    for holder in filter(None, (stored.get("survey"), stored.get("training"))):
        holder["plan"]["terms"] = [
            {"kind": "number", "column": term["column"]} if term["level"] is None else {"kind": "level"} | term
            for term in holder["plan"]["terms"]
        ]
    return stored | {"format": CHECKPOINT_FORMAT}
