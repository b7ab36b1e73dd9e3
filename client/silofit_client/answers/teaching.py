"""Transfer: the source's model teaches through the overlap, and the learner decides how far to trust it."""

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, OptionalPart, over_the_rows, people_among
from silofit_client.rows.matrix import Design
from silofit_client.rows.selected import Rows
from silofit_client.rules.size import Crowd
from silofit_client.site import Site
from silofit_client.uses.join import JoinUse, LabelsUse
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.maths.shrinkage import Candidate, blend, ridge_from_gram, shrinkage_path
from silofit_common.statistics.joined import Learn, Lesson, Teach, Teaching

TRUST_GRID = np.linspace(0.0, 1.5, 7)
FEWEST_LABELS = 5
MOST_STRETCH = 3.0


def _on_overlap(site: Site, plan: Plan) -> Block:
    return site.design(plan.but(selection=plan.selection.with_join(matched=True))).whole


def _overlap(plan: Plan) -> JoinUse:
    return JoinUse.of(plan.selection.with_join(matched=True))


def _teach_footprint(site: Site, request: Teach) -> Footprint:
    def outside_the_overlap(rows: Rows) -> Ints:
        """Return the rows by which the means over all and over the overlap differ."""
        return np.setdiff1d(rows.train, site.memory.matched_rows())

    outside = people_among(lambda: site.rows(request.plan.selection), outside_the_overlap)
    crowd = Crowd(outside, "too few rows lie outside the overlap", may_be_nobody=True)
    return over_the_rows(site, request).but(further_uses=(_overlap(request.plan),), crowds=(crowd,))


@answers(Teach, _teach_footprint)
def teach(site: Site, request: Teach) -> Answer:
    """Fit ridge to all the source's labelled rows. The weights stay here."""
    design = site.design(request.plan).whole
    coefficients = ridge_from_gram(design.z.T @ design.z, design.y @ design.z, float(design.y @ design.y), len(design))
    site.memory.keep("teacher", {"coefficients": coefficients.tobytes()})
    overlap = _on_overlap(site, request.plan)
    norms = np.linalg.norm(teacher_columns(site, overlap), axis=1)
    return Answer(
        clear=Teaching(mean=float(overlap.y.mean()) + request.plan.target_centre, norms=tuple(norms.tolist()))
    )


def teacher_columns(site: Site, overlap: Block) -> Floats:
    """Return the source model's scores on the overlap, and the labels there, both centred."""
    columns = np.array([overlap.z @ np.frombuffer(site.memory.recall("teacher")["coefficients"]), overlap.y])
    return np.asarray(columns - columns.mean(axis=1, keepdims=True))


def _taught_weights(centred: Floats, request: Learn) -> Floats:
    """Fit the teacher's scores, which have little noise, and undo their shrinkage by the labels."""
    gram = centred.T @ centred
    rows = len(centred)
    (with_scores, with_labels) = request.cross
    (score_norm, label_norm) = request.teaching.norms
    coefficients = ridge_from_gram(gram, with_scores, score_norm**2, rows)
    coefficients *= np.clip(coefficients @ with_labels / (coefficients @ gram @ coefficients or 1.0), 0.0, MOST_STRETCH)
    left = label_norm**2 - 2 * coefficients @ with_labels + coefficients @ gram @ coefficients
    return coefficients + ridge_from_gram(gram, with_labels - gram @ coefficients, float(left), rows)


def _learn_footprint(site: Site, request: Learn) -> Footprint:
    with_outcome = request.plan.selection.but(outcome=NumericOutcome(name=request.target))
    has_labels = request.target in site.table(with_outcome.id_column)
    own_labels = Footprint(reads=with_outcome, further_uses=(LabelsUse.of(with_outcome),) if has_labels else ())
    return Footprint(
        further_uses=(_overlap(request.plan),), optional=(OptionalPart(own_labels, {"own_labels": False}),)
    )


@answers(Learn, _learn_footprint)
def learn(site: Site, request: Learn) -> Answer:
    plan = request.plan
    overlap = _on_overlap(site, request.plan)
    means = overlap.z.mean(axis=0)
    taught = _taught_weights(overlap.z - means, request)
    intercept = request.teaching.mean - float(means @ taught)
    lesson = Lesson(intercept=intercept, coefficients=taught, labels=0, trust=1.0, rmse=None, rmse_alone=None)
    if request.own_labels and (rows := labelled_rows(site, request)) and len(rows.train) >= FEWEST_LABELS:
        lesson = _weigh_against_labels(intercept, taught, Design(rows, rows.train, plan).whole)
    return Answer(clear=lesson)


def labelled_rows(site: Site, request: Learn) -> Rows | None:
    selection = request.plan.selection
    return (
        site.rows(selection.but(outcome=NumericOutcome(name=request.target)))
        if request.target in site.table(selection.id_column)
        else None
    )


def _weigh_against_labels(intercept: float, taught: Floats, labelled: Block) -> Lesson:
    """Blend candidate models by how well they predict the learner's own labels.

    Half the prior weight is on the source's model being right, intercept and all. The other half is on ridge fits with
    a free intercept that shrink toward a multiple of its weights, where the multiple 0 is ridge alone.
    """
    paths = [shrinkage_path(labelled.z, labelled.y, trust * taught) for trust in TRUST_GRID]
    as_taught = Candidate(np.inf, intercept, taught, float(np.mean((labelled.residuals(taught) + intercept) ** 2)))
    candidates = [as_taught, *(candidate for path in paths for candidate in path)]
    best, shares = blend(candidates, len(labelled), np.append(len(candidates) - 1.0, np.ones(len(candidates) - 1)))
    return Lesson(
        intercept=best.intercept,
        coefficients=best.coefficients,
        labels=len(labelled),
        trust=float(shares @ np.append(1.0, np.repeat(TRUST_GRID, len(paths[0])))),
        rmse=best.error**0.5,
        rmse_alone=blend(paths[0], len(labelled))[0].error ** 0.5,
    )
