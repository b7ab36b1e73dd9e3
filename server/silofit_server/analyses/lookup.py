"""The procedure for each kind of analysis. A new kind is looked up here, and nowhere else."""

from typing import Any

from silofit_common.errors import InputError
from silofit_common.spec.analyses import (
    Analysis,
    Balance,
    Describe,
    ExactRegression,
    Rates,
    RegressionByRounds,
    SurvivalCurves,
    Transfer,
    Validation,
    Vertical,
)
from silofit_common.spec.job import Job
from silofit_common.spec.strategies import OWN
from silofit_server.analyses.balance import CheckBalance
from silofit_server.analyses.correlated import FitCorrelated
from silofit_server.analyses.curves import DrawCurves
from silofit_server.analyses.describing import DescribeRows
from silofit_server.analyses.exact import FitExactly, FitMixed
from silofit_server.analyses.hazards import FitCox, FitFineGray, FitFlexible
from silofit_server.analyses.imputing import FitImputed
from silofit_server.analyses.multinomial import FitMultinomial, TrainMultinomial, TrainMultinomialByOwnStrategy
from silofit_server.analyses.ordinal import FitOrdinal
from silofit_server.analyses.private import DescribeWithNoise, FitExactlyWithNoise, TrainWithNoise
from silofit_server.analyses.procedure import Procedure
from silofit_server.analyses.rates import CountRates
from silofit_server.analyses.training import TrainByOwnStrategy, TrainByRounds
from silofit_server.analyses.transfer import FitByTransfer
from silofit_server.analyses.validating import Validate
from silofit_server.analyses.vertical import FitVertically

WITH_A_BASELINE: dict[str, type[FitExactly]] = {
    "cox-log": FitCox,
    "fine-gray-log": FitFineGray,
    "flexible-log": FitFlexible,
    "ordinal-logit": FitOrdinal,
}


def procedure_for(analysis: Analysis) -> Procedure[Any]:
    match analysis:
        case Describe():
            return DescribeWithNoise(analysis, analysis.noise) if analysis.noise else DescribeRows(analysis)
        case RegressionByRounds() if analysis.model.loss.outcome.is_unordered:
            return (TrainMultinomialByOwnStrategy if analysis.strategy == OWN else TrainMultinomial)(analysis)
        case ExactRegression() if analysis.model.loss.outcome.is_unordered:
            return FitMultinomial(analysis)
        case RegressionByRounds() if analysis.strategy == OWN:
            return TrainByOwnStrategy(analysis)
        case RegressionByRounds():
            return TrainWithNoise(analysis, analysis.noise) if analysis.noise else TrainByRounds(analysis)
        case ExactRegression() if analysis.noise:
            return FitExactlyWithNoise(analysis, analysis.noise)
        case ExactRegression() if analysis.imputations:
            return FitImputed(analysis, _exact_procedure(analysis))
        case ExactRegression():
            return _exact_procedure(analysis)
        case SurvivalCurves():
            return DrawCurves(analysis)
        case Rates():
            return CountRates(analysis)
        case Validation():
            return Validate(analysis)
        case Balance():
            return CheckBalance(analysis)
        case Vertical():
            return FitVertically(analysis)
        case Transfer():
            return FitByTransfer(analysis)
    raise InputError(f"{analysis.title} is no kind of analysis that this server can run.")


def _exact_procedure(analysis: ExactRegression) -> FitExactly:
    if analysis.model.correlation:
        return FitCorrelated(analysis)
    usual = FitMixed if analysis.model.formula.random else FitExactly
    return WITH_A_BASELINE.get(analysis.model.likelihood.kind, usual)(analysis)


def training_procedure(job: Job) -> TrainByRounds:
    """Return the procedure for a Flower strategy of the user's own, which can only train by rounds."""
    analysis = job.analysis
    if not isinstance(analysis, RegressionByRounds) or analysis.noise:
        raise InputError("A Flower strategy takes no epsilon, description, random effects, by_site or imputation.")
    return (TrainMultinomial if analysis.model.loss.outcome.is_unordered else TrainByRounds)(analysis)
