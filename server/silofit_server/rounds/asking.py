"""From a strategy's Flower message to the request that a site can judge.

A message holds the weights and a config. The config's entries replace what the job says.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Message
from pydantic import ValidationError

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import DivergenceError, InputError, first_problem
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.spec.options import Backend
from silofit_common.statistics.training import (
    CONFIG_FIELDS,
    Controls,
    Measure,
    MeasureHeldOut,
    MeasuringRequest,
    Sharing,
    Train,
)
from silofit_common.wire.arrays import weights_in
from silofit_server.rounds.scale import FINE_GRID, SHORT_GRID, thresholds_about
from silofit_server.session.checkpoint import Training
from silofit_server.survey.survey import Survey

GRADIENT = "train.gradient"  # the type of a message that asks for a gradient, in place of local training
# Beside Flower's usual entries, a config may have these. Each is explained with its field of Train.
OUR_CONFIG_FIELDS = {"reach": "reach", "time-budget": "budget"}
# The compiled kernel costs a site about a second to load, and saves about 10 µs on each step.
STEPS_THAT_REPAY_NUMBA = 150_000


def request_in(
    message: Message, analysis: RegressionByRounds, survey: Survey, state: Training, is_own_code: bool
) -> MeasuringRequest:
    arrays = list(message.content.array_records.values())
    config = {name: value for record in message.content.config_records.values() for name, value in record.items()}
    if not arrays:
        raise InputError("The strategy's message holds no ArrayRecord, so the sites have no weights to start from.")
    try:
        coefficients = weights_in(arrays[0], state.coefficients.shape)
        if not np.isfinite(coefficients).all():
            raise DivergenceError("the strategy's weights are no longer finite")
        kind = message.metadata.message_type
        if not kind.startswith("train"):
            return evaluation_request(analysis, state, coefficients)
        measured = _measured(analysis, state, coefficients)
        measured["thresholds"] = (
            () if evaluates_each_round(analysis) else _thresholds(analysis, state.delta, SHORT_GRID)
        )
        if kind == GRADIENT:
            return Measure(**measured, gradient=True)
        return Train(**measured, **_local_work(analysis, survey, state, config, is_own_code))
    except ValueError as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"No site can answer this strategy: {problem}.") from None


def evaluation_request(
    analysis: RegressionByRounds, state: Training, coefficients: Floats, gradient: bool = False
) -> Measure:
    kind = MeasureHeldOut if analysis.model.test_fraction else Measure
    thresholds = _thresholds(analysis, state.delta, FINE_GRID) if evaluates_each_round(analysis) else ()
    return kind(**_measured(analysis, state, coefficients), thresholds=thresholds, gradient=gradient)


def evaluates_each_round(analysis: RegressionByRounds) -> bool:
    """Return whether each round depends on an evaluation at all the sites. A scale then follows those."""
    return analysis.strategy == "fedsvrg" or (analysis.strategy == "fedprox" and analysis.mu == "adaptive")


def _measured(analysis: RegressionByRounds, state: Training, coefficients: Floats) -> dict[str, Any]:
    return {"plan": state.plan, "coefficients": coefficients, "loss": analysis.model.loss.rescaled(state.delta)}


def _thresholds(analysis: RegressionByRounds, scale: float, grid: Floats) -> tuple[float, ...]:
    return thresholds_about(scale, analysis.model.loss, grid) if analysis.model.finds_scale else ()


def _local_work(
    analysis: RegressionByRounds, survey: Survey, state: Training, config: Mapping[str, Any], is_own_code: bool
) -> dict[str, Any]:
    """Return the fields of Train that say how to train."""
    if "lr" not in config:
        raise ValueError("its config has no `lr`. Pass `sites.config` as train_config")
    names = CONFIG_FIELDS | OUR_CONFIG_FIELDS
    fields: dict[str, Any] = {
        "round": 1,
        "epochs": analysis.local_epochs,
        "batch_size": analysis.batch_size,
        "backend": _backend(analysis, survey),
        "any_backend": analysis.backend == "auto",
        "by_own_strategy": is_own_code,
    }
    fields |= {field: config[name] for name, field in names.items() if name in config}
    fields["step"] /= 1 + config.get("lr-decay", 0.0) * max(fields["round"] - 1, 0)
    if state.penalty.active and not config.get("server-penalises"):
        fields["penalty"] = np.array([state.l1, state.l2])
    if "controls" in config:
        fields["controls"] = Controls.unpack(config["controls"])
    if "pooled-gradient" in config:
        fields["pooled_gradient"] = np.frombuffer(config["pooled-gradient"]).reshape(state.coefficients.shape)
    if is_own_code:
        others = (name for name in config if name not in names and name != "lr-decay")
        fields["config"] = {name: config[name] for name in others if not isinstance(config[name], bytes)} or None
    return fields


def with_sharing(request: Train, state: Training, sites: list[str]) -> Train:
    """Add what the own rules of these sites need."""
    pooled = state.memory.get("shared", np.zeros_like(state.coefficients))
    return request.but(sharing=Sharing(pooled=pooled, last={site: state.last_turns.get(site, 0) for site in sites}))


def local_steps(analysis: RegressionByRounds, survey: Survey) -> int:
    """Return the steps in one round at the largest site."""
    return analysis.local_epochs * math.ceil(survey.most_rows / (analysis.batch_size or survey.most_rows))


def _backend(analysis: RegressionByRounds, survey: Survey) -> Backend:
    """`auto` goes by the job and the row counts alone, so a job makes the same choice every time."""
    if analysis.backend != "auto":
        return analysis.backend
    steps = local_steps(analysis, survey) * analysis.rounds * analysis.picked(len(survey.sites)) / len(survey.sites)
    return "numba" if steps >= STEPS_THAT_REPAY_NUMBA else "numpy"


def outline_of_measure(analysis: RegressionByRounds, plan: Plan) -> dict[str, Any]:
    """Return the fields that stand for any round's weights in a manifest."""
    loss = analysis.model.loss
    thresholds = (1.0,) if analysis.model.finds_scale else ()
    return {"plan": plan, "coefficients": np.zeros(loss.shape_of(plan.width)), "loss": loss, "thresholds": thresholds}


def outline_of_evaluation(analysis: RegressionByRounds, plan: Plan, gradient: bool) -> Measure:
    kind = MeasureHeldOut if analysis.model.test_fraction else Measure
    return kind(**outline_of_measure(analysis, plan), gradient=gradient)


def outline_of_training(analysis: RegressionByRounds, plan: Plan, is_paced: bool) -> Train:
    outline = outline_of_measure(analysis, plan)
    return Train(
        **outline,
        round=1,
        epochs=analysis.local_epochs,
        batch_size=analysis.batch_size,
        step=1.0,
        reach=1.0 if is_paced else None,
        sharing=Sharing(pooled=outline["coefficients"], last={}) if analysis.local else None,
    )
