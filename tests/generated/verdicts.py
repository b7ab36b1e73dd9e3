"""Judges a draw: against R, and against itself after a change that must not matter."""

import traceback
from dataclasses import dataclass, replace
from functools import wraps

from generated.changes import Changed, is_grouped_by_guards
from generated.comparing import (
    BLURRED_ERRORS,
    EVENED_ERRORS,
    differences_after_a_change,
    differences_from_r,
    differences_when_blurred,
)
from generated.figures import figures_of
from generated.oracle import Answer, Oracle
from generated.refusals import Facts, lines_of, reason_for
from generated.running import result_or_refusal
from generated.studies import Draw
from silofit_common.design.blur import EVENED
from silofit_common.errors import SilofitError
from silofit_common.results.result import Result
from silofit_server.report.paper import counts_rows

AGREED, REFUSED, UNCHECKED, WRONG, TRACEBACK = "agreed", "refused", "unchecked", "wrong", "traceback"
MOST_LINES = 8


@dataclass(frozen=True)
class Verdict:
    kind: str  # UNCHECKED is for a result where R itself has no fit
    draw: Draw
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.kind in (WRONG, TRACEBACK)

    def __str__(self) -> str:
        return f"Seed {self.draw.seed}: {self.kind}. {self.draw}\n{self.detail}"


def outcome_of(draw: Draw) -> Result | Exception:
    """Return the draw's result, its refusal, or the exception that a user would see as a traceback."""
    try:
        return result_or_refusal(draw)
    except Exception as error:
        return error


def going_on_after_a_traceback(judge):
    """Turn an exception into a verdict, so that one draw does not end a long run."""

    @wraps(judge)
    def judged(draw: Draw, *arguments) -> Verdict:
        try:
            return judge(draw, *arguments)
        except Exception as error:
            return of_traceback(draw, error)

    return judged


@going_on_after_a_traceback
def against_r(draw: Draw, outcome: Result | Exception, oracle: Oracle) -> Verdict:
    if isinstance(outcome, SilofitError):
        return of_refusal(draw, str(outcome), oracle.answer(draw, None).facts)
    if isinstance(outcome, Exception):
        return of_traceback(draw, outcome)
    answer = oracle.answer(draw, outcome)
    if answer.error:
        return Verdict(WRONG, draw, f"The product gave a result, and R an error: {answer.error}")
    verdict = of_differences(draw, differences_of(draw, outcome, answer))
    return Verdict(UNCHECKED, draw, answer.no_fit) if answer.no_fit and not verdict.is_failure else verdict


@going_on_after_a_traceback
def after_a_change(draw: Draw, outcome: Result | Exception, changed: Changed) -> Verdict:
    """Compare the outcomes before and after. The guards may refuse either, since they depend on who is where."""
    if draw.guarded and (is_grouped_by_guards(draw) or draw.is_of_a_changed_table or is_approximate(outcome)):
        draw, changed = replace(draw, guarded=False), replace(changed, draw=replace(changed.draw, guarded=False))
        outcome = outcome_of(draw)
    if isinstance(outcome, SilofitError):
        return Verdict(REFUSED, draw, "before the change")
    if isinstance(outcome, Exception):
        return of_traceback(draw, outcome)
    after = outcome_of(changed.draw)
    if isinstance(after, SilofitError):
        if changed.draw.stored_as and "A site that reads its table in parts cannot tell people apart" in str(after):
            return Verdict(REFUSED, draw, "people who are split over the parts of a table")
        is_by_guards = draw.guarded and all(
            "refused, by " in line or "must be blurred" in line for line in lines_of(str(after))
        )
        return Verdict(REFUSED, draw, "by the guards") if is_by_guards else Verdict(WRONG, changed.draw, str(after))
    if isinstance(after, Exception):
        return of_traceback(changed.draw, after)
    if is_approximate(after):
        return Verdict(REFUSED, draw, "approximate after the change")
    expected = changed.expect(figures_of(outcome))
    if counts_rows(after) and after.rows != outcome.rows:  # its tables then say "Rows" in place of N
        expected = {
            name: value for name, value in expected.items() if name[0] != "people" and (name[0] != "events" or value)
        }
    return of_differences(draw, differences_after_a_change(draw, figures_of(after), expected))


def is_approximate(outcome: Result | Exception) -> bool:
    return isinstance(outcome, Result) and bool(outcome.approximations or is_evened(outcome))


def is_evened(result: Result) -> bool:
    return EVENED in result.notes


def differences_of(draw: Draw, result: Result, answer: Answer) -> list[str]:
    """Compare within the tolerance of what the result says of itself."""
    figures = figures_of(result)
    if draw.is_of_a_changed_table and not result.blurred:
        return ["The table has changed, and the result is not blurred."]
    if is_evened(result):
        return differences_when_blurred(draw, figures, answer, EVENED_ERRORS)
    if result.blurred:
        return differences_when_blurred(draw, figures, answer, BLURRED_ERRORS)
    return differences_from_r(draw, figures, answer, has_rough_errors=bool(result.approximations))


def of_refusal(draw: Draw, message: str, facts: Facts) -> Verdict:
    reasons = {line: reason_for(line, draw, facts) for line in lines_of(message)}
    if wrong := [line for line, reason in reasons.items() if not reason]:
        return Verdict(WRONG, draw, f"This refusal is not listed, or not true: {wrong[0]}\nR found: {sorted(facts)}")
    return Verdict(REFUSED, draw, next(iter(reasons.values())))


def of_traceback(draw: Draw, error: Exception) -> Verdict:
    return Verdict(TRACEBACK, draw, "".join(traceback.format_exception(error, limit=-4)))


def of_differences(draw: Draw, lines: list[str]) -> Verdict:
    if not lines:
        return Verdict(AGREED, draw)
    return Verdict(WRONG, draw, "\n".join([f"{len(lines)} figures differ.", *sorted(lines)[:MOST_LINES]]))
