"""A vertical run: match the ids, build the joint Gram matrix, and solve it as the exact strategy would."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan, Selection
from silofit_common.errors import InputError
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import find_basis
from silofit_common.names import joined_by_and, key, listing
from silofit_common.protocol.request import Request
from silofit_common.protocol.survey import Columns
from silofit_common.protocol.training import Fold, Gram
from silofit_common.results.model import Metrics, ModelFile
from silofit_server.analyses.analysis import Analysis
from silofit_server.analyses.joined import Joined
from silofit_server.analyses.outcome import bare_model, record_exact_round
from silofit_server.exact.fit import check_enough_rows, column_sizes, penalised_least_squares
from silofit_server.exact.validation import squared_error
from silofit_server.federation.crossing import CROSS_NOISE, cross_products, crossing_request
from silofit_server.federation.matching import greet, match_ids
from silofit_server.inference.covariance import Classical, Evidence
from silofit_server.inference.linear import add_inference
from silofit_server.session.method import Fit
from silofit_server.session.session import Session
from silofit_server.survey.columns import Catalogue, reserved_columns
from silofit_server.survey.selection import conditions_of, select
from silofit_server.survey.survey import Survey
from silofit_server.survey.terms import check_terms


class Vertical(Joined):
    def asks_after_survey(self, plan: Plan) -> list[Request]:
        held_out = [Gram(plan=plan.but(selection=plan.selection.but(held_out=True)))] * bool(self.job.test_fraction)
        return [Gram(plan=plan, folds=self.job.cv or 1), crossing_request(plan, self.job.cv or 1), *held_out]

    def run(self, session: Session, others: Sequence[Analysis[Any]] = ()) -> ModelFile:
        job = self.job
        greetings = greet(session.federation, job)
        holder, selections = _divide_columns(session, greetings)
        overlap = match_ids(session.federation, selections)
        offered = listing(f"{each.count:,} at {party}" for party, each in overlap.offered.items())
        session.note(f"The parties share {overlap.rows:,} ids among their complete rows ({offered}).")
        for doubt in overlap.doubts(job):
            session.note(doubt)
        matched = {party: each.but(matched=True) for party, each in selections.items()}
        surveys = self.survey_parties(session, greetings, matched, one_model=True)
        for party, each in surveys.items():
            if party != holder and not each.plan.terms:
                raise InputError(f"Site '{party}' brings no feature to the model. Leave it out, or give it a term.")
        survey = _joint_survey(surveys, holder)
        plan, rows = survey.standardised(), survey.rows
        check_enough_rows(session, plan, rows)
        grams, counts = _joint_grams(session, surveys, holder, rows, job.cv or 1)
        gram, basis, validation = grams.sum(axis=0) / rows, None, None
        if job.penalised:
            # Rounding can leave the matrix just short of positive when two parties hold the same column.
            terms = np.arange(plan.intercepts, plan.width)
            grams[:, terms, terms] *= 1 + CROSS_NOISE
            weights, validation = penalised_least_squares(session, survey, plan, grams, counts)
        else:
            basis = find_basis(gram, column_sizes(survey, plan), None, CROSS_NOISE)
            weights = basis.least_squares()
        error = squared_error(gram, weights)
        fit = Fit(
            plan=plan,
            weights=weights,
            loss=self.loss,
            spread=error**0.5,
            participation=dict.fromkeys(surveys, 1),
            basis=basis,
            validation=validation,
        )
        record_exact_round(session, survey, fit, error)

        model = bare_model(
            session, survey.but(declared={party: each.declared[party] for party, each in surveys.items()}), fit
        )
        model.metrics = Metrics(
            rows=rows, rmse=error**0.5, r2=1 - error / survey.target_sd**2 if survey.target_sd else None
        )
        model.owners = {term.name: party for party, each in surveys.items() for term in each.plan.terms}
        for party, record in model.sites.items():
            record.unmatched = overlap.offered[party].count - overlap.rows
            record.dropped += record.unmatched
        model.label_holder, model.overlap = holder, overlap.rows
        if held_out := overlap.rows - rows:
            model.test_metrics = _held_out_error(session, surveys, holder, held_out, fit)
        add_inference(
            model,
            survey,
            fit,
            Classical(),
            Evidence(rows=rows, loss=self.loss, squares=error * rows, sums={}),
            session.note,
        )
        return model


def _held_out_error(session: Session, surveys: dict[str, Survey], holder: str, rows: int, fit: Fit) -> Metrics | None:
    try:
        [test], _ = _joint_grams(session, surveys, holder, rows, 1, held_out=True)
    except InputError as error:
        session.note(f"There is no held-out error. {str(error).splitlines()[0]}")
        return None
    squares, spread = squared_error(test / rows, fit.weights), test[-1, -1] / rows - (test[0, -1] / rows) ** 2
    r2 = 1 - squares / spread if fit.plan.intercept and spread > 0 else None
    return Metrics(rows=rows, rmse=squares**0.5, r2=r2)


def _divide_columns(session: Session, greetings: dict[str, Columns]) -> tuple[str, dict[str, Selection]]:
    job, everything = session.job, Catalogue(greetings)
    everything.check_named(job)
    formula = job.parsed(name for column, name in everything.names.items() if column not in reserved_columns(job))
    ids = {key(job.id_of(party)) for party in greetings}
    for name in (
        *job.named_columns,
        *(() if job.features or (formula and not formula.has_dot) else everything.names.values()),
    ):
        if len(owners := everything.having(everything.spelling(name))) > 1 and key(name) not in ids:
            raise InputError(
                f"Column '{name}' is at {listing(owners)}. In vertical mode each column has one owner: rename one."
            )
    wholes = {job.target: job.outcome_columns} | {
        f"The filter's part {each}": each.columns for each in conditions_of(job)
    }
    for term in formula.terms if formula else ():
        wholes[":".join(each.name for each in term)] = [column for each in term for column in each.tree.columns]
    for name, needed in wholes.items():
        if len(owners := sorted({everything.having(column)[0] for column in needed})) > 1:
            raise InputError(
                f"{name} needs columns from {joined_by_and(owners)}. In vertical mode it must be one party's."
            )
    holder = everything.having(job.outcome_columns[0])[0]
    selections = {}
    for party, columns in greetings.items():
        own = job.features and [name for name in job.features if party in everything.having(name)]
        selections[party] = select(
            job, Catalogue({party: columns}), own, job.target if party == holder else None, session.note
        )
    return holder, selections


def _joint_survey(surveys: dict[str, Survey], holder: str) -> Survey:
    """The survey that the joined table would have given."""
    plans = [each.plan for each in surveys.values()]
    terms = [term for plan in plans for term in plan.terms]
    check_terms(terms)
    selection = surveys[holder].plan.selection.but(
        features=tuple(name for plan in plans for name in plan.selection.features),
        categorical=tuple(name for plan in plans for name in plan.selection.categorical),
        derived=tuple(each for plan in plans for each in plan.selection.derived),
    )
    vectors = {name: np.concatenate([getattr(plan, name) for plan in plans]) for name in ("fill", "centre", "scale")}
    levels = {column: each for plan in plans for column, each in plan.levels.items()}
    return surveys[holder].but(
        plan=surveys[holder].plan.but(selection=selection, terms=tuple(terms), levels=levels, **vectors),
        references={column: level for each in surveys.values() for column, level in each.references.items()},
        sd=np.concatenate([each.sd for each in surveys.values()]),
        **{
            part: {name: value for each in surveys.values() for name, value in getattr(each, part).items()}
            for part in ("groups", "features", "knots", "empty_cells")
        },
    )


def _joint_grams(
    session: Session, surveys: dict[str, Survey], holder: str, rows: int, folds: int, held_out: bool = False
) -> tuple[Floats, Floats]:
    """[1 Z y]'[1 Z y] for each fold. A party sends its own block, and the blocks between parties come from masks."""
    first = surveys[holder].plan.intercepts
    plans = {
        party: each.standardised().but(selection=each.plan.selection.but(held_out=held_out))
        for party, each in surveys.items()
    }
    width = first + sum(len(plan.terms) for plan in plans.values()) + 1
    grams, places, start = np.zeros((folds, width, width)), {}, first
    for party, plan in plans.items():
        places[party] = [*range(start, start + len(plan.terms)), *([width - 1] if party == holder else [])]
        start += len(plan.terms)
        total = session.federation.alone(party)(Gram(plan=plan, folds=folds))
        own = [*range(first), *places[party]]
        for gram, triangle in zip(grams, total["gram"], strict=True):
            gram[np.ix_(own, own)] = symmetric(triangle)[: len(own), : len(own)]
    counts = np.bincount(np.arange(rows) % folds)
    for index, gram in enumerate(grams):
        norms = {party: np.sqrt(np.diag(gram)[place]) for party, place in places.items()}
        fold = Fold(folds=folds, index=index, held_out=True) if folds > 1 else None
        for (a, b), block in cross_products(session.federation, plans, norms, int(counts[index]), fold).items():
            gram[np.ix_(places[a], places[b])], gram[np.ix_(places[b], places[a])] = block, block.T
    return grams, counts.astype(np.float64)
