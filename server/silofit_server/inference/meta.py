"""Random-effects meta-analysis by REML, with Knapp and Hartung's interval, as in R's metafor."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.sections import Heterogeneity


def meta_analysis(sites: dict[str, tuple[float, float]]) -> Heterogeneity:
    from scipy.optimize import minimize_scalar
    from scipy.special import chdtrc

    estimates, errors = np.array(list(sites.values())).T
    count = len(sites)
    precisions = errors**-2

    def pooled(tau2: float) -> tuple[float, Floats]:
        weights = 1 / (errors**2 + tau2)
        return float(weights @ estimates / weights.sum()), weights

    def criterion(tau: float) -> float:
        mean, weights = pooled(tau**2)
        return float(np.log(weights.sum()) - np.log(weights).sum() + weights @ (estimates - mean) ** 2)

    # The criterion may have several minima, so a grid finds the lowest before it is refined.
    grid = np.append(0.0, np.geomspace(errors.min() / 1e3, 2 * (np.ptp(estimates) + errors.min()), 100))
    best = int(np.argmin([criterion(each) for each in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(criterion, bounds=bounds, method="bounded", options={"xatol": 1e-10 * bounds[1]})
    tau2 = float(found.x) ** 2 if best else 0.0
    (mean, weights) = pooled(tau2)
    q = float(precisions @ (estimates - pooled(0.0)[0]) ** 2)
    typical = (count - 1) * precisions.sum() / (precisions.sum() ** 2 - precisions @ precisions)
    return Heterogeneity(
        estimate=mean,
        se=(weights @ (estimates - mean) ** 2 / (count - 1) / weights.sum()) ** 0.5,
        df=count - 1,
        tau2=tau2,
        q=q,
        q_p=float(chdtrc(count - 1, q)),
        i2=tau2 / (tau2 + typical),
        sites=sites,
    )
