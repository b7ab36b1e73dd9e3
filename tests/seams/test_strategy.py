"""The contract of a built-in strategy."""

import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

import silofit
from silofit.flower import federation
from silofit_server.analyses.lookup import training_procedure
from silofit_server.rounds import BUILT_IN
from silofit_server.rounds.grid import SummingGrid
from silofit_server.session.checkpoint import Training
from support.wiring import Wiring

every_strategy = pytest.mark.parametrize("name", BUILT_IN)


@every_strategy
def test_its_state_is_all_in_the_checkpoint_and_its_rounds_lower_the_loss(sites, name):
    session = Wiring(sites).session(strategy=name, loss="huber", fraction=0.75)
    survey = training_procedure(session.job).survey(session)

    def made(state=None):
        strategy = BUILT_IN[name](SummingGrid(session, session.job.analysis, survey))
        strategy.sites.begin(state or strategy.first_state())
        return strategy

    def advance(strategy, number):
        state, grid = strategy.state, strategy.sites
        messages = strategy.configure_train(number, ArrayRecord([state.coefficients]), ConfigRecord(), grid)
        arrays, _ = strategy.aggregate_train(number, grid.send_and_receive(messages))
        [state.coefficients], state.round = arrays.to_numpy_ndarrays(), number
        return state

    lasting = made()
    stored = made().state
    for number in (1, 2, 3):
        advance(lasting, number)
        stored = Training.model_validate_json(advance(made(stored), number).model_dump_json())
    assert isinstance(lasting, Strategy) and stored.model_dump_json() == lasting.state.model_dump_json()
    errors = [silofit.fit(sites, "y", strategy=name, rounds=rounds).metrics.rmse for rounds in (1, 40)]
    assert errors[1] < errors[0]


@every_strategy
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_in_flowers_own_loop_it_gives_the_same_bits(sites, name, fraction):
    job = {"strategy": name, "loss": "huber", "rounds": 4, "fraction": fraction}
    with federation(sites, "y", runtime="inline", **job) as ours:
        strategy = ours.strategy()
        model = ours.model(strategy.start(ours.grid, ours.arrays, num_rounds=4).arrays)
    assert model.coefficients == silofit.fit(sites, "y", **job).coefficients
