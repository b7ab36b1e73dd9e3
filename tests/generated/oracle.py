"""Asks R for the right figures of a draw. One R process answers all the draws of a batch."""

import json
import math
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from generated.figures import Figures, Name, plain_name
from generated.models import link_of, options_that_choose
from generated.studies import PROPENSITY, Draw
from silofit_common.results.curves import Curves
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result

SCRIPTS = Path(__file__).parent / "r"
PACKAGES = ("geepack", "jsonlite", "lme4", "MASS", "quantreg", "sandwich", "statmod", "survival")


@dataclass(frozen=True)
class Answer:
    figures: Figures  # None is for a figure that must not be given, such as the error of a separated term
    ranges: dict[Name, tuple[float, float]]  # for figures that the docs call approximate
    facts: frozenset[str]  # what R found true of the draw, such as "separated"
    no_fit: str | None  # why R has no fit to compare with
    error: str | None  # of the R scripts


def why_r_cannot_run() -> str | None:
    if not shutil.which("Rscript"):
        return "R is not installed"
    check = " && ".join(f"nzchar(system.file(package = '{each}'))" for each in PACKAGES)
    done = subprocess.run(["Rscript", "-e", f"quit(status = !({check}))"], check=False)
    return f"R lacks one of {', '.join(PACKAGES)}" if done.returncode else None


class Oracle:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            ["Rscript", "serve.R"], cwd=SCRIPTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.models: list[str] = self._read()  # those that it can fit

    def answer(self, draw: Draw, result: Result | None) -> Answer:
        print(json.dumps(request_for(draw, result)), file=self.process.stdin, flush=True)
        reply = self._read()
        return Answer(
            figures={plain_name(name.split("\t")): value for name, value in dict(reply["figures"]).items()},
            ranges={plain_name(name.split("\t")): ends_of(*ends) for name, ends in dict(reply["ranges"]).items()},
            facts=frozenset(reply["facts"]),
            no_fit=reply.get("no_fit"),
            error=reply.get("error"),
        )

    def close(self) -> None:
        self.process.communicate()

    def _read(self):
        return json.loads(self.process.stdout.readline())


def ends_of(low: float | None, high: float | None) -> tuple[float, float]:
    """R sends an infinite end as null."""
    return math.inf if low is None else low, math.inf if high is None else high


def request_for(draw: Draw, result: Result | None) -> dict:
    table = draw.table.astype(object).where(draw.table.notna(), None)
    return {
        "table": table.to_dict("list"),
        "model": draw.model,
        "family": draw.family,
        "link": link_of(draw.model),
        "outcome": draw.outcome,
        "terms": draw.terms,
        "strata": draw.strata,
        "random": draw.random,
        "options": options_that_choose(draw.model) | draw.options,
        "propensity": next((each["formula"] for each in draw.other_analyses if each["name"] == PROPENSITY), None),
        "guarded": draw.guarded,
        "blurred": draw.is_of_a_changed_table,
        "repeated": draw.repeated,
        "streamed": bool(draw.stored_as),
        "stored": choices_in(result) if result else {},
    }


def choices_in(result: Result) -> dict:
    """Return what the docs leave to the product, and R must therefore be told."""
    if isinstance(result, RateTable):
        return {}
    if isinstance(result, Curves):
        return {"times": {curve.group: [point.time for point in curve.points] for curve in result.curves}}
    return {
        "scale": result.delta,
        "knots": getattr(result, "baseline_knots", None),
        "singular": result.random_effects and result.random_effects.singular,
        "estimates": {plain_name(("", term))[1]: value for term, value in result.values.items()},
    }
