"""Fitted values and their intervals, from a design in the data's units. An offset is the design's last column.

The linear predictor is also given as an expression. A site works that out row by row, as it does any formula.
"""

import numpy as np
from pydantic import ValidationError

from silofit_common.arrays import Floats
from silofit_common.design.plan import INTERCEPT
from silofit_common.design.selection import OFFSET
from silofit_common.design.terms import Read
from silofit_common.errors import InputError
from silofit_common.formula.tree import Expr, applied, column_named, constant
from silofit_common.likelihoods.links import INVERSE, LINKS, Link
from silofit_common.names import key, listing, suggestion
from silofit_common.results.model import ModelFile
from silofit_common.results.terms import TermRecord, term_of


def site_of(model: ModelFile, site: str) -> str:
    for name in model.site_intercepts or model.sites:
        if key(name) == key(site):
            return name
    if key(site) in map(key, model.sites):
        raise InputError(f"This model does not hold the intercept of '{site}'. A site's copy has only its own.")
    raise InputError(
        f"The model has no site '{site}'.{suggestion(site, model.sites)} Its sites are {listing(model.sites)}."
    )


def intercept_for(model: ModelFile, site: str | None) -> float:
    """Return the intercept at this site, or with no site that of a typical one."""
    if site is None:
        return model.intercept
    return model.intercept_at(site_of(model, site)) + _effects(model, site).get(INTERCEPT, 0.0)


def _effects(model: ModelFile, site: str | None) -> dict[str, float]:
    if site is None or model.random_effects is None or model.random_effects.group:
        return {}
    if (name := site_of(model, site)) not in model.random_effects.sites:
        raise InputError(
            f"This model does not hold the random effects of '{name}'. Leave out the site, for a typical one."
        )
    return model.random_effects.sites[name]


def slopes_of(model: ModelFile, site: str | None) -> Floats:
    """Return a slope for each column of the design. That of an offset is 1."""
    own = _effects(model, site)
    slopes = [slope + own.get(name, 0.0) for name, slope in model.coefficients.items()]
    return np.array([*slopes, 1.0] if OFFSET in model.derived else slopes)


def link_of(model: ModelFile) -> Link:
    if model.predicted_link not in LINKS:
        raise InputError(f"The model has the {model.link} link, which this silofit does not know. Upgrade silofit.")
    return LINKS[model.predicted_link]


def linear_predictor(model: ModelFile, design: Floats, site: str | None) -> Floats:
    return design @ slopes_of(model, site) + intercept_for(model, site)


def predict(model: ModelFile, design: Floats, site: str | None) -> Floats:
    return np.asarray(link_of(model).to_mean(linear_predictor(model, design, site)))


def why_no_intervals(model: ModelFile) -> str | None:
    if model.inference is None or model.df_resid is None:
        return model.no_inference_reason or "it has no standard errors"
    # A term that follows from the others is left out, with a coefficient of 0, and does no harm.
    if any(
        error is None and model.coefficients.get(name) != 0 for name, error in (model.standard_errors or {}).items()
    ):
        return "some of its columns are linearly dependent, or have no finite coefficient"
    return None


def interval(model: ModelFile, design: Floats, level: float, site: str | None, kind: str) -> tuple[Floats, Floats]:
    """Return the ends of a "prediction" interval for a new row of weight 1, or a "confidence" one for its mean."""
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise InputError("The level of an interval is between 0 and 1, such as 0.95.")
    if kind not in ("prediction", "confidence"):
        raise InputError('The kind of an interval is "prediction" or "confidence".')
    if (reason := why_no_intervals(model)) or (inference := model.inference) is None:
        raise InputError(f"This model gives no {kind} intervals: {reason}.")
    random = model.random_effects
    if random and (kind == "prediction" or (site is not None and not random.group)):
        raise InputError(
            "With random effects, an interval is for the fitted value at a typical site. Use --confidence, "
            "without --site."
        )
    if kind == "prediction" and (inference.kind != "classical" or model.loss.is_a_likelihood):
        raise InputError(
            "Prediction intervals need a least-squares fit with classical errors. Huber and HC1 fits give none, nor do "
            "HC3, quantiles, clusters, families and --epsilon. --confidence gives an interval for the fitted value."
        )
    if model.site_intercepts and site is None and kind == "prediction":
        raise InputError("With site effects, a prediction interval is for one site. Name it with --site.")
    terms = model.centred_rows(design[:, : len(model.terms)], site and site_of(model, site))
    variance = np.abs(np.einsum("ij,ij->i", terms @ np.array(inference.centred_covariance), terms))
    df: float | Floats = model.test_df
    if inference.freedom:
        df = inference.freedom.of(
            terms + np.append(np.zeros(terms.shape[1] - len(model.terms)), model.term_means), variance
        )
    reach = stdtrit(df, (1 + level) / 2) * np.sqrt(variance + inference.sigma**2 * (kind == "prediction"))
    eta = linear_predictor(model, design, site)
    link = link_of(model)
    if link is INVERSE:  # an interval that reaches 0 has no upper end
        with np.errstate(divide="ignore"):
            return 1 / (eta + reach), 1 / np.maximum(eta - reach, 0.0)
    return link.to_mean(eta - reach), link.to_mean(eta + reach)


def fitted_weights(unfitted: Expr, model: ModelFile, is_reversed: bool = False) -> Expr:
    """Return the weights with the log odds of their fitted model. If `is_reversed`, its event is not the treatment."""
    intercepts = model.site_intercepts
    by_site = intercepts and Expr(op="by_site", labels=tuple(intercepts), numbers=tuple(intercepts.values()))
    log_odds = linear_predictor_expression(model.model_copy(update={"empty_cells": {}}), by_site or None)
    treatment = unfitted.args[0]
    if treatment.op == "event":
        treatment = model.derived[model.target]
    return unfitted.but(
        args=(treatment, *unfitted.args[1:-1], applied("negative", log_odds) if is_reversed else log_odds)
    )


def linear_predictor_expression(model: ModelFile, intercept: Expr | None = None) -> Expr:
    """Return the linear predictor, by default at a typical site. It has no value in a row that cannot be scored."""
    fills = model.options.missing == "mean"
    try:
        parts = [intercept or constant(model.intercept)]
        for name, record in model.terms.items():
            term = _term_expression(model, record)
            if fills:
                term = applied("ifelse", _lacks_a_cell(term), constant(record.mean), term)
            parts.append(applied("*", constant(model.coefficients[name]), term))
        for record in model.empty_cells.values():
            in_the_cell = applied(">", applied("abs", _term_expression(model, record)), constant(0.0))
            parts.append(
                applied("ifelse", Expr(op="%in%", args=(in_the_cell,), labels=("1",)), Expr(op="NA"), constant(0.0))
            )
        if OFFSET in model.derived:
            parts.append(model.derived[OFFSET])
        return applied("+", *parts) if len(parts) > 1 else parts[0]
    except ValidationError:
        raise InputError(f"The model of {model.target} has too many terms for another analysis to use.") from None


def _lacks_a_cell(term: Expr) -> Expr:
    gaps = [applied("is.na", column_named(column)) for column in term.columns]
    return applied("|", *gaps) if len(gaps) > 1 else gaps[0]


def _term_expression(model: ModelFile, record: TermRecord) -> Expr:
    def expression_of(read: Read) -> Expr:
        feature, level = read
        tree = model.derived.get(feature) or column_named(feature)
        if level is None:
            return tree
        category = tree if tree.op == "column" else applied("factor", tree)
        known = Expr(op="factor", args=(category,), labels=tuple(model.levels[feature]))
        return Expr(op="is", args=(known,), labels=(level,))

    return term_of(record).expression(expression_of)
