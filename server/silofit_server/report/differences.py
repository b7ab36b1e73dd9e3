"""How the sites' own means differ."""

from typing import Any

from silofit_common.figures import number
from silofit_common.results.model import ModelFile

MOST_COMPARED_COLUMNS = 8


def differences(model: ModelFile) -> tuple[list[str], dict[str, list[dict[str, Any]]]]:
    """The sites' means in the columns where they differ most, shaded by their distance from the pooled mean."""
    pooled = {
        name: (term.mean, term.sd)
        for name, term in model.terms.items()
        if term.level is None and term.sd and not term.built
    }
    pooled = {model.target: (model.target_mean, model.target_sd or 1.0)} | pooled
    shared = {name: site.means for name, site in model.sites.items() if site.means}
    gaps = {
        column: {site: (means.get(column, mean) - mean) / sd for site, means in shared.items()}
        for column, (mean, sd) in pooled.items()
    }
    columns = sorted(gaps, key=lambda c: (c != model.target, -sum(g * g for g in gaps[c].values())))[
        :MOST_COMPARED_COLUMNS
    ]
    cells = {
        site: [
            {
                "value": number(means.get(c), 4),
                "high": gaps[c][site] > 0,
                "shade": round(min(abs(gaps[c][site]), 1.5) / 3, 2),
            }
            for c in columns
        ]
        for site, means in shared.items()
    }
    return columns, cells
