"""A model in words."""

import math
from collections.abc import Iterator

from silofit_common.design.plan import INTERCEPT
from silofit_common.figures import number
from silofit_common.formula.wording import condition_in_words
from silofit_common.names import counted, listing
from silofit_common.results.inference import Inference
from silofit_common.results.model import ModelFile
from silofit_common.results.sites import Metrics

ERROR_NAMES = {
    "classical": "classical",
    "hc1": "HC1",
    "huber": "Huber's H1",
    "hc3": "HC3",
    "noisy": "those of sampling and of the noise together",
    "cluster": "cluster-robust (CR1)",
    "robust": "robust",
    "cluster-robust": "cluster-robust",
    "gee": "Liang and Zeger's robust ones",
    "quantile": "Hendricks and Koenker's",
}


def headline(model: ModelFile) -> str:
    options = model.options
    rows = f", where {options.where}" if options.where else ""
    return f"{model.method} fit of {options.formula or model.target}{rows}, with {', '.join(ingredients(model))}"


def model_name(model: ModelFile) -> str:
    """Return words such as "a logistic regression"."""
    loss = model.loss
    name = loss.in_words().removeprefix("a ")
    if not (loss.is_a_likelihood or "regression" in name):
        name = "linear regression" if loss.quadratic else f"linear regression with {name}"
    if model.random_effects:
        name = f"mixed-effects {name}"
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def ingredients(model: ModelFile) -> list[str]:
    options = model.options
    parts = [model.loss.in_words()]
    if options.weights:
        parts.append(f"weights from {options.weights}")
    if model.gee:
        parts.append(f"GEE and an exchangeable correlation within each {options.cluster}")
    if options.propensity:
        parts.append(f"propensity weights from '{options.propensity}'")
    chosen = model.validation or options
    penalties = [f"{name} = {number(value, 4)}" for name, value in (("l1", chosen.l1), ("l2", chosen.l2)) if value]
    if penalties:
        how = f" by {model.validation.folds}-fold cross-validation" if model.validation else ""
        parts.append(" and ".join(penalties) + how)
    if options.aggregate != "mean":
        parts.append(f"the {options.aggregate.replace('-', ' ')} of the sites' updates")
    return parts


def facts(model: ModelFile) -> list[str]:
    """Return the lines under the coefficient table."""
    lines = [*model.approximations, *_coding_facts(model)]
    lines += (fact for section in model.sections for fact in section.facts())
    if (distance := model.optimum_distance) is not None:
        amount = f"about {number(100 * distance, 2)}%" if distance > 1e-5 else "under 0.001%"
        lines.append(f"Judged from the pooled gradient, the slopes are {amount} from the optimum, in standard units.")
    if model.inference:
        lines += _inference_facts(model, model.inference)
    elif model.no_inference_reason:
        lines.append(f"No standard errors: {model.no_inference_reason}.")
        if model.needs_every_party and model.metrics:
            lines.append(f"{_error_in_words(model.metrics)}.")
    if model.joined and model.test_metrics:
        lines.append(f"On {counted(model.test_metrics.rows, 'held-out row')}: {_error_in_words(model.test_metrics)}.")
    return lines


def _error_in_words(metrics: Metrics) -> str:
    return f"RMSE {number(metrics.rmse, 4)}" + ("" if metrics.r2 is None else f", R² {metrics.r2:.3f}")


def reference_levels(model: ModelFile) -> list[str]:
    """Return the reference levels that have no coefficient."""
    names = (f"{column}={level}" for column, level in model.reference_levels.items())
    return [name for name in names if name not in model.terms]


def _coding_facts(model: ModelFile) -> Iterator[str]:
    yield from filter(None, (site.fills(name, bool(model.imputation)) for name, site in model.sites.items()))
    if references := reference_levels(model):
        yield f"Reference levels: {', '.join(references)}."
    if model.has_event:
        yield f"The event is {condition_in_words(model.event)}."
    if model.ratio and (own := [INTERCEPT] if model.has_intercept else model.terms_without_reference):
        itself = model.ratio.removesuffix(" ratio")
        yield f"For {listing(own, 3)}, the figure is no ratio. It is the {itself} itself, with every other term at 0."
    for name, (low, *inner, high) in model.knots.items():
        knots = f"knots at {', '.join(number(each, 8) for each in inner)}, and " if inner else ""
        yield f"{name} has {knots}boundary knots at {number(low, 8)} and {number(high, 8)}."


def _inference_facts(model: ModelFile, inference: Inference) -> Iterator[str]:
    if inference.freedom and inference.freedom.changes:
        freedom = "Satterthwaite's degrees of freedom"
    elif inference.freedom:
        freedom = "degrees of freedom from the number of sites for what varies between them"
    elif model.random_effects or model.privacy or model.gee or (math.isinf(model.test_df) and not model.glm):
        freedom = "z tests"
    elif model.imputation:
        freedom = "Barnard and Rubin's degrees of freedom"
    elif inference.clusters:
        freedom = f"{inference.clusters:,} clusters and {inference.clusters - 1:,} degrees of freedom"
    else:
        freedom = f"{model.df_resid:,} residual degrees of freedom"
    yield f"Standard errors are {ERROR_NAMES.get(inference.kind, inference.kind)}, with {freedom}."
    if model.loss.is_a_likelihood or model.random_effects or model.gee or not model.loss.fits_the_mean:
        return
    parts = [f"Residual standard error {number(inference.sigma, 4)}"]
    if inference.r2 is not None:
        name = "R²" if model.has_intercept or inference.about_mean else "uncentred R²"
        parts.append(f"{name} {inference.r2:.4f}, adjusted R² {inference.adjusted_r2:.4f}")
    if inference.overall:
        parts.append(str(inference.overall))
    yield ", ".join(parts) + "."
    if model.site_intercepts and inference.about_mean:
        yield "R² and that test cover the sites' intercepts as well as the slopes."
    if differ := inference.slopes_differ:
        verdict = "They do" if differ.p < 0.05 else "There is no clear sign of it"
        yield f"Do the slopes differ between sites? {verdict}: {differ}."


def lead(model: ModelFile) -> list[str]:
    """Return the result in plain words."""
    if model.privacy:
        return [model.opening_sentence(), model.privacy.in_words()]
    return [model.opening_sentence(), *filter(None, (_how_well_it_predicts(model), _strongest_link(model)))]


def _how_well_it_predicts(model: ModelFile) -> str | None:
    if model.glm and model.glm.auc is not None:
        return f"It ranks a row with the event above one without in {model.glm.auc:.0%} of such pairs."
    metrics = model.test_metrics or model.metrics
    if metrics is None:
        return None
    where = "On rows that it was not fitted to" if model.test_metrics else "On the rows that it was fitted to"
    explains = f", and it explains {metrics.r2:.0%} of the variation" if metrics.r2 and metrics.r2 > 0 else ""
    return f"{where}, its predictions are typically off by {number(metrics.rmse, 3)}{explains}."


def _strongest_link(model: ModelFile) -> str | None:
    """Return a sentence on the strongest term, if each coefficient can be read by itself in the outcome's units."""
    if not model.terms or model.link != "identity" or any(term.built for term in model.terms.values()):
        return None
    name = max(model.terms, key=lambda each: abs(model.coefficients[each]) * model.terms[each].sd)
    term = model.terms[name]
    slope = model.coefficients[name]
    reference = model.reference_levels.get(term.column)
    if not slope or f"{term.column}={reference}" in model.terms:
        return None
    change = f"one more unit of {name}" if term.level is None else f"{name} rather than {reference}"
    return (
        f"The strongest link is with {term.column}: other things equal, {change} goes with {model.target} being "
        f"{number(abs(slope), 3)} {'higher' if slope > 0 else 'lower'}."
    )
