"""Changes to a draw that must not matter. Each returns None for a draw to which it does not apply."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from generated.chance import Chance
from generated.figures import Figures, Name, plain_name
from generated.models import CURVES, STRATIFIED, TIMED
from generated.studies import Draw
from generated.tables import SITES, split_at

IN_THE_DATAS_UNITS = ("estimate", "error", "low", "high")
# The new names are in the same order as the old, so that the reference levels stay.
NEW_LEVELS = {
    "control": "Best care",
    "new": "Drug 2, 50 mg",
    "medical": "A/B ward",
    "surgical": "Chirurgie générale",
    "trauma": "Notfall (Ost)",
    "female": "F",
    "male": "M",
}


@dataclass(frozen=True)
class Changed:
    draw: Draw
    expect: Callable[[Figures], Figures] = dict  # from the figures before the change, those that it must give


def reorder_rows(chance: Chance, draw: Draw) -> Changed:
    return Changed(replace(draw, table=draw.table.iloc[chance.permutation(len(draw.table))]))


def reorder_sites(chance: Chance, draw: Draw) -> Changed:
    """Sites may be taken in the order of their names, so this swaps the names around."""
    names = dict(zip(SITES, reversed(SITES), strict=True))
    table = draw.table.assign(site=draw.table.site.map(names)).sort_values("site", kind="stable", ascending=False)
    intercepts = {f"(intercept{old})": f"(intercept{new})" for old, new in names.items()}

    def expect(figures: Figures) -> Figures:
        return {tuple(intercepts.get(part, part) for part in name): value for name, value in figures.items()}

    return Changed(replace(draw, table=table), expect)


def move_people(chance: Chance, draw: Draw) -> Changed | None:
    """Deal the people anew to the sites, if the model does not know their sites."""
    groups = draw.options.get("cluster"), draw.random and draw.random[1]
    if draw.family in STRATIFIED or draw.options.get("site_effects") or {"site", "ward"} & set(groups):
        return None
    person = draw.table.groupby(["site", "patient"]).ngroup()
    sites = chance.choice(SITES[: chance.integers(1, 5)], person.max() + 1)
    moved = replace(draw, table=draw.table.assign(site=sites[person], patient=person))
    return Changed(moved, without(lambda name: "log-rank" in name))  # that test is stratified by site


def split_follow_up(chance: Chance, draw: Draw) -> Changed | None:
    """Split each person's follow-up into rows, unless something in the study is by row and not by person."""
    options = draw.options
    is_robust = options.get("errors") == "hc1" or options.get("weights") == "sampled"
    is_by_row = {"propensity", "l2"} & options.keys() or (is_robust and "cluster" not in options)
    if (
        draw.family not in TIMED
        or draw.family == "fine-gray"
        or is_by_row
        or re.search(r"scale\(|poly\(age", draw.formula)
    ):
        return None
    table = draw.table if "start" in draw.outcome else draw.table.assign(start=0.0)
    table = split_at(table, sorted(chance.some_of([20.0, 50.0, 75.5, 100.0, 200.0], 2)))
    split = replace(draw, table=table, repeated=True, outcome=draw.outcome.replace("(stop", "(start, stop"))
    return Changed(split, without(lambda name: name == ("rows",) or "fine-gray" in name))


def rescale_a_feature(chance: Chance, draw: Draw) -> Changed | None:
    depends_on_the_unit = "l2" in draw.options or "I(pressure > 130)" in draw.options.get("subgroups", ())
    if "pressure" not in draw.formula or depends_on_the_unit:
        return None
    factor = chance.one_of(1e-6, 0.1333, 1e6)

    def expect(figures: Figures) -> Figures:
        found = scaled(figures, 1 / factor, lambda name: name[0] in IN_THE_DATAS_UNITS and "pressure" in name[-1])
        return without(lambda name: name == ("criterion",))(found)  # REML's depends on the units

    return Changed(replace(draw, table=draw.table.assign(pressure=draw.table.pressure * factor)), expect)


def rescale_time(chance: Chance, draw: Draw) -> Changed | None:
    if draw.family not in TIMED:
        return None
    factor = chance.one_of(1 / 365.25, 1 / 7, 86400.0)
    table = draw.table.assign(start=draw.table.start * factor, stop=draw.table.stop * factor)
    in_time = "at", "times", "bands", "per"
    times = {key: (np.array(draw.options[key]) * factor).tolist() for key in in_time if key in draw.options}

    def expect(figures: Figures) -> Figures:
        found = scaled(figures, factor, lambda name: name[0] in ("time", "person_time") or "restrictedmean" in name)
        is_a_density = draw.family == "flexible"
        return without(lambda name: is_a_point(name) or (is_a_density and name == ("log_likelihood",)))(found)

    return Changed(replace(draw, table=table).with_options(**times), expect)


def is_a_point(name: Name) -> bool:
    """A curve's points may include round times, which depend on the unit."""
    return any(part.startswith("point") for part in name)


def rescale_the_outcome(chance: Chance, draw: Draw) -> Changed | None:
    """Change the unit of an outcome whose link is the identity."""
    is_an_amount = draw.model in ("mse", "huber", "mae", "quantile", "gamma-identity") and draw.outcome == "y"
    if not is_an_amount or "offset" in draw.formula:
        return None
    factor = chance.one_of(1e-5, 2.54, 1e7)
    delta = {"delta": draw.options["delta"] * factor} if "delta" in draw.options else {}
    kinds = (*IN_THE_DATAS_UNITS, "delta", "sd", "rmse", "mae", *(["sigma"] if draw.family != "gamma" else []))

    def expect(figures: Figures) -> Figures:
        found = scaled(figures, factor, lambda name: name[0] in kinds and "ratio" not in name)
        found = scaled(found, factor**2, lambda name: name == ("scale",))
        return without(lambda name: name[0] in ("aic", "criterion"))(found)

    return Changed(replace(draw, table=draw.table.assign(y=draw.table.y * factor)).with_options(**delta), expect)


def rename_levels(chance: Chance, draw: Draw) -> Changed:
    table = draw.table.replace(dict.fromkeys(("arm", "ward", "sex"), NEW_LEVELS))
    others = tuple(with_new_levels(each) for each in draw.other_analyses)
    _, *old = plain_name(["", *NEW_LEVELS])
    _, *new = plain_name(["", *NEW_LEVELS.values()])

    def renamed(part: str) -> str:
        return re.sub(rf"({'|'.join(old)})(?=$|:)", lambda found: new[old.index(found[1])], part)

    def expect(figures: Figures) -> Figures:
        return {plain_name([kind, *map(renamed, parts)]): value for (kind, *parts), value in figures.items()}

    return Changed(replace(draw, table=table, options=with_new_levels(draw.options), other_analyses=others), expect)


def with_new_levels(value):
    """Return options in which every level has its new name."""
    if isinstance(value, dict):
        return {key: with_new_levels(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_new_levels(each) for each in value]
    if isinstance(value, str):
        return re.sub(rf"\b({'|'.join(NEW_LEVELS)})\b", lambda found: NEW_LEVELS[found[1]], value)
    return value


def add_an_analysis(chance: Chance, draw: Draw) -> Changed:
    other = chance.one_of(
        {"formula": "unrelated ~ age + bmi + ward", "reference": ["ward=trauma"]},
        {"formula": "unrelated ~ factor(smoker)", "where": "admitted > 2015", "loss": "huber"},
        {"formula": "smoker ~ unrelated + stage", "family": "binomial", "categorical": ["stage"]},
        {"describe": ["unrelated", "sex"], "by": "arm"},
    )
    return Changed(replace(draw, other_analyses=({"name": "unrelated"} | other, *draw.other_analyses)))


def scaled(figures: Figures, factor: float, applies: Callable[[Name], bool]) -> Figures:
    return {name: value and value * factor if applies(name) else value for name, value in figures.items()}


def without(may_change: Callable[[Name], bool]) -> Callable[[Figures], Figures]:
    return lambda figures: {name: value for name, value in figures.items() if not may_change(name)}


CHANGES = (
    reorder_rows,
    reorder_sites,
    move_people,
    split_follow_up,
    rescale_a_feature,
    rescale_time,
    rescale_the_outcome,
    rename_levels,
    add_an_analysis,
)


def draw_change(draw: Draw) -> tuple[Callable, Changed]:
    """Return one of the changes that apply to the draw, with what it makes of it. Those that seldom apply go first."""
    chance = Chance(draw.seed, 1)
    seldom = [split_follow_up, rescale_time, rescale_the_outcome, rescale_a_feature] if chance.happens(0.4) else []
    for change in [*chance.some_of(seldom, len(seldom)), *chance.some_of(CHANGES, len(CHANGES))]:
        if changed := change(chance, draw):
            return change, changed
    raise AssertionError("reordering the rows always applies")


def is_grouped_by_guards(draw: Draw) -> bool:
    """Whether the guards make its figures approximate, in a way that depends on which rows a site has."""
    return draw.model in (CURVES, "quantile") or (draw.model == "huber" and "delta" not in draw.options)
