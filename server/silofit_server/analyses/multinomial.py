"""Multinomial regression, exact or by rounds. It has a row of coefficients for each class but the reference."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, RunError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.multinomial import Multinomial
from silofit_common.maths.newton import Expansion, Minimum, Newton
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.whitening import find_basis
from silofit_common.names import listing
from silofit_common.results.estimates import Estimates
from silofit_common.results.inference import CovarianceMatrix, Inference
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel, in_class
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.fitting import Expand
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Measure, MeasureHeldOut
from silofit_server.analyses.model_file import level_count_requests, level_counts, model_fields, record_exact_round
from silofit_server.analyses.surveyed import Surveyed
from silofit_server.analyses.training import APPROXIMATE, WIDEST_JUDGED, TrainByOwnStrategy, TrainByRounds, distance_of
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.inference.errors import PENALISED
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.solvers.least_squares import check_enough_rows
from silofit_server.solvers.maximum_likelihood import FLAT, FromTheNullModel, mean_expansion
from silofit_server.survey.outcomes import with_classes
from silofit_server.survey.survey import Survey

MOST_JUDGED = 300  # coefficients. With more, the Hessian would weigh more than all the rounds


def _measure(fit: Fit) -> Measure:
    return (MeasureHeldOut if fit.plan.selection.test_fraction else Measure)(**fit.at_loss)


def _model_of(session: Session, survey: Survey, fit: Fit) -> MultinomialModel:
    """Return the model with its figures of fit."""
    session.federation.stage = Stage("the evaluation")
    plan = fit.plan
    total = session.federation.ask(_measure(fit), need=fit.quorum)
    levels = plan.selection.trees[str(plan.selection.target)].labels[1:]
    one_class = replace(fit, likelihood=SumOfLosses(loss=Multinomial()))
    of_each = {
        level: model_fields(session, survey, replace(one_class, coefficients=row))
        for level, row in zip(levels, fit.coefficients, strict=True)
    }
    test_rows = round(float(total.sums.get("test_rows", 0)))
    own: dict[str, Any] = {
        "intercept": 0.0,
        "class_intercepts": {level: each["intercept"] for level, each in of_each.items()},
        "coefficients": {
            in_class(level, term): slope
            for level, each in of_each.items()
            for term, slope in each["coefficients"].items()
        },
        "deviance": 2 * float(total["loss"]) * plan.mean_weight,
        "accuracy": float(total["hits"][0] / total["rows"]),
        "test_rows": test_rows or None,
        "test_accuracy": float(total["test_hits"][0] / total["test_rows"]) if test_rows else None,
    }
    return MultinomialModel(**of_each[levels[0]] | own)


class _Search:
    """Newton's method over the coefficients of all the classes at once."""

    def __init__(self, ask: Ask, start: Fit) -> None:
        self._ask = ask
        self._start = start
        self._last_rough: Floats | None = None
        self._first = self.expansion(start.parameters)
        self.free = np.ones(start.coefficients.size, bool)

    def expansion(self, parameters: Floats) -> Expansion:
        step = None if self._last_rough is None else parameters - self._last_rough
        total = self._ask(Expand(**self._start.at_likelihood).but(parameters=parameters, last_step=step))
        self._last_rough = parameters if total.is_rough else None
        if total["outside"]:
            raise RunError("The multinomial fit did not converge. No model was saved. Try fewer terms, or add --l2.")
        return mean_expansion(total)

    def leave_out_aliased_terms(self) -> Flags:
        """Return the terms that follow from those before them. Their coefficients stay 0 in every class."""
        count, width = self._start.coefficients.shape
        gram = np.pad(self._first.hessian[:width, :width], (0, 1))
        aliased = find_basis(gram, np.sqrt(np.diag(gram)[:-1]), None, FLAT).aliased
        self.free = np.tile(~aliased, count)
        return aliased

    def whole(self, point: Floats) -> Floats:
        parameters = np.zeros(len(self.free))
        parameters[self.free] = point
        return parameters

    def minimise(self, penalty: Penalty) -> Minimum:
        newton = Newton(
            expand=lambda point: (self.expansion(self.whole(point)) if point.any() else self._first).only(self.free),
            penalty=penalty if penalty.active else None,
            log_likelihood=True,
            may_be_unbounded=True,
            first_step=FromTheNullModel.first_step,
        )
        if (found := newton.minimise(np.zeros(self.free.sum()))) is None:
            raise RunError("The multinomial fit did not converge. No model was saved. Try fewer terms, or add --l2.")
        return found


@dataclass(frozen=True)
class FitMultinomial(Surveyed[ExactRegression, ModelFile]):
    def asks_after_survey(self, plan: Plan) -> list[Request]:
        outline = Fit.outline(plan, self.analysis.model.likelihood)
        return [Expand(**outline.at_likelihood), _measure(outline), *level_count_requests(plan)]

    def run_on(self, session: Session, survey: Survey) -> ModelFile:
        spec = with_classes(self.analysis, survey.plan.selection).model
        if self.analysis.errors == "auto" and survey.has_sampling_weights:
            raise InputError(
                "The weights have fractions, so they may be sampling weights, and a multinomial model has no robust "
                "errors. To count them as people, as R's multinom does, give --errors classical."
            )
        plan = survey.standardised()
        check_enough_rows(spec, plan, survey.rows)
        start = Fit.outline(plan, spec.likelihood)
        check_size(start)
        session.federation.stage = Stage("the exact fit")
        search = _Search(session.federation.ask, start)
        if not spec.penalised and (aliased := search.leave_out_aliased_terms()).any():
            names = np.array(plan.coefficient_names)[aliased]
            session.note(f"{listing(names, 30)} follows from the terms before it, so its coefficient is set to 0.")
        found = search.minimise(_for_each_class(survey.penalty(plan, spec.l1, spec.l2), start))
        coefficients = search.whole(found.point).reshape(start.coefficients.shape)
        fit = replace(start, coefficients=coefficients, participation=dict.fromkeys(survey.sites, 1))
        model = _model_of(session, survey, fit)
        record_exact_round(session, spec, survey, fit, model.deviance / 2 / plan.mean_weight / survey.rows)
        for request in level_count_requests(plan):
            model.level_counts = level_counts(spec, plan, session.federation.ask(request)["level_counts"])
        if spec.penalised:
            model.no_inference_reason = PENALISED
        else:
            _add_inference(session, survey, model, fit, search, found)
        return model


def check_size(fit: Fit) -> None:
    if fit.coefficients.size > WIDEST_JUDGED:
        raise InputError(
            f"The model has {fit.coefficients.size:,} coefficients over its classes, and an exact one may have "
            f"{WIDEST_JUDGED:,}. Merge classes, use fewer terms, or give --strategy fedavg."
        )


def _for_each_class(penalty: Penalty, fit: Fit) -> Penalty:
    return Penalty(*(np.resize(each, fit.coefficients.size) for each in (penalty.l1, penalty.l2)))


def _add_inference(
    session: Session, survey: Survey, model: MultinomialModel, fit: Fit, search: _Search, found: Minimum
) -> None:
    plan = fit.plan
    free = search.free
    names = list(model.places)
    values, vectors = np.linalg.eigh(search.expansion(fit.parameters).only(free).hessian)
    root = vectors / np.sqrt(np.maximum(values, 1e-16 * values[-1]) * survey.rows * plan.mean_weight)
    root *= math.sqrt(variance_factor(plan.selection))
    classes = np.eye(len(fit.coefficients))
    to_data: Any = np.kron(classes, plan.to_data_units())[:, free]
    to_centred = np.kron(classes, np.diag(np.append(np.ones(plan.intercepts), 1 / plan.scale)))[:, free]
    runs_off = found.unbounded.runs_off(to_data) if found.unbounded else np.zeros(len(names), bool)
    if separated := np.array(names)[runs_off].tolist():
        session.note(
            f"Warning: separation. The coefficient of {listing(separated)} has no finite estimate, and gets no "
            "standard error. That happens if nobody at some level is in one of the classes. Merge levels, drop a term, "
            "or add --l2 0.01."
        )
    covariance, centred = ((each @ root) @ (each @ root).T for each in (to_data, to_centred))
    unsure = frozenset([*separated, *np.array(names)[~free].tolist()])
    estimates = Estimates(names, np.array(list(model.values.values())), covariance, math.inf, unsure)
    model.df_resid = max(survey.rows - int(free.sum()), 0)
    model.aic = model.deviance + 2 * int(free.sum())
    model.inference = Inference(kind="classical", sigma=1.0, normal=True, centred_covariance=centred.tolist())
    model.covariance = CovarianceMatrix(terms=names, matrix=covariance.tolist())
    model.standard_errors = estimates.errors
    in_a_group = {term for group in survey.groups.values() for term in group}
    groups = survey.groups | {term: [term] for term in model.terms if term not in in_a_group}
    tested = {label: model.coefficients_of(terms) for label, terms in groups.items()}
    model.tests = estimates.tests_of({label: own for label, own in tested.items() if set(own).isdisjoint(separated)})


class TrainMultinomial(TrainByRounds):
    def evaluation_requests(self, outline: Fit) -> list[Request]:
        return [_measure(outline), Expand(**outline.at_likelihood)]

    def evaluate(self, session: Session, survey: Survey, fit: Fit) -> ModelFile:
        model = _model_of(session, survey, fit)
        model.no_inference_reason = APPROXIMATE
        if fit.penalty and fit.coefficients.size <= MOST_JUDGED:
            total = session.federation.ask(Expand(**fit.at_likelihood), need=fit.quorum)
            if total["rows"] == survey.rows:
                there = mean_expansion(total)
                model.optimum_distance = distance_of(
                    survey, fit, there.hessian, there.gradient, _for_each_class(fit.penalty, fit)
                )
        return model


class TrainMultinomialByOwnStrategy(TrainMultinomial, TrainByOwnStrategy):
    pass
