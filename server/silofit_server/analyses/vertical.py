"""A vertical run: match the ids, build the joint Gram matrix, and solve it as the exact strategy would."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.outcome import is_binary
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import find_basis
from silofit_common.names import joined_by_and, key, listing
from silofit_common.results.model import ModelFile
from silofit_common.results.other_models import VerticalModel
from silofit_common.results.sites import Metrics
from silofit_common.spec.analyses import Vertical
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold
from silofit_server.analyses.joined import Joining
from silofit_server.analyses.model_file import model_fields, record_exact_round
from silofit_server.analyses.rare_pairs import refuse_rare_pairs
from silofit_server.federation.crossing import CROSS_NOISE, cross_products, crossing_request
from silofit_server.federation.matching import match_ids
from silofit_server.inference.covariance import Classical, Evidence
from silofit_server.inference.errors import add_inference
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.least_squares import check_enough_rows, column_sizes, penalised_least_squares, squared_error
from silofit_server.survey.columns import Catalogue
from silofit_server.survey.selection import parts_of_filter, select_model
from silofit_server.survey.survey import Survey
from silofit_server.survey.terms import check_terms


class FitVertically(Joining[Vertical]):
    def select(self, catalogue: Catalogue, note: Say) -> Selection:
        holds_outcome = bool(catalogue.having(self.analysis.anchor))
        return select_model(self.analysis, catalogue, note, holds_outcome).with_join(match_ids=self.analysis.match_ids)

    def asks_after_survey(self, plan: Plan) -> list[Request]:
        folds = self.analysis.model.folds or 1
        requests: list[Request] = [Gram(plan=plan, folds=folds), crossing_request(plan, folds)]
        if self.analysis.model.test_fraction:
            requests.append(Gram(plan=plan.but(selection=plan.selection.with_join(held_out=True))))
        return requests

    def run(self, session: Session) -> ModelFile:
        spec = self.analysis.model
        greetings, everything = self.greet_parties(session)
        _check_each_part_has_one_owner(self.analysis, everything)
        holder = everything.having(self.analysis.anchor)[0]
        selections = self.selections(greetings, session.note)
        overlap = match_ids(session.federation, selections)
        offered = listing(f"{each.count:,} at {party}" for party, each in overlap.offered.items())
        session.note(f"The parties share {overlap.rows:,} ids among their complete rows ({offered}).")
        for doubt in overlap.doubts(self.analysis):
            session.note(doubt)
        matched = {party: each.with_join(matched=True) for party, each in selections.items()}
        surveys = self.survey_parties(session, matched)
        for party, each in surveys.items():
            if party != holder and not each.plan.terms:
                raise InputError(f"Site '{party}' brings no feature to the model. Leave it out, or give it a term.")
        survey = _joint_survey(surveys, holder)
        if is_binary(survey.target_mean, survey.target_sd):
            session.note(
                f"'{survey.plan.selection.target}' is yes or no, and this is least squares. A prediction is a "
                "score that ranks people. It is no probability, and may lie outside 0 to 1. The label holder can turn "
                "scores into probabilities with `silofit calibrate`."
            )
        plan = survey.standardised()
        rows = survey.rows
        check_enough_rows(spec, plan, rows)
        grams, counts = _joint_grams(session, surveys, holder, rows, spec.folds or 1)
        gram = grams.sum(axis=0) / rows
        basis = None
        chosen = None
        if spec.penalised:
            # Rounding can leave the matrix just short of positive when two parties hold the same column.
            terms = np.arange(plan.intercepts, plan.width)
            grams[:, terms, terms] *= 1 + CROSS_NOISE
            coefficients, chosen = penalised_least_squares(spec, survey, plan, grams, counts)
        else:
            basis = find_basis(gram, column_sizes(survey, plan), None, CROSS_NOISE)
            coefficients = basis.least_squares()
        error = squared_error(gram, coefficients)
        fit = Fit(
            plan=plan,
            coefficients=coefficients,
            likelihood=spec.likelihood,
            spread=error**0.5,
            participation=dict.fromkeys(surveys, 1),
            basis=basis,
            cross_validation=chosen,
        )
        record_exact_round(session, spec, survey, fit, error)

        declared = {party: each.declared[party] for party, each in surveys.items()}
        model = VerticalModel(
            **model_fields(session, survey.but(declared=declared), fit),
            owners={term.name: party for party, each in surveys.items() for term in each.plan.terms},
            label_holder=holder,
            overlap=overlap.rows,
        )
        model.metrics = Metrics(
            rows=rows, rmse=error**0.5, r2=1 - error / survey.target_sd**2 if survey.target_sd else None
        )
        for party, record in model.sites.items():
            record.unmatched = overlap.offered[party].count - overlap.rows
            record.dropped += record.unmatched
        if held_out := overlap.rows - rows:
            model.test_metrics = _held_out_error(session, surveys, holder, held_out, fit)
        add_inference(
            model,
            survey,
            fit,
            Classical(),
            Evidence(rows=rows, loss=fit.loss, squares=error * rows, sums={}),
            session.note,
        )
        return model


def _held_out_error(session: Session, surveys: dict[str, Survey], holder: str, rows: int, fit: Fit) -> Metrics | None:
    try:
        [test], _ = _joint_grams(session, surveys, holder, rows, 1, held_out=True)
    except InputError as error:
        session.note(f"There is no held-out error. {str(error).splitlines()[0]}")
        return None
    squares = squared_error(test / rows, fit.coefficients)
    spread = test[-1, -1] / rows - (test[0, -1] / rows) ** 2
    r2 = 1 - squares / spread if fit.plan.intercept and spread > 0 else None
    return Metrics(rows=rows, rmse=squares**0.5, r2=r2)


def _check_each_part_has_one_owner(analysis: Vertical, everything: Catalogue) -> None:
    formula = analysis.model.formula
    ids = {key(analysis.id_of(party)) for party in everything.sites}
    for name in everything.names.values() if formula.has_dot else analysis.named_columns:
        owners = everything.having(name)
        if len(owners) > 1 and key(name) not in ids:
            raise InputError(
                f"Column '{name}' is at {listing(owners)}. In vertical mode each column has one owner: rename one."
            )
    parts = {formula.response.name: formula.response.tree.columns}
    parts |= {f"The filter's part {each}": each.columns for each in parts_of_filter(analysis)}
    others = (name for column, name in everything.names.items() if column not in analysis.reserved_columns)
    for term in formula.with_dot(others).terms:
        parts[":".join(each.name for each in term)] = [column for each in term for column in each.tree.columns]
    for name, columns in parts.items():
        owners = sorted({everything.having(column)[0] for column in columns})
        if len(owners) > 1:
            raise InputError(
                f"{name} needs columns from {joined_by_and(owners)}. In vertical mode it must be one party's."
            )


def _joint_survey(surveys: dict[str, Survey], holder: str) -> Survey:
    """Return the survey that the joined table would have given."""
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
    """Return [1 Z y]'[1 Z y] for each fold. A party sends its own block, and those between parties come from masks."""
    first = surveys[holder].plan.intercepts
    plans = {
        party: each.standardised().but(selection=each.plan.selection.with_join(held_out=held_out))
        for party, each in surveys.items()
    }
    width = first + sum(len(plan.terms) for plan in plans.values()) + 1
    grams = np.zeros((folds, width, width))
    places = {}
    start = first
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
        refuse_rare_pairs(session.federation, surveys, plans, int(counts[index]), fold)
        for (a, b), block in cross_products(session.federation, plans, norms, int(counts[index]), fold).items():
            gram[np.ix_(places[a], places[b])] = block
            gram[np.ix_(places[b], places[a])] = block.T
    return grams, counts.astype(np.float64)
