"""one local Huber epoch with B = 32, shuffle included"""

import warnings

import numpy as np
import torch
from sklearn.linear_model import SGDRegressor

from benchmarks.measure import medians, report
from silofit_client.training.descent import Descent, train
from silofit_common.design.block import Block
from silofit_common.likelihoods.residuals import Huber
from silofit_common.maths.penalty import Penalty

DELTA, STEP, BATCH = 1.35, 0.01, 32


def numpy_loop(x, y, random):
    w, b, order = np.zeros(x.shape[1]), 0.0, random.permutation(len(y))
    for start in range(0, len(y), BATCH):
        rows = order[start : start + BATCH]
        batch = x[rows]
        slopes = np.clip(batch @ w + b - y[rows], -DELTA, DELTA)
        w -= STEP * (slopes @ batch) / len(rows)
        b -= STEP * slopes.mean()
    return w


def torch_loop(x, y):
    layer, loss = torch.nn.Linear(x.shape[1], 1, dtype=torch.float64), torch.nn.HuberLoss(delta=DELTA)
    optimiser = torch.optim.SGD(layer.parameters(), lr=STEP)
    for rows in torch.randperm(len(y)).split(BATCH):
        optimiser.zero_grad()
        loss(layer(x[rows])[:, 0], y[rows]).backward()
        optimiser.step()


def python_loop(x, y, random):
    w, order = [0.0] * len(x[0]), random.permutation(len(y)).tolist()
    for start in range(0, len(y), BATCH):
        gradient = [0.0] * len(w)
        for row in order[start : start + BATCH]:
            slope = max(-DELTA, min(DELTA, sum(a * b for a, b in zip(x[row], w, strict=True)) - y[row]))
            gradient = [g + slope * a for g, a in zip(gradient, x[row], strict=True)]
        w = [each - STEP * g / BATCH for each, g in zip(w, gradient, strict=True)]


def problem(rows, features):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, features))
    y, zeros = x @ np.linspace(-1, 1, features) + random.normal(size=rows), np.zeros(features + 1)
    design = Block(np.column_stack([np.ones(rows), x]), y)
    descent = Descent(loss=Huber(delta=DELTA), step=STEP, batch_size=BATCH, penalty=Penalty(zeros, zeros), anchor=zeros)

    def ours(backend):
        return train(backend, design, descent, 1, random)[0]

    assert np.abs(ours("numba")[1:] - numpy_loop(x, y, random)).max() < 0.15, "the two did not do the same work"
    return x, y, random, ours


def main():
    warnings.simplefilter("ignore")
    x, y, random, ours = problem(50_000, 20)
    sgd = SGDRegressor(loss="huber", epsilon=DELTA, penalty=None, max_iter=1, tol=None)
    tensors, lists = (torch.tensor(x), torch.tensor(y)), (x.tolist(), y.tolist())
    quick = {"numba": lambda: ours("numba"), "loop": lambda: numpy_loop(x, y, random), "sgd": lambda: sgd.fit(x, y)}
    slow = {
        "numpy": lambda: ours("numpy"),
        "torch": lambda: torch_loop(*tensors),
        "python": lambda: python_loop(*lists, random),
    }
    took = medians(quick, 31) | medians(slow, 5)
    report("50,000 × 20, numba", took["numba"], "NumPy loop", took["loop"], at_least=10)
    report("50,000 × 20, numba", took["numba"], "torch SGD loop", took["torch"], at_least=100)
    report("50,000 × 20, numba", took["numba"], "SGDRegressor", took["sgd"], at_least=3)
    report("50,000 × 20, NumPy backend", took["numpy"], "per-row Python loop", took["python"])
    x, y, random, ours = problem(1_000_000, 50)
    took = medians({"numba": lambda: ours("numba"), "loop": lambda: numpy_loop(x, y, random)}, 7)
    report("1,000,000 × 50, numba", took["numba"], "NumPy loop", took["loop"], at_least=5)
