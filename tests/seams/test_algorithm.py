"""The contract of an Algorithm."""

import numpy as np
import pytest

import silofit
from silofit.flower import federation
from silofit_server.analyses.lookup import training_procedure
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.algorithm import Round
from silofit_server.session.checkpoint import Training
from support.wiring import Wiring

every_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


@every_algorithm
def test_its_state_is_all_in_the_checkpoint_and_its_rounds_lower_the_loss(sites, name):
    wiring = Wiring(sites)
    session = wiring.session(strategy=name, loss="huber")
    regression, ask = training_procedure(session.job), session.federation.ask
    survey = regression.survey(session)

    def made():
        return ALGORITHMS[name](session.job.analysis, survey)

    def advance(algorithm, state, number):
        this = Round(number=number, gradient=np.zeros(len(state.coefficients)) if algorithm.wants_gradient else None)
        state.coefficients = algorithm.step(state, this, ask(algorithm.request(state, this)))
        return state

    lasting = made()
    kept, stored = lasting.start(ask), made().start(ask)
    for number in (1, 2, 3):
        advance(lasting, kept, number)
        stored = Training.model_validate_json(advance(made(), stored, number).model_dump_json())
    assert stored.model_dump_json() == kept.model_dump_json()
    errors = [silofit.fit(sites, "y", strategy=name, rounds=rounds).metrics.rmse for rounds in (1, 40)]
    assert errors[1] < errors[0]


@every_algorithm
def test_in_flowers_own_loop_it_gives_the_same_bits(sites, name):
    job = {"strategy": name, "loss": "huber", "rounds": 4}
    with federation(sites, "y", runtime="inline", **job) as ours:
        strategy = ours.strategy()
        model = ours.model(strategy.start(ours.grid, ours.arrays, num_rounds=4).arrays)
    assert model.coefficients == silofit.fit(sites, "y", **job).coefficients
