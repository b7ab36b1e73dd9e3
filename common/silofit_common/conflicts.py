"""Options of a job that cannot go together, each with the reason."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from silofit_common.losses import links_of
from silofit_common.names import joined_by_and, key

if TYPE_CHECKING:
    from silofit_common.job import Job


def conflicts_in(job: "Job") -> Iterator[str]:
    return chain(_column_conflicts(job), _method_conflicts(job), _model_conflicts(job))


def _column_conflicts(job: "Job") -> Iterator[str]:
    features = [key(name) for name in job.features or ()]
    if key(job.target) in features:
        yield "The target cannot also be a feature."
    if len(set(features)) < len(features):
        yield "--features names a column twice."
    if key(job.id_column or "") in [*features, key(job.target)]:
        yield "The id column cannot be a feature or the target."
    if key(job.target) in map(key, job.categorical) and job.family != "binomial":
        yield "The target is a number, so it cannot be in --categorical."


def _method_conflicts(job: "Job") -> Iterator[str]:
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


def _model_conflicts(job: "Job") -> Iterator[str]:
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
    if formula.random:
        yield "Random effects are not supported."
