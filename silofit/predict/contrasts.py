"""Tests of linear combinations of a model's coefficients, from its stored covariance."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.names import key, listing, suggestion
from silofit_common.results.estimates import Coefficient
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import term_of

Hypothesis = str | Mapping[str, float]


@dataclass(frozen=True)
class Contrast:
    """For one combination the statistic is t, or z where `df` is empty. For several it is F, or χ² with one `df`."""

    statistic: float
    df: list[int | float]
    p: float
    estimate: float | None = None  # this and the rest are for one combination
    se: float | None = None
    low: float | None = None
    high: float | None = None


def contrast(model: ModelFile, hypotheses: Sequence[Hypothesis], level: float) -> Contrast:
    estimates = model.estimates
    if not hypotheses or not 0 < level < 1:
        raise InputError('Give a hypothesis, such as "age = 0", and a level between 0 and 1.')
    names = estimates.names
    single: list[Hypothesis] = []
    for each in chain(*(given if isinstance(given, list | tuple) else [given] for given in hypotheses)):
        group = _group(model, each) if isinstance(each, str) and each not in names else None
        single += [{name: 1.0} for name in estimates.only(group).names] if group else [each]
    rows = np.array([_row(each, names) for each in single]).reshape(-1, len(names) + 1)
    for name, multiples in zip(names, rows.T, strict=False):
        if name in estimates.unsure and multiples.any():
            raise InputError(f"'{name}' has no standard error, so it cannot be tested.")
    combined = estimates.combined(rows[:, :-1])
    expected = -rows[:, -1]
    joint = combined.test(expected)
    if joint is None:
        raise InputError("These hypotheses cannot be tested together: one follows from the others, or is empty.")
    if len(rows) > 1:
        return Contrast(joint.statistic, joint.df, joint.p)
    estimate = float(combined.values[0])
    error = math.sqrt(combined.covariance[0, 0])
    line = Coefficient.of("", estimate, error, combined.each_df[combined.names[0]], level)
    return Contrast(float(estimate - expected[0]) / error, joint.df[1:], joint.p, estimate, error, line.low, line.high)


def _group(model: ModelFile, term: str) -> list[str] | None:
    """Return the coefficients of a whole term, such as factor(ward) or age:sex."""
    wanted = sorted(key(re.sub(r"^\s*(?:factor|C)\((.*)\)\s*$", r"\1", part)) for part in term.split(":"))
    own = [name for name, each in model.terms.items() if sorted(key(c) for c, _ in term_of(each).reads) == wanted]
    return model.coefficients_of(model.groups.get(term) or own)


def _row(hypothesis: Hypothesis, names: list[str]) -> Floats:
    """Return a weight for each coefficient, and then a constant. The hypothesis is that they add up to 0."""
    if not isinstance(hypothesis, str):
        for name in hypothesis.keys() - set(names):
            raise InputError(f"The model has no coefficient '{name}'.{suggestion(name, names)}")
        return np.array([*(hypothesis.get(name, 0.0) for name in names), 0.0], np.float64)
    # The names hold brackets and equals signs of their own, so they are found first, the longest before the others.
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    piece = re.compile(rf"\s*([-+]?)\s*(?:(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*\*?\s*)??(?:`?({known})`?)?\s*(?=[-+=]|$)")
    row = np.zeros(len(names) + 1)
    place = 0
    side = 1.0
    while place < len(hypothesis):
        if hypothesis[place] == "=" and side > 0:
            place = place + 1 + hypothesis.startswith("==", place)
            side = -1.0
        if not (found := piece.match(hypothesis, place)) or not (found[2] or found[3]):
            rest = hypothesis[place:].strip(" +-").split(" = ")[0]
            raise InputError(
                f"Cannot read '{rest}' as coefficients.{suggestion(rest, names)} There are {listing(names)}. A "
                "reference level has none."
            )
        row[names.index(found[3]) if found[3] else -1] += side * float(found[1] + (found[2] or "1"))
        place = found.end()
    return row
