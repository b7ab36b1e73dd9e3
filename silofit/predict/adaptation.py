"""Tuning a shared model to one site. It all happens on that site's machine."""

from pathlib import Path
from typing import Any

import numpy as np

from silofit.predict import prediction
from silofit.predict.frames import readable
from silofit.predict.model import Model
from silofit_client.rows.selected import Rows, select_rows
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.console import Say, stay_quiet
from silofit_common.errors import InputError
from silofit_common.formula.wording import condition_in_words
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import Squared
from silofit_common.maths.shrinkage import Candidate, blend, shrinkage_path
from silofit_common.names import find_level, listing
from silofit_common.results.fitted import intercept_for, linear_predictor, slopes_of
from silofit_common.results.loading import load_model
from silofit_common.results.model import ModelFile
from silofit_common.results.other_models import AdaptedModel
from silofit_common.results.sites import Metrics, SiteRecord, error_sums, metrics_from
from silofit_common.results.stored_design import selection_of
from silofit_common.statistics.request import local_faults

FEWEST_ROWS = 3
MOST_STEPS = 50


def _check_outcome(shared: ModelFile, own: Rows) -> None:
    """Refuse a table with other words for its outcome, which would seem to have no events."""
    column = own.inputs.table[shared.event.columns[0]] if shared.has_event else None
    known = shared.column_schema.get(column.name) if column else None
    if column and known and known.levels and not own.target(own.train).any():
        levels = column.categories.labels
        if not all(find_level(level, known.levels) for level in levels):
            raise InputError(
                f"The model's event is {condition_in_words(shared.event)}, and {own.inputs.table.origin} has "
                f"{listing(levels, 4)}. Say what each means, with --recode."
            )


def adapt(model: Model | Path | str, data: Any, site: str | None = None, say: Say = stay_quiet) -> Model:
    """Return a fit to the site's rows, shrunk toward the shared model as far as leave-one-out validation advises."""
    shared = load_model(model) if isinstance(model, Path | str) else model.file
    if shared.joined:
        raise InputError(f"adapt takes a horizontal model, and this one is {shared.mode}.")
    if shared.gives_only_ratios:
        raise InputError(f"adapt moves fitted values, and a model of the kind '{shared.kind}' has only ratios.")
    if shared.loss.outcome.is_unordered:
        raise InputError("adapt moves one fitted value for each row, so it cannot take a multinomial model.")
    if not shared.loss.fits_the_mean:
        raise InputError("adapt moves a model toward the site's mean, so it cannot take a model of a quantile.")
    source = data if isinstance(data, Source) else Source(readable(data))
    table = prediction.read_for(shared, source)
    terms = prediction.terms_of(shared, table, say)
    with local_faults(table.origin):
        own = select_rows(table, selection_of(shared), "")
    _check_outcome(shared, own)
    eta = linear_predictor(shared, terms, site)
    usable = own.train[~np.isnan(eta[own.train])]
    if (rows := len(usable)) < FEWEST_ROWS:
        raise InputError(f"{table.origin} has {rows} usable rows, and adapt needs at least {FEWEST_ROWS}.")
    terms = terms[usable, : len(shared.terms)]
    target = own.target(usable)
    eta = eta[usable]
    row_weights = np.ones(rows) if own.row_weights is None else own.row_weights[usable] / own.row_weights[usable].mean()

    # The change is measured on the shared scaler, and the intercept's change is shrunk like the others.
    intercept = shared.has_intercept
    means, sds = np.array([(term.mean, term.sd) for term in shared.terms.values()]).reshape(-1, 2).T
    centre = means * intercept
    scale = np.hypot(sds, means - centre)
    design = np.column_stack([np.full(rows, float(intercept)), (terms - centre) / scale])
    loss = shared.loss.family or Squared()
    best = _shrunk_change(loss, design, target, eta, row_weights)
    residuals = target - loss.link.to_mean(eta)
    change = best.coefficients[1:] / scale

    name = site or source.stem or "site"
    fitted = metrics_from(
        error_sums(
            target - loss.link.to_mean(eta + design @ best.coefficients), target - target.mean(), np.ones(len(target))
        )
    )
    left_out = best.error**0.5 if loss.quadratic and own.row_weights is None else None
    judged = (
        f"Leave-one-out RMSE there is {left_out:.4g}," if left_out else f"RMSE there is {fitted and fitted.rmse:.4g},"
    )
    note = (
        f"Adapted to '{name}' with shrinkage {best.strength / rows:.3g}. {judged} against "
        f"{np.mean(residuals**2) ** 0.5:.4g} for the shared model."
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
            "link",
            "derived",
            "features",
            "knots",
            "groups",
            "extra_parameters",
        }
    )
    kept["job"] |= {"loss": "mse", "l1": 0.0, "l2": 0.0}
    adapted = AdaptedModel(
        **kept,
        extra_errors=dict.fromkeys(shared.extra_parameters),
        intercept=intercept_for(shared, site) + best.coefficients[0] - float(change @ centre),
        coefficients={
            term: slope + each
            for term, slope, each in zip(shared.coefficients, slopes_of(shared, site), change, strict=False)
        },
        sites={
            name: SiteRecord(rows=rows, dropped=len(table) - rows - own.excluded, excluded=own.excluded, metrics=fitted)
        },
        rounds=0,
        exchanges=0,
        secure=False,
        secure_reason="nothing left this site",
        no_inference_reason="an adapted model is shrunk toward the shared one, so they would not be valid",
        metrics=fitted,
        test_metrics=Metrics(rows=rows, rmse=left_out) if left_out else None,
        adapted_to=name,
        notes=[note],
    )
    return Model(adapted)


def _shrunk_change(loss: Loss, design: Floats, target: Floats, eta: Floats, row_weights: Floats) -> Candidate:
    """Fit a ridge to the residuals. For a family they are working residuals, and the step repeats until it settles."""
    change = np.zeros(design.shape[1])
    for _step in range(MOST_STEPS):
        at = eta + design @ change
        curvature = loss.information(target, at)
        root = np.sqrt(row_weights * curvature / np.mean(row_weights * curvature))
        working = design @ change - loss.gradient(target, at) / curvature
        if not np.isfinite(root * working).all():
            raise InputError(
                "The model's fitted values are impossible for its family at this site, so it cannot be adapted."
            )
        path = shrinkage_path(design * root[:, None], working * root, np.zeros_like(change), intercept=False)
        best, _ = blend(path, len(target))
        if loss.quadratic or np.allclose(best.coefficients, change, rtol=1e-6, atol=1e-9 * np.abs(eta).max()):
            break
        change = change + (best.coefficients - change) / 2
    return best
