"""FedDyn (Acar et al. 2021) as a local rule. Each site learns how it pulls away from the others, and cancels that.

    silofit compare sites/*.csv --target y --lr 0.005 --local none,examples/feddyn.py:feddyn --out comparison

The paper's server subtracts the mean of the sites' corrections over α from their mean weights. Here each site does so
itself, with `pooled`.
"""

ALPHA = 1.0


def feddyn(site):
    anchor = site.weights - site.pooled / ALPHA
    correction = site.state.get("correction", 0.0)
    weights = anchor
    for batch in site.batches():
        weights = weights - site.lr * (site.gradient(weights, batch) - correction + ALPHA * (weights - anchor))
    site.state["correction"] = site.shared = correction - ALPHA * (weights - anchor)
    return weights
