"""The kinds of shift between sites. Three choose which rows a site gets, and two change values."""

from collections.abc import Iterable, Mapping

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.errors import InputError
from silofit_common.names import as_number, suggestion
from silofit_common.seeds import generator

KINDS = ("none", "covariate", "prior", "concept-drift", "concept-shift", "size")
TARGET_BINS = 10
FEWEST_ROWS = 10
Strengths = Mapping[str, float]


def parse_shifts(shifts: Iterable[str]) -> dict[str, float]:
    strengths = {}
    for shift in shifts:
        kind, _, text = shift.lower().partition(":")
        if kind not in KINDS:
            raise InputError(f"There is no shift '{kind}'.{suggestion(kind, KINDS)} The kinds are {', '.join(KINDS)}.")
        if (strength := as_number(text or "1")) is None or not 0 <= strength <= 100:
            raise InputError(f"The strength in --shift {shift} should be a number from 0 to 100.")
        if kind != "none" and strength:
            strengths[kind] = strength
    return strengths


def standardised(values: Floats) -> Floats:
    # With 0 for missing and constant values.
    present = np.ma.masked_invalid(values)
    return np.asarray(((present - present.mean(axis=0)) / present.std(axis=0)).filled(0.0))


def deal(features: Floats, target: Floats, sites: int, strengths: Strengths, seed: int) -> list[Ints]:
    """Return the rows of each site. In turn, each draws its rows from those left, by its own taste.

    Under covariate shift the taste depends on the features only, so P(y | x) stays. Under prior shift it depends on the
    target only, so P(x | y) stays.
    """
    rows = len(target)
    random = generator(seed, "deal")
    if rows < sites:
        raise InputError(f"{rows} rows cannot make {sites} sites.")
    min_count = min(FEWEST_ROWS, rows // sites)
    shares = np.exp(strengths.get("size", 0.0) * random.normal(size=sites))
    sizes = min_count + np.diff(np.rint(np.cumsum([0, *shares]) / shares.sum() * (rows - min_count * sites))).astype(
        int
    )
    z = standardised(features)
    bins = np.searchsorted(np.nanquantile(target, np.arange(1, TARGET_BINS) / TARGET_BINS), target)
    left = np.arange(rows)
    dealt = []
    for size in sizes:
        direction = random.normal(size=z.shape[1])
        taste = strengths.get("covariate", 0.0) * (z @ direction)[left] / (np.linalg.norm(direction) or 1.0)
        if "prior" in strengths:
            taste += np.log(random.dirichlet(np.full(TARGET_BINS, 1 / strengths["prior"])) + 1e-300)[bins[left]]
        order = np.argsort(-(taste + random.gumbel(size=len(left))))
        dealt.append(np.sort(left[order[:size]]))
        left = left[order[size:]]
    return dealt


def drift(features: Floats, sites: int, strength: float, seed: int) -> Floats:
    """Return each site's offset for each feature, as if its instruments read differently. The target stays."""
    return np.asarray(strength * _sd(features) * generator(seed, "drift").normal(size=(sites, features.shape[1])))


def concept_shift(features: Floats, target: Floats, sites: int, strength: float, seed: int) -> tuple[Floats, Floats]:
    """Return what each site adds to the intercept and to the slopes. The features stay.

    At strength 1 the addition is about half the target's sd.
    """
    width = features.shape[1]
    sd = _sd(features)
    changes = (
        strength * _sd(target) / 2 * generator(seed, "concept").normal(size=(sites, width + 1)) / (width + 1) ** 0.5
    )
    slopes = np.divide(changes[:, 1:], sd, out=np.zeros((sites, width)), where=sd > 0)
    return changes[:, 0] - slopes @ np.ma.masked_invalid(features).mean(axis=0).filled(0.0), slopes


def _sd(values: Floats) -> Floats:
    return np.asarray(np.ma.filled(np.ma.masked_invalid(values).std(axis=0), 0.0))
