"""Options of a job that cannot go together, each with the reason."""

from collections.abc import Iterator
from itertools import chain

from silofit_common.job import DESCRIBING, Job, by_column, flag
from silofit_common.limits import MAX_LABEL_CHARS, MAX_LEVELS
from silofit_common.losses import links_of
from silofit_common.names import joined_by_and, key


def conflicts_in(job: Job) -> Iterator[str]:
    return chain(
        _privacy_conflicts(job),
        _study_conflicts(job),
        _column_conflicts(job),
        _method_conflicts(job),
        _model_conflicts(job),
    )


def _column_conflicts(job: Job) -> Iterator[str]:
    features = [key(name) for name in job.features or ()]
    if key(job.target) in features:
        yield "The target cannot also be a feature."
    if len(set(features)) < len(features):
        yield "--features names a column twice."
    if key(job.id_column or "") in [*features, key(job.target)]:
        yield "The id column cannot be a feature or the target."
    if key(job.target) in map(key, job.categorical) and job.family != "binomial":
        yield "The target is a number, so it cannot be in --categorical."


def _method_conflicts(job: Job) -> Iterator[str]:
    pooled_exactly, mode = job.exact and not job.joined, f"--mode {job.mode}"
    if job.cv and not job.exact:
        yield "--cv needs --strategy exact."
    if job.sees_updates and (job.exact or job.strategy in ("fedsvrg", "scaffold")):
        other = mode if job.joined else f"--strategy {job.strategy}"
        yield f"--aggregate {job.aggregate} cannot go with {other}, which rests on plain sums over all the sites."
    if job.sees_updates and job.secure == "on":
        yield f"--aggregate {job.aggregate} shows the server each site's update, so it cannot go with --secure on."
    if job.site_effects and not pooled_exactly:
        yield "--site-effects needs --strategy exact in horizontal mode."
    if job.site_effects and job.no_intercept:
        yield "--site-effects gives each site an intercept, so it cannot go with --no-intercept."
    if job.errors != "classical" and (not pooled_exactly or job.loss != "mse" or job.penalised):
        yield (
            f"--errors {job.errors} needs --strategy exact in horizontal mode, with the mse loss or a family, and "
            "no penalty."
        )
    if job.joined and not job.id_column:
        yield f"{mode} needs --id-column."
    if job.joined and job.loss != "mse":
        yield (
            f"{mode} fits the mse loss only. The others need each row's residual, and sharing those would show "
            "one party's values to another."
        )
    if job.mode == "transfer" and job.test_fraction:
        yield f"{mode} holds no rows out, so it cannot take --test-fraction. It validates by cross-validation."
    if job.mode == "transfer" and (job.penalised or job.no_intercept):
        yield f"{mode} chooses its penalty and fits an intercept. Leave out --l1, --l2, --cv and --no-intercept."
    if job.source and job.mode != "transfer":
        yield "--source needs --mode transfer."


def _model_conflicts(job: Job) -> Iterator[str]:
    formula, mode, family = job.parsed(), f"--mode {job.mode}", f"--family {job.family}"
    if job.link not in ("auto", *links_of(job.family)):
        yield f"{family} takes the links {joined_by_and(links_of(job.family))}."
    if job.is_glm and job.loss != "mse":
        yield f"--family and --link choose the loss, so they cannot go with --loss {job.loss}."
    if job.loss == "quantile" and job.delta != "auto":
        yield "--delta is Huber's. Quantile regression chooses its own bandwidth."
    if job.cluster and (not job.exact or job.joined or job.penalised or job.loss in ("huber", "mae")):
        yield "--cluster needs --strategy exact in horizontal mode, with no penalty, and no Huber or MAE loss."
    if job.cluster and job.errors == "hc3":
        yield "--cluster has its own small-sample factor, so it cannot go with --errors hc3."
    if job.joined and (job.is_glm or job.weights):
        yield (
            f"{mode} takes no --family, --link or --weights. Each gives every row a weight that only one party knows, "
            "and sharing those would show its values to another."
        )
    if job.condition and job.mode == "transfer":
        yield f"{mode} takes no --where."
    if job.party_id and not job.joined:
        yield "--party-id is for parties that are joined by id, with --mode vertical or transfer."
    if formula is None:
        return
    if job.mode == "transfer":
        yield f"{mode} takes no --formula: the source and the learner each have a model. Use --target and --features."
    if job.joined and job.no_intercept:
        yield f"{mode} needs an intercept in a formula."
    if formula.offset and job.joined:
        yield f"{mode} takes no offset. Subtract it from the outcome, as in I(y - x)."
    if formula.response.tree.kind == "text" and job.family != "binomial":
        yield "An outcome with levels needs --family binomial."
    if formula.response.scale and job.is_glm:
        yield f"{family} cannot have a scaled outcome."


def _study_conflicts(job: Job) -> Iterator[str]:
    plain = job.exact and not job.joined and not job.penalised
    needs = "needs --strategy exact in horizontal mode, with no penalty"
    if job.describe:
        given = job.model_dump(exclude_defaults=True, exclude={"strategy", *DESCRIBING})
        if others := [flag(name) for name, value in given.items() if (name, value) != ("target", job.describe[0])]:
            yield f"A description fits no model, so it takes no {joined_by_and(others)}."
        if len(set(map(key, job.describe))) < len(job.describe):
            yield "--describe names a column twice."
    elif job.by:
        yield "--by groups a description. For each site's own fit, give --by-site."
    if job.completed() and job.joined:
        yield f"--mode {job.mode} takes no --complete."
    if job.by_site and not (plain and job.loss == "mse"):
        yield f"--by-site {needs}, and the mse loss or a family."
    if job.by_site and (job.site_effects or job.random):
        yield "--by-site gives each site its own model, so it cannot go with --site-effects or random effects."
    if job.missing == "impute" and not (plain and job.loss != "mae"):
        yield f"--missing impute {needs} and no MAE, because Rubin's rules combine standard errors."
    if job.missing == "impute" and (job.site_effects or job.random or job.by_site or job.test_fraction):
        yield (
            "--missing impute has one imputation model for all sites and rows, so it cannot go with --site-effects, "
            "random effects, --by-site or --test-fraction."
        )
    if (random := job.random) is None or (formula := job.parsed()) is None:
        return
    if not plain or job.loss_name not in ("mse", "binomial-logit", "poisson-log"):
        yield f"A random effect {needs}, in a linear, logistic or Poisson model."
    if job.site_effects or job.cluster or job.errors != "classical" or job.no_intercept:
        yield "Random effects cannot go with --site-effects, --cluster, --errors or a model without an intercept."
    if not random.terms and not random.intercept:
        yield "The random part is empty."
    for term in () if formula.has_dot else set(random.terms) - set(formula.terms):
        yield f"'{':'.join(each.name for each in term)}' has a random slope, so it must be a term of the formula too."


# Each of these needs exact counts, sums or losses.
_NOT_PRIVATE = (
    "missing",
    "weights",
    "test_fraction",
    "cv",
    "site_effects",
    "by_site",
    "cluster",
    "errors",
    "mode",
    "aggregate",
    "target_loss",
    "patience",
    "init",
    "scaling",
    "complete",
    "keep_case",
)


def _privacy_conflicts(job: Job) -> Iterator[str]:
    if job.epsilon is None:
        if job.bounds or job.levels:
            yield "--bounds and --levels are for --epsilon, and without it no noise is added. Give --epsilon."
        return
    if given := [flag(name) for name in job.model_dump(exclude_defaults=True, include=set(_NOT_PRIVATE))]:
        yield f"--epsilon cannot go with {joined_by_and(given)}, which would need figures without noise."
    if job.strategy not in ("exact", "fedavg", "fedprox", "fedsgd") or job.mu == "adaptive":
        yield "--epsilon takes --strategy exact, fedavg, fedsgd, or fedprox with a fixed --mu."
    if job.strategy == "exact" and job.loss_name != "mse" and not job.describe:
        yield (
            "With --epsilon, --strategy exact fits squared error. For another loss or a family, give --strategy fedavg."
        )
    if job.random or (job.by and not job.by_column):
        yield "--epsilon gives no figures by site, so it takes no random effects and no --by site."
    for column, levels in job.declared_levels.items():
        if (
            not 2 <= len(levels) <= MAX_LEVELS
            or max(map(len, levels)) > MAX_LABEL_CHARS
            or column in by_column(job.bounds)
        ):
            yield f"--levels {column} needs 2 to {MAX_LEVELS} levels, and no --bounds beside it."
    for each in (formula.response, *formula.variables) if (formula := job.parsed()) else ():
        if each.scale or (each.shape and each.shape.family == "poly"):
            yield f"{each.name} needs pooled moments, which --epsilon does not give. Use I(...), or poly with raw=TRUE."
        if (
            each.shape
            and each.shape.family != "raw"
            and (not each.shape.boundary or (each.shape.inner_knots and not each.shape.knots))
        ):
            yield f"With --epsilon, {each.name} needs public knots and Boundary.knots."
