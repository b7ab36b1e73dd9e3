"""A model in words and in a coefficient table."""

import math
from itertools import combinations

from silofit_common.design.stored import model_loss
from silofit_common.losses import LOSSES
from silofit_common.losses.quantile import Quantile
from silofit_common.names import counted
from silofit_common.results.coefficients import coefficients
from silofit_common.results.model import FTest, GlmRecord, Metrics, ModelFile, RandomEffects
from silofit_server.inference.covariance import QuantileErrors

STRATEGY_NAMES = {
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "fedsgd": "FedSGD",
    "fedsvrg": "FedSVRG",
    "exact": "Exact",
    "fedavgm": "FedAvgM",
    "fedadam": "FedAdam",
    "fedyogi": "FedYogi",
    "scaffold": "SCAFFOLD",
}
ERROR_NAMES = {
    "classical": "classical",
    "hc1": "HC1",
    "huber": "Huber's H1",
    "hc3": "HC3",
    "noisy": "those of sampling and of the noise together",
    "cluster": "cluster-robust (CR1)",
    "quantile": "Hendricks and Koenker's",
}


def number(value: float | None, digits: int = 5) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def p_value(value: float | None) -> str:
    return "" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"


def exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf


def test_table(model: ModelFile) -> tuple[list[str], list[list[str]]]:
    lines = [[term, number(t.statistic, 4), ", ".join(map(str, t.df)), p_value(t.p)] for term, t in model.tests.items()]
    return ["joint test", "Wald χ²" if math.isinf(model.test_df) else "F", "df", "p"], lines


def heterogeneity_table(model: ModelFile) -> tuple[list[str], list[list[str]]]:
    lines = []
    for term, each in model.heterogeneity.items():
        ends = " to ".join(number(of(each.without.values()), 4) for of in (min, max)) if each.without else ""
        figures = (number(value, 4) for value in (each.estimate, each.se, each.tau2, each.q))
        lines.append([term, str(len(each.sites) or ""), *figures, p_value(each.q_p), f"{each.i2:.0%}", ends])
    return [
        "meta-analysis",
        "sites",
        "coefficient",
        "std error",
        "τ²",
        "Q",
        "p of Q",
        "I²",
        "pooled, less one site",
    ], lines


def effects_table(random: RandomEffects) -> tuple[list[str], list[list[str]]]:
    return ["site", *random.sd], [[site, *(number(v, 4) for v in each.values())] for site, each in random.sites.items()]


def coefficient_table(model: ModelFile) -> tuple[list[str], list[list[str]]]:
    """Headings and cells."""
    rows = coefficients(model)
    headings, cells = ["term", "coefficient"], [[row.term, number(row.estimate, 6)] for row in rows]
    if ratio := model_loss(model).ratio:
        headings.append(ratio)
        for line, row in zip(cells, rows, strict=True):
            line.append(number(exp(row.estimate), 4))
    if inference := model.inference:
        ends, inflated = (
            exp if ratio else float,
            bool(inference.vif)
            or not (
                model.glm
                or model.job.get("weights")
                or model.delta
                or model.random_effects
                or model.imputation
                or model.privacy
            ),
        )
        extra = [
            {
                "std error": number(row.error, 4),
                "z" if math.isinf(model.test_df) else "t": ""
                if row.t is None
                else f"{row.t:.2f}"
                if abs(row.t) < 1e5
                else f"{row.t:.1e}",
                "p": p_value(row.p),
                "95% low": "" if row.low is None else number(ends(row.low), 4),
                "95% high": "" if row.high is None else number(ends(row.high), 4),
                "VIF": number(row.vif, 3),
            }
            for row in rows
        ]
        order = list(extra[0])[: 5 + inflated]
        order = [*order[3:5], *order[:3]] if ratio else order  # the interval is the ratio's, and stands beside it
        headings += order
        for line, each in zip(cells, extra, strict=True):
            line += [each[name] for name in order]
    if model.owners and model.needs_every_party:
        headings.append("held by")
        for line, row in zip(cells, rows, strict=True):
            line.append(model.owners.get(row.term, ""))
    return headings, cells


def site_table(model: ModelFile) -> tuple[list[str], list[list[str]]]:
    """Headings and cells, without the columns that are empty."""
    if model.privacy:
        return ["site", "rounds"], [[name, f"{site.rounds:,}"] for name, site in model.sites.items()]
    headings = [
        "site",
        "rows",
        "dropped",
        "rounds",
        "RMSE",
        "MAE",
        "R²",
        "held-out rows",
        "held-out RMSE",
        "held-out MAE",
        "held-out R²",
    ]

    def errors(metrics: Metrics | None) -> list[str]:
        return [number(metrics.rmse, 4), number(metrics.mae, 4), _fixed(metrics.r2)] if metrics else [""] * 3

    def held_out(metrics: Metrics | None) -> list[str]:
        return [f"{metrics.rows:,}" if metrics else "", *errors(metrics)]

    iterative = not model.joined and model.rounds > 1
    cells = [
        [
            name,
            f"{s.rows:,}",
            "" if s.suppressed else f"{s.dropped:,}",
            f"{s.rounds:,}" * iterative,
            *errors(s.metrics),
            *held_out(s.test_metrics),
        ]
        for name, s in model.sites.items()
    ]
    if not model.joined and len(cells) > 1:
        rows, dropped = (sum(getattr(site, count) for site in model.sites.values()) for count in ("rows", "dropped"))
        cells.append(
            [
                "(all)",
                f"{rows:,}",
                "" if any(s.suppressed for s in model.sites.values()) else f"{dropped:,}",
                f"{model.rounds:,}" * iterative,
                *errors(model.metrics),
                *held_out(model.test_metrics),
            ]
        )
    used = [index for index in range(len(headings)) if any(line[index] for line in cells)]
    return [headings[index] for index in used], [[line[index] for index in used] for line in cells]


def _fixed(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def method(model: ModelFile) -> str:
    job = model.job
    name = STRATEGY_NAMES.get(job.get("strategy", ""), "Custom") if not model.joined else model.mode.capitalize()
    name = "Adapted" if model.adapted_to else name
    rows = f", where {job['where']}" if job.get("where") else ""
    return f"{name} fit of {job.get('formula') or model.target}{rows}, with {', '.join(ingredients(model))}"


def ingredients(model: ModelFile) -> list[str]:
    job, chosen = model.job, model.validation
    loss = job.get("loss", "mse") if model_loss(model).quadratic else model_loss(model).name
    title = LOSSES[loss].title if loss in LOSSES else f"the {loss} loss"
    parts = [
        title
        + (
            f" at {job['quantile']:g}"
            if LOSSES.get(loss) is Quantile
            else f" (δ = {number(model.delta, 4)})"
            if model.delta
            else ""
        )
    ]
    parts += [f"weights from {job['weights']}"] if job.get("weights") else []
    strengths = {"l1": chosen.l1 if chosen else job.get("l1"), "l2": chosen.l2 if chosen else job.get("l2")}
    if penalties := " and ".join(f"{kind} = {number(value, 4)}" for kind, value in strengths.items() if value):
        parts.append(penalties + (f" by {chosen.folds}-fold cross-validation" if chosen else ""))
    if job.get("aggregate", "mean") != "mean":
        parts.append(f"the {job['aggregate'].replace('-', ' ')} of the sites' updates")
    return parts


def facts(model: ModelFile) -> list[str]:
    """The lines under the coefficient table."""
    lines = [text for name, site in model.sites.items() if (text := site.fills(name, bool(model.imputation)))]
    if references := [
        name for c, level in model.reference_levels.items() if (name := f"{c}={level}") not in model.terms
    ]:
        lines.append(f"Reference levels: {', '.join(references)}.")
    if (outcome := model.derived.get(model.target)) and outcome.op == "event":
        lines.append(f"The event is {model.target}={outcome.labels[0]}.")
    for name, (low, *inner, high) in model.knots.items():
        knots = f"knots at {', '.join(number(each, 8) for each in inner)}, and " if inner else ""
        lines.append(f"{name} has {knots}boundary knots at {number(low, 8)} and {number(high, 8)}.")
    lines += _glm_facts(model.glm) if model.glm else []
    lines += _random_facts(model.random_effects) if model.random_effects else []
    if imputation := model.imputation:
        worst = max(imputation.missing_information.values(), default=0.0)
        lines.append(
            f"{imputation.count} imputations are pooled by Rubin's rules. The largest share of missing information is "
            f"{worst:.0%}. Figures of fit are those of the first completed table."
        )
    if model.privacy:
        lines.append(f"{model.privacy.in_words()} About {counted(model.privacy.rows, 'row')} took part.")
    if (distance := model.optimum_distance) is not None:
        amount = f"about {number(100 * distance, 2)}%" if distance > 1e-5 else "under 0.001%"
        lines.append(f"Judged from the pooled gradient, the slopes are {amount} from the optimum, in standard units.")
    if inference := model.inference:
        kind = ERROR_NAMES.get(inference.kind, inference.kind)
        if inference.clusters:
            freedom = f"{inference.clusters:,} clusters and {inference.clusters - 1:,} degrees of freedom"
        else:
            freedom = f"{model.df_resid:,} residual degrees of freedom"
        freedom = (
            "z tests"
            if model.random_effects or model.privacy
            else "Barnard and Rubin's degrees of freedom"
            if model.imputation
            else freedom
        )
        lines.append(f"Standard errors are {kind}, with {freedom}.")
        if model.glm or model.random_effects or inference.kind == QuantileErrors.name:
            return lines
        fit = [f"Residual standard error {number(inference.sigma, 4)}"]
        if inference.r2 is not None:
            kind = "uncentred " if model.job.get("no_intercept") and not inference.about_mean else ""
            fit.append(f"{kind}R² {inference.r2:.4f}, adjusted R² {inference.adjusted_r2:.4f}")
        lines.append(", ".join([*fit, *([_test(inference.overall)] if inference.overall else [])]) + ".")
        if model.site_intercepts and inference.about_mean:
            lines.append("R² and that test cover the sites' intercepts as well as the slopes.")
        if differ := inference.slopes_differ:
            verdict = "They do" if differ.p < 0.05 else "There is no clear sign of it"
            lines.append(f"Do the slopes differ between sites? {verdict}: {_test(differ)}.")
    elif model.no_inference_reason:
        lines.append(f"No standard errors: {model.no_inference_reason}.")
        if model.needs_every_party and model.metrics:
            lines.append(f"RMSE {number(model.metrics.rmse, 4)}, R² {_fixed(model.metrics.r2)}.")
    if model.joined and (test := model.test_metrics):
        r2 = "" if test.r2 is None else f", R² {_fixed(test.r2)}"
        lines.append(f"On {counted(test.rows, 'held-out row')}: RMSE {number(test.rmse, 4)}{r2}.")
    return lines


def _random_facts(random: RandomEffects) -> list[str]:
    parts = [
        f"sd of {name} {number(sd, 4) if sd else '0 (no variation between sites)'}" for name, sd in random.sd.items()
    ]
    for (a, first), (b, second) in combinations(enumerate(random.sd), 2):
        parts.append(f"correlation of {first} and {second} {random.correlations[a][b]:.3f}")
    parts += [f"residual sd {number(random.residual_sd, 4)}"] if random.residual_sd else []
    parts += [f"ICC {random.icc:.3f}"] if random.icc is not None else []
    return [f"Random site effects: {', '.join(parts)}.", "Errors by site are those of the fixed part alone."]


def _glm_facts(glm: GlmRecord) -> list[str]:
    null = f" (null {number(glm.null_deviance, 7)})" if glm.null_deviance is not None else ""
    parts = [f"Deviance {number(glm.deviance, 7)}{null}"]
    parts += [f"AIC {number(glm.aic, 7)}"] if glm.aic is not None else []
    parts += [f"{number(glm.events, 9)} events"] if glm.events is not None else []
    parts += [f"dispersion {number(glm.dispersion, 4)}"] if glm.dispersion and glm.auc is None else []
    parts += [
        f"{name} {value:.3f}" for name, value in (("AUC", glm.auc), ("held-out AUC", glm.test_auc)) if value is not None
    ]
    return [", ".join(parts) + "."]


def _test(test: FTest) -> str:
    p = p_value(test.p)
    name = f"{'robust Wald ' * test.robust}F({test.df[0]:,}, {test.df[1]:,})"
    return f"{name} = {number(test.f, 4)}, p {p.replace('<', '< ') if '<' in p else '= ' + p}"


def masking(model: ModelFile) -> str:
    if model.joined:
        return "Ids and cross products were masked: the server saw no id and no row."
    if model.secure:
        return "Secure aggregation was on: of the sums, the server saw only the totals."
    return f"Secure aggregation was off: {model.secure_reason}."


def lead(model: ModelFile) -> list[str]:
    """The result in plain words."""
    if model.privacy:
        rows = counted(model.privacy.rows, "row")
        return [
            f"{counted(len(model.sites), 'site')} fitted a model of {model.target} on about {rows}.",
            model.privacy.in_words(),
        ]
    sites = sum(site.rows > 0 for site in model.sites.values())
    rows = (
        counted(model.overlap, "shared row")
        if model.overlap
        else counted(sum(s.rows for s in model.sites.values()), "row")
    )
    sentences = [f"{counted(sites, 'site')} fitted a model of {model.target} on {rows}, without pooling them."]
    if model.adapted_to:
        sentences = [f"A shared model of {model.target} was tuned to the {rows} of {model.adapted_to}."]
    if model.glm and model.glm.auc is not None:
        sentences.append(f"It ranks a row with the event above one without in {model.glm.auc:.0%} of such pairs.")
    elif metrics := model.test_metrics or model.metrics:
        where = "On rows that it was not fitted to" if model.test_metrics else "On the rows that it was fitted to"
        explains = f", and it explains {metrics.r2:.0%} of the variation" if metrics.r2 and metrics.r2 > 0 else ""
        sentences.append(f"{where}, its predictions are typically off by {number(metrics.rmse, 3)}{explains}.")
    if model.terms and model.link == "identity" and not any(term.built for term in model.terms.values()):
        name = max(model.terms, key=lambda each: abs(model.coefficients[each]) * model.terms[each].sd)
        term, slope = model.terms[name], model.coefficients[name]
        change = (
            f"one more unit of {name}"
            if term.level is None
            else f"{name} rather than {model.reference_levels[term.column]}"
        )
        if (
            slope
            and math.isfinite(slope)
            and f"{term.column}={model.reference_levels.get(term.column)}" not in model.terms
        ):
            sentences.append(
                f"The strongest link is with {term.column}: other things equal, {change} goes with {model.target} "
                f"being {number(abs(slope), 3)} {'higher' if slope > 0 else 'lower'}."
            )
    return sentences
