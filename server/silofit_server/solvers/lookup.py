"""The solver of an exact fit, by the name that its loss gives."""

from silofit_server.solvers.least_squares import LeastSquares
from silofit_server.solvers.maximum_likelihood import FromAGuess, FromTheNullModel
from silofit_server.solvers.robust import ByGradients, QuantileSolver
from silofit_server.solvers.smoothing import BySmoothing

SOLVERS: dict[str, type[LeastSquares]] = {
    "least-squares": LeastSquares,
    "newton": FromTheNullModel,
    "reweighting": FromAGuess,
    "quasi-newton": ByGradients,
    "quantile": QuantileSolver,
    "smoothing": BySmoothing,
}
