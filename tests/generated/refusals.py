"""The refusals that are right. Each has a check that its reason is true of the draw, as far as that can be told.

A check takes the draw, and the facts that R found about it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from generated.models import STRATIFIED, WITH_A_BASELINE
from generated.studies import Draw

Facts = frozenset[str]
HEADINGS = ("The sites refuse this, so nothing has run", "The study cannot run as it is, so nothing has run")


@dataclass(frozen=True)
class Refusal:
    reason: str
    pattern: str  # of a line of the message
    is_true: Callable[[Draw, Facts], object]


def has_options_that_clash(draw: Draw, facts: Facts) -> bool:
    """Whether the docs rule out two of the draw's options together."""
    options, errors = draw.options, draw.options.get("errors")
    is_weighted, wants_means = (
        "propensity" in options,
        "exposure" in options and not {"subgroups", "bands"} & options.keys(),
    )
    clashes = (
        errors in ("hc1", "hc3") and draw.model in ("huber", "mae", "quantile"),
        draw.family == "multinomial" and (errors == "hc1" or any("offset" in term for term in draw.terms)),
        errors == "hc3" and draw.family in WITH_A_BASELINE,
        "cluster" in options and draw.model in ("huber", "mae"),
        draw.random and (errors or "cluster" in options or options.get("weights") == "sampled"),
        draw.random and "exposure" in options and draw.model != "mse",
        is_weighted and (draw.model in ("huber", "mae", "quantile") or "cbind" in draw.outcome),
        is_weighted and (errors == "classical" or (draw.model == "curves" and "start" in draw.outcome)),
        wants_means and draw.family in (*STRATIFIED, "ordinal", "quantile", "huber"),
        draw.family == "fine-gray" and errors == "classical",
        "exposure" in options and (draw.model == "mae" or (draw.model == "huber" and "weights" in options)),
        any(column in term for column in draw.strata for term in draw.terms),
    )
    return any(clashes)


def needs_more_memory(draw: Draw, facts: Facts) -> bool:
    by_column = draw.options.get("cluster", "site") != "site" or (draw.random and draw.random[1] != "site")
    is_robust = {"errors", "cluster", "propensity", "weights"} & draw.options.keys()
    needs_columns = draw.model == "curves" or draw.family == "fine-gray"
    needs_columns |= draw.family == "cox" and bool(is_robust or "bands" in draw.options)
    always = draw.random and draw.model != "mse"
    return bool(draw.stored_as and (always or (draw.limits_memory and (by_column or needs_columns))))


def has_a_competing_cause(draw: Draw, facts: Facts) -> bool:
    return "at" in draw.options and "relapse" in draw.outcome and "censored" not in draw.options


def may_have_split_follow_up(draw: Draw, facts: Facts) -> bool:
    if "at" not in draw.options or "start" not in draw.outcome or draw.options.get("cluster") == "patient":
        return False
    return any(set(rows.start) & set(rows.stop) for _, rows in draw.table.groupby("site"))


def may_be_blurred(draw: Draw, facts: Facts) -> bool:
    """R's facts count levels only up to 3, so this checks only that there is a cause for blur."""
    has_several = draw.other_analyses or "subgroups" in draw.options
    return draw.is_of_a_changed_table or bool(draw.guarded and has_several)


def rests_on_few_people(draw: Draw, facts: Facts) -> bool:
    has_effect_of_a_small_site = draw.random and "a small site" in facts
    return bool(draw.guarded and (facts & {"separated", "at the boundary"} or has_effect_of_a_small_site))


def has_a_level_with_few_events(draw: Draw, facts: Facts) -> bool:
    """R's facts do not count events by level, so this checks only that some level has a slope."""
    is_crossed = "subgroups" in draw.options or any(mark in term for term in draw.terms for mark in "*:/")
    return bool(draw.guarded and is_crossed and draw.family not in ("gaussian", "gamma", "ordinal"))


def found(*wanted: str) -> Callable[[Draw, Facts], bool]:
    """Return the check that R found one of these facts."""
    return lambda draw, facts: bool(facts & set(wanted))


def guarded_with(*wanted: str) -> Callable[[Draw, Facts], bool]:
    return lambda draw, facts: draw.guarded and bool(facts & set(wanted))


REFUSALS = (
    Refusal(
        "options that clash",
        r"cannot go with|needs? standard errors|makes the strata",
        has_options_that_clash,
    ),
    Refusal("too large for memory", r"needs the whole table in memory", needs_more_memory),
    Refusal(
        "only one site", r"need at least two sites|All rows are in one cluster|only one cluster", found("one site")
    ),
    Refusal("sites have different levels", r"may be coded in another way", found("sites have different levels")),
    Refusal(
        "a Cox term is constant within sites",
        r"compares people only (within a site|there)",
        found("a term is constant within strata"),
    ),
    Refusal("the fit is at the boundary", r"has no solution: its fitted", found("at the boundary")),
    Refusal(
        "separation", r"Separation in .* leaves no finite fit", lambda draw, facts: draw.random and "separated" in facts
    ),
    Refusal("a risk beside a competing cause", r"would count death as censored", has_a_competing_cause),
    Refusal("a risk of people who are not known", r"A risk is averaged over people", may_have_split_follow_up),
    Refusal("guards: MAE", r"by allow_full_batch_mae", lambda draw, facts: draw.guarded and draw.model == "mae"),
    Refusal("guards: a group is too small to blur", r"by blur: |^That analysis must be blurred", may_be_blurred),
    Refusal("guards: a rare level", r"has a rare level|has one value for all but a few", guarded_with("a rare level")),
    Refusal("guards: a level may be a name", r"by level names", guarded_with("a level is scarce everywhere")),
    Refusal("guards: a rare cell", r"has a cell with too few people", guarded_with("a rare cell")),
    Refusal(
        "guards: a small site",
        r"by min_rows(_per_term)? = \d+: too few|an effect or a cluster of its own",
        guarded_with("a small site"),
    ),
    Refusal("guards: few events", r"has too few events, or too few people without", guarded_with("few events")),
    Refusal("guards: few in a band", r"Use fewer --bands, or merge levels", guarded_with("few in a band")),
    Refusal("a period has no event", r"There is no event in the period", found("an empty period")),
    Refusal("no GEE", r"so GEE has no solution", found("separated")),
    Refusal("guards: a slope rests on few events", r"has a slope of its own", has_a_level_with_few_events),
    Refusal(
        "guards: few residuals are beyond δ",
        r"the residuals beyond δ are those of too few",
        lambda draw, facts: draw.guarded and draw.model == "huber" and "a small site" in facts,
    ),
    Refusal("guards: the fit rests on few people", r"weights rest on too few", rests_on_few_people),
    # The screening distorts leverage at random, so R cannot say whom it will find.
    Refusal("guards: leverage", r"by leverage: ", lambda draw, facts: draw.guarded),
)


def reason_for(line: str, draw: Draw, facts: Facts) -> str | None:
    """Return the listed reason that this line of a message gives, if it is true of the draw."""
    return next((each.reason for each in REFUSALS if re.search(each.pattern, line) and each.is_true(draw, facts)), None)


def lines_of(message: str) -> list[str]:
    """Return the lines of a refusal that give its reasons."""
    return [line.strip() for line in message.splitlines() if not line.startswith(HEADINGS)]
