import numpy as np
from sklearn.linear_model import RidgeCV

from silofit_common.maths.penalty import Penalty
from silofit_common.maths.shrinkage import shrinkage_path


def test_the_proximal_step_minimises_its_own_objective():
    penalty, grid = Penalty(np.array([0.0, 0.8, 0.8]), np.array([0.0, 0.5, 0.5])), np.linspace(-4, 4, 80001)
    start = np.array([3.0, -2.5, 0.3])
    best = [
        grid[np.argmin((grid - w) ** 2 + a * abs(grid) + b * grid**2)]
        for w, a, b in zip(start, penalty.l1, penalty.l2, strict=True)
    ]
    np.testing.assert_allclose(penalty.proximal(start, 0.5), best, atol=1e-4)
    assert penalty.proximal(start, 0.5)[2] == 0


def test_leave_one_out_errors_equal_scikit_learns():
    random = np.random.default_rng(1)
    x, y = random.normal(size=(30, 6)), random.normal(size=30)
    path = shrinkage_path(x, y, np.zeros(6))
    oracle = RidgeCV([each.strength for each in path], store_cv_results=True).fit(x, y)
    np.testing.assert_allclose([each.error for each in path], oracle.cv_results_.mean(axis=0), rtol=1e-9)
