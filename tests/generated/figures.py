"""Lists the figures that a result prints. Each has a name: its kind, and then what it is a figure of."""

import re
from collections.abc import Iterator

from silofit_common.results.curves import Curves
from silofit_common.results.estimates import JointTest
from silofit_common.results.model import ModelFile
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result
from silofit_server.report.effects import effects_exhibit

HEADINGS = {"estimate": "estimate", "error": "std.error", "low": "conf.low", "high": "conf.high"}
Name = tuple[str, ...]
Figures = dict[Name, float | None]
Listed = Iterator[tuple[Name, float | None]]


def figures_of(result: Result) -> Figures:
    listed = {Curves: curve_figures, RateTable: rate_figures}.get(type(result), model_figures)(result)
    return {plain_name(name): value for name, value in [*listed, *balance_figures(result)]}


def plain_name(name) -> Name:
    """Return a name that R's spelling and ours share, such as ("estimate", "armnew:stage2")."""
    kind, *parts = name
    bare = (re.sub(r"factor\((\w+)\)", r"\1", re.sub(r"[ =]", "", part.lower())) for part in parts)
    return kind, *(":".join(sorted(part.split(":"))) for part in bare)


def model_figures(model: ModelFile) -> Listed:
    yield ("rows",), model.rows
    for line in model.coefficient_lines():
        for kind in (*HEADINGS, "p"):
            yield (kind, "coefficient", line.term), getattr(line, kind)
    for term, test in model.tests.items():
        yield from wald_figures(test, "joint", term)
    for variable, levels in model.level_counts.items():
        for level, (rows, events) in levels.items():
            yield ("people", variable, level), model.level_people.get(variable, {}).get(level, rows)
            yield ("events", variable, level), events
    for section in (fit_figures, baseline_figures, random_figures, effect_figures, subgroup_figures, further_figures):
        yield from section(model)


def wald_figures(test: JointTest | None, *name: str) -> Listed:
    if test:
        yield ("statistic", *name), test.statistic
        yield ("df", *name), test.df[0]
        yield ("p", *name), test.p


def fit_figures(model: ModelFile) -> Listed:
    for kind in ("deviance", "null_deviance", "aic", "dispersion", "auc"):
        yield (kind,), getattr(model.glm or model, kind, None)
    for kind in ("rmse", "mae"):
        yield (kind,), getattr(model.metrics, kind, None)
    for kind in ("sigma", "r2", "adjusted_r2"):
        yield (kind,), getattr(model.inference, kind, None)
    yield ("statistic", "overall"), model.inference and model.inference.overall and model.inference.overall.f
    yield ("delta",), model.delta
    for name, value in model.extra_parameters.items():
        yield ("estimate", name), value
        yield ("error", name), model.extra_errors[name]


def baseline_figures(model: ModelFile) -> Listed:
    for kind in ("log_likelihood", "events", "person_time", "concordance", "concordance_error"):
        yield (kind,), getattr(model, kind, None)
    for term, test in getattr(model, "proportional_hazards", {}).items():
        yield ("proportional_hazards", term), test.statistic
        yield ("proportional_hazards", "(all)"), test.statistic  # the last is of all the terms, even if there is one
    for place, name in enumerate(getattr(model, "thresholds", {}), 1):
        yield ("estimate", "threshold", str(place)), model.thresholds[name]
        yield ("error", "threshold", str(place)), model.threshold_errors.get(name)
    for place, knot in enumerate(getattr(model, "baseline_knots", []), 1):
        yield ("time", "knot", str(place)), knot


def random_figures(model: ModelFile) -> Listed:
    if random := model.random_effects:
        yield ("criterion",), random.criterion
        yield ("groups",), random.groups
        yield ("sd", "residual"), random.residual_sd
        for term, sd in random.sd.items():
            yield ("sd", term), sd


def effect_figures(model: ModelFile) -> Listed:
    """List the lines of effects.csv: the mean at each level, and then each difference and ratio."""
    if not model.effects:
        return
    levels = list(model.effects.means)
    headings, *lines = effects_exhibit("", model, model.effects).sheets["effects.csv"]
    for place, line in enumerate(lines):
        contrast, _, level = line[0].partition(" ")
        name = ("mean", levels[place]) if place < len(levels) else (contrast, level or levels[1])
        for kind, heading in HEADINGS.items():
            yield (kind, *name), line[headings.index(heading)]


def subgroup_figures(model: ModelFile) -> Listed:
    for subgroups in model.subgroups:
        yield from wald_figures(subgroups.interaction, "interaction", subgroups.variable)
        for effect in subgroups.effects:
            name = "subgroup", subgroups.variable, effect.level
            yield ("people", *name), effect.people or effect.rows
            yield ("events", *name), effect.events
            yield ("estimate", *name, effect.exposure), effect.estimate
            yield ("error", *name, effect.exposure), effect.error


def further_figures(model: ModelFile) -> Listed:
    if model.gee:
        yield ("correlation",), model.gee.correlation
        yield ("scale",), model.gee.scale
    for term, (estimate, error, _) in model.univariable.estimates.items() if model.univariable else ():
        yield ("estimate", "alone", term), estimate
        yield ("error", "alone", term), error
    if model.periods:
        yield from wald_figures(model.periods.differ, "periods")
        for place, effect in enumerate(model.periods.effects, 1):
            yield ("estimate", "period", str(place)), effect.estimate
            yield ("error", "period", str(place)), effect.error
    for test in getattr(model, "proportional_odds", {}).values():
        yield ("statistic", "proportional odds"), test.statistic  # the last is of all the terms


def rate_figures(result: RateTable) -> Listed:
    yield ("rows",), result.rows
    starts = sorted({0.0, *result.options.bands})
    for rate in result.rates:
        name = rate.group, "total" if rate.start is None else str(starts.index(rate.start) + 1)
        yield ("events", "rate", *name), rate.events
        yield ("person_time", *name), rate.person_time
        for kind in ("estimate", "low", "high"):
            yield (kind, "rate", *name), getattr(rate, kind)


def balance_figures(result: Result) -> Listed:
    if balance := result.balance:
        for group, size in zip(("untreated", "treated"), balance.effective_rows, strict=True):
            yield ("effective_size", group), size
        for term, (before, after) in balance.differences.items():
            yield ("imbalance", term, "before"), before
            yield ("imbalance", term, "after"), after


def curve_figures(result: Curves) -> Listed:
    yield ("rows",), result.rows
    yield ("events",), result.events
    yield ("person_time",), result.person_time
    yield ("time", "follow-up"), result.median_follow_up
    for cause, test in result.log_rank.items():
        yield from wald_figures(test, "log-rank", cause if result.are_competing else "event")
    for cause, test in result.fine_gray.items():
        yield from wald_figures(test, "fine-gray", cause)
    for curve in result.curves:
        for place, (_, mean, error) in enumerate(curve.restricted_means, 1):
            yield ("estimate", "restricted mean", curve.group, str(place)), mean
            yield ("error", "restricted mean", curve.group, str(place)), error
        name = curve.group, curve.cause or "event"
        for part, time in zip(("median", "median's low", "median's high"), curve.median, strict=True):
            yield ("time", *name, part), time
        asked = {f"at {place}": curve.at(time) for place, time in enumerate(result.options.times or (), 1)}
        points = {f"point {place}": point for place, point in enumerate(curve.points, 1)}
        at_risk = {point.time: count for point, count in zip(curve.points, curve.n_risk, strict=True)}
        for place, point in (points | asked).items():
            if point:
                yield ("time", *name, place), point.time
                yield ("at_risk", *name, place), at_risk[point.time]
                for part in ("estimate", "low", "high"):
                    yield ("share", *name, place, part), getattr(point, part)
