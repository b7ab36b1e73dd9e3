"""What opens the summary and the report of a run by rounds that ended far from the pooled fit."""

from collections.abc import Mapping

from silofit_common.figures import number
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.result import Result
from silofit_common.spec.options import Options
from silofit_common.spec.strategies import STRATEGIES

FAR = 0.05  # of the slopes' length
_EXACT = "--strategy exact gives the pooled fit itself."


def shortfall(model: ModelFile) -> str | None:
    distance = model.optimum_distance
    if distance is not None and distance > FAR:
        finding = f"its slopes are about {number(100 * distance, 2)}% away"
    elif _is_worse_than_the_mean(model):
        finding = "it predicts worse than the target's mean would"
    else:
        return None
    return f"Warning: this run ended far from the pooled fit: {finding}. {_advice(model.options, model.rounds)}"


def shortfalls(results: Mapping[str, Result]) -> list[str]:
    """Return the warning of each analysis that has one, under its name."""
    found = {name: shortfall(model) for name, model in results_of_kind(ModelFile, results).items()}
    return [f"Analysis '{name}'. {text}" if name else text for name, text in found.items() if text]


def _is_worse_than_the_mean(model: ModelFile) -> bool:
    r2 = model.metrics.r2 if model.metrics else None
    return model.rounds > 1 and model.loss.quadratic and model.has_intercept and r2 is not None and r2 < -0.01


def _advice(options: Options, rounds: int) -> str:
    if options.aggregate != "mean":
        return (
            f"--aggregate {options.aggregate} discounts the sites that differ, whether their data are right or wrong. "
            "If they are right, leave that option out."
        )
    if options.strategy not in STRATEGIES:
        return _EXACT
    if options.lr != "auto" or options.strategy == "fedsgd":
        return f"One step size for all is slow or biased when sites differ. Use --strategy fedavg --lr auto. {_EXACT}"
    if rounds < options.rounds:
        return f"It was stopped early by --target-loss or --patience. {_EXACT}"
    return f"Give more --rounds{', or a larger --fraction' * (options.fraction < 1)}. {_EXACT}"
