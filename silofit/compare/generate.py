"""Generated sites whose true coefficients are known."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from silofit.compare import shifts
from silofit.compare.shards import Shards, site_label
from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.files import read_text
from silofit_common.names import as_number
from silofit_common.seeds import generator

MOST_CELLS = 10**8


def linear(
    sites: int,
    strengths: shifts.Strengths,
    seed: int = 0,
    rows: int = 2000,
    features: int = 5,
    noise: float = 1.0,
    outliers: float = 0.0,
) -> Shards:
    """Generate y = b + x·w + noise with standard normal x, dealt and shifted as a real table would be."""
    if rows * features > MOST_CELLS:
        raise InputError(f"--rows times --features is over the limit of {MOST_CELLS:,}.")
    random = generator(seed, "linear")
    intercept = random.normal()
    slopes = random.normal(size=features)
    x = random.normal(size=(rows, features))
    y = intercept + x @ slopes + noise * random.normal(size=rows)
    extra_intercepts, extra_slopes = shifts.concept_shift(x, y, sites, strengths.get("concept-shift", 0.0), seed)
    offsets = shifts.drift(x, sites, strengths.get("concept-drift", 0.0), seed)
    tables = []
    truths = []
    for site, own in enumerate(shifts.deal(x, y, sites, strengths, seed)):
        target = y[own] + extra_intercepts[site] + x[own] @ extra_slopes[site]
        tables.append(_table(x[own] + offsets[site], _spoil(target, outliers, float(y.std()), random)))
        own_slopes = slopes + extra_slopes[site]
        truths.append(_truth(intercept + extra_intercepts[site] - offsets[site] @ own_slopes, own_slopes))
    return Shards(
        "y", tables, _truth(intercept, slopes) | {"sites": {site_label(i, sites): t for i, t in enumerate(truths)}}
    )


def synthetic(
    alpha: float,
    beta: float,
    seed: int = 0,
    sites: int = 30,
    features: int = 60,
    noise: float = 1.0,
    outliers: float = 0.0,
    classes: int | None = None,
) -> Shards:
    """Generate synthetic(α, β) of Li et al. (2020). With classes, y = argmax(W·x + b), and else y = b + x·w + noise.

    At site k, w and b are N(u_k, 1) with u_k ~ N(0, α), and x is N(v_k, diag(j^-1.2)) with v_k ~ N(B_k, 1) and
    B_k ~ N(0, β). α and β are standard deviations. Even synthetic(0, 0) gives each site its own model.
    """
    random = generator(seed, "synthetic")
    tables = []
    truths = {}
    for site, rows in enumerate(random.lognormal(4, 2, sites).astype(int) + 50):
        coefficients = random.normal(alpha * random.normal(), 1, (features + 1, classes) if classes else features + 1)
        centre = random.normal(beta * random.normal(), 1, features)
        x = centre + random.normal(size=(rows, features)) * np.arange(1, features + 1) ** -0.6
        y = coefficients[0] + x @ coefficients[1:]
        if classes:
            tables.append(_table(x, y.argmax(axis=1)))
            continue
        y += noise * random.normal(size=rows)
        tables.append(_table(x, _spoil(y, outliers, float(y.std()), random)))
        truths[site_label(site, sites)] = _truth(coefficients[0], coefficients[1:])
    return Shards("y", tables, {"sites": truths} if truths else None)


def parse_alpha_beta(text: str) -> tuple[float, float]:
    match [as_number(part) for part in text.split(",")]:
        case [float(alpha), float(beta)] if 0 <= alpha <= 100 and 0 <= beta <= 100:
            return alpha, beta
    raise InputError(f"--synthetic takes two numbers from 0 to 100, such as 0.5,0.5, not '{text}'.")


def _spoil(target: Floats, share: float, sd: float, random: np.random.Generator) -> Floats:
    """Make this share of the targets gross errors: 10 to 20 sd too high."""
    return np.asarray(target + (random.random(len(target)) < share) * random.uniform(10, 20, len(target)) * sd)


def _table(x: Floats, y: Floats) -> dict[str, Any]:
    return {f"x{index + 1}": column for index, column in enumerate(x.T)} | {"y": y}


def _truth(intercept: float, slopes: Floats) -> dict[str, Any]:
    return {
        "intercept": float(intercept),
        "coefficients": {f"x{i + 1}": slope for i, slope in enumerate(slopes.tolist())},
    }


def read_truth(path: Path) -> dict[str, float] | None:
    """Return the slopes that all the sites share. Under synthetic(α, β) there are none."""
    try:
        slopes = json.loads(read_text(path)).get("coefficients")
        return None if slopes is None else {name: float(slope) for name, slope in slopes.items()}
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{path} is not a truth.json from `silofit partition`.") from None
