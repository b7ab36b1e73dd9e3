from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from silofit_client.training.descent import Descent, train
from silofit_common.design.block import Block
from silofit_common.likelihoods import LOSSES, plain_losses
from silofit_common.likelihoods.loss import Family
from silofit_common.maths.penalty import Penalty

# A site trains the others with NumPy, whatever its backend.
OF_ONE_PREDICTOR = [name for name, loss in LOSSES.items() if len(loss().shape_of(5)) == 1]


@pytest.fixture
def problem():
    random = np.random.default_rng(0)
    z = np.column_stack([np.ones(70), random.normal(size=(70, 4))])
    penalty = Penalty(np.array([0, 0.02, 0.02, 0.02, 0.9]), np.array([0, 0.1, 0.1, 0.1, 0.1]))
    design = Block(z, z @ [1, 2, -1, 0.5, 0] + random.normal(size=70))
    return design, Descent(
        loss=LOSSES["mse"](), step=0.02, batch_size=8, penalty=penalty, anchor=random.normal(size=5), mu=0.3
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("loss", "batch_size"), [*product(plain_losses(), [1, 70]), *product(OF_ONE_PREDICTOR, [8])])
@pytest.mark.parametrize("corrected", [False, True])
def test_backends_agree_on_the_same_batches(problem, backend, loss, batch_size, corrected):
    design, descent = problem
    descent = replace(descent, loss=LOSSES[loss]().rescaled(0.7), batch_size=batch_size)
    if isinstance(descent.loss, Family):  # targets and fitted values that every family can have
        design = replace(design, y=0.4 + 0.02 * design.y, z=design.z * [1, 0.02, 0.02, 0.02, 0.02])
        descent = replace(descent, step=0.004, anchor=np.array([descent.loss.start(0.5), 0.1, 0.0, 0.0, 1.0]))
    if corrected:
        descent = replace(descent, baseline=np.sin(design.y), drift=np.linspace(-1, 1, 5))
    theirs, ours = (train(each, design, descent, 3, np.random.default_rng(1))[0] for each in (backend, "numpy"))
    assert np.abs(ours - descent.anchor).max() > 0.01
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-9)


def test_a_site_out_of_time_sends_the_work_it_has_done(problem):
    weights, partial = train("numpy", *problem, 1000, np.random.default_rng(1), budget=1e-9)
    assert partial
    np.testing.assert_array_equal(weights, train("numpy", *problem, 1, np.random.default_rng(1))[0])
