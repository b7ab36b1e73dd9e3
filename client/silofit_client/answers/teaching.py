"""Transfer: the source's model teaches through the overlap, and the learner decides how far to trust it."""

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.design import Design, build_design
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.maths.shrinkage import ridge_from_gram, shrinkage_path
from silofit_common.protocol.joined import Learn, Lesson, Teach, Teaching
from silofit_common.protocol.plan import Plan

TRUST_GRID = np.linspace(0.0, 1.5, 7)
FEWEST_LABELS = 5


def _on_overlap(site: Site, plan: Plan) -> Design:
    return site.design(plan.but(selection=plan.selection.but(matched=True)))


def teach(site: Site, request: Teach) -> Answer:
    """Fit ridge to all the source's labelled rows. The weights stay here."""
    design = site.design(request.plan)
    weights = ridge_from_gram(design.z.T @ design.z, design.y @ design.z, float(design.y @ design.y), len(design))
    site.memory.keep("teacher", {"weights": weights.tobytes()})
    scores = _on_overlap(site, request.plan).z @ weights
    return Answer(clear=Teaching(mean=float(scores.mean()) + request.plan.offset, sd=float(scores.std())))


def teacher_scores(site: Site, overlap: Design) -> Floats:
    scores = overlap.z @ np.frombuffer(site.memory.recall("teacher")["weights"])
    return np.asarray(scores - scores.mean())


def learn(site: Site, request: Learn) -> Answer:
    plan, overlap = request.plan, _on_overlap(site, request.plan)
    means = overlap.z.mean(axis=0)
    centred = overlap.z - means
    taught = ridge_from_gram(centred.T @ centred, request.cross, len(overlap) * request.teaching.sd**2, len(overlap))
    intercept = request.teaching.mean - float(means @ taught)
    lesson = Lesson(intercept=intercept, weights=taught, labels=0, trust=1.0, rmse=None, rmse_alone=None)
    if request.target in site.table(plan.selection.id_column):
        rows = site.unchecked_rows(plan.selection.but(target=request.target))
        if len(rows.train) >= max(site.policy.min_rows, FEWEST_LABELS):
            lesson = _weigh_against_labels(taught, build_design(rows, plan, site.name, rows.train))
        elif len(rows.train):
            site.say(
                f"{len(rows.train)} labels are too few to validate on without exposing them, so they are not used."
            )
    return Answer(clear=lesson if site.policy.share_summaries else lesson.but(rmse=None, rmse_alone=None))


def _weigh_against_labels(taught: Floats, labelled: Design) -> Lesson:
    """Shrink toward trust × the taught weights, and average the candidates by their leave-one-out likelihood.

    With a few dozen labels, picking the single best candidate would mostly pick noise.
    """
    paths = [shrinkage_path(labelled.z, labelled.y, trust * taught) for trust in TRUST_GRID]
    errors = np.array([[candidate.error for candidate in path] for path in paths]) + 1e-300
    shares = (errors / errors.min()) ** (-len(labelled) / 2)
    shares /= shares.sum()
    return Lesson(
        intercept=float(np.sum(shares * [[candidate.intercept for candidate in path] for path in paths])),
        weights=np.einsum("ts,tsw->w", shares, np.array([[candidate.weights for candidate in path] for path in paths])),
        labels=len(labelled),
        trust=float(shares.sum(axis=1) @ TRUST_GRID),
        rmse=float(np.sqrt(np.sum(shares * errors))),
        rmse_alone=float(np.sqrt(errors[0].min())),
    )
