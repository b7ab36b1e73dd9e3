"""Tuning a shared model to one site. It all happens on that site's machine."""

from pathlib import Path
from typing import Any

import numpy as np

from silofit.models import prediction
from silofit.models.model import Model
from silofit_client.design.rows import usable_column
from silofit_client.tables.reading import Source
from silofit_common.console import Say, stay_quiet
from silofit_common.errors import InputError
from silofit_common.maths.shrinkage import blend, shrinkage_path
from silofit_common.protocol.request import local_faults
from silofit_common.results.metrics import error_sums, metrics_from
from silofit_common.results.model import Metrics, ModelFile, SiteRecord

FEWEST_ROWS = 3


def adapt(model: ModelFile | Path | str, data: Any, site: str | None = None, say: Say = stay_quiet) -> Model:
    """Least squares on the site's rows, shrunk toward the shared model as far as leave-one-out validation advises."""
    shared = model if isinstance(model, ModelFile) else ModelFile.load(model)
    if shared.joined:
        raise InputError(f"adapt takes a horizontal model, and this one is {shared.mode}.")
    if shared.link != "identity":
        raise InputError(f"adapt fits least squares, so it cannot take a model with the {shared.link} link.")
    source = data if isinstance(data, Source) else Source(data)
    table = prediction.read_for(shared, source)
    with local_faults(table.origin):
        target = usable_column(table, table[shared.target].name, categorical=False).numbers
    terms = prediction.terms_of(shared, table, say)
    residuals = target - prediction.predict(shared, terms, site)
    usable = ~np.isnan(residuals)
    if (rows := int(usable.sum())) < FEWEST_ROWS:
        raise InputError(f"{table.origin} has {rows} usable rows, and adapt needs at least {FEWEST_ROWS}.")
    terms, target, residuals = terms[usable], target[usable], residuals[usable]

    # The change is measured on the shared scaler, and the intercept's change is shrunk like the others.
    intercept = not shared.job.get("no_intercept")
    means, sds = np.array([(term.mean, term.sd) for term in shared.terms.values()]).reshape(-1, 2).T
    centre = means * intercept
    scale = np.hypot(sds, means - centre)
    design = np.column_stack([np.full(rows, float(intercept)), (terms - centre) / scale])
    best, _ = blend(shrinkage_path(design, residuals, np.zeros(design.shape[1]), intercept=False), rows)
    change = best.weights[1:] / scale

    name = site or source.stem or "site"
    fitted = metrics_from(error_sums(residuals - design @ best.weights, target - target.mean()))
    note = (
        f"Adapted to '{name}' with shrinkage {best.strength / rows:.3g}. Leave-one-out RMSE there is "
        f"{best.error**0.5:.4g}, "
        f"against {np.mean(residuals**2) ** 0.5:.4g} for the shared model."
    )
    say(note)
    kept = shared.model_dump(
        include={
            "target",
            "job",
            "terms",
            "levels",
            "reference_levels",
            "target_mean",
            "target_sd",
            "id_column",
            "labels",
        }
    )
    kept["job"] |= {"loss": "mse", "l1": 0.0, "l2": 0.0}
    return Model(
        **kept,
        intercept=prediction.intercept_for(shared, site) + best.weights[0] - float(change @ centre),
        coefficients={
            term: slope + each for (term, slope), each in zip(shared.coefficients.items(), change, strict=True)
        },
        sites={name: SiteRecord(rows=rows, dropped=len(table) - rows, metrics=fitted)},
        rounds=0,
        exchanges=0,
        secure=False,
        secure_reason="nothing left this site",
        no_inference_reason="an adapted model is shrunk toward the shared one, so they would not be valid",
        metrics=fitted,
        test_metrics=Metrics(rows=rows, rmse=best.error**0.5),
        adapted_to=name,
        notes=[note],
    )
