"""Regression across organisations that cannot pool their rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from silofit_common.errors import InputError, RunError, SilofitError

if TYPE_CHECKING:
    from silofit.analyst import status as status
    from silofit.analyst import submit as submit
    from silofit.api import describe as describe
    from silofit.api import fit as fit
    from silofit.api import load as load
    from silofit.api import run_study as run_study
    from silofit.api import validate as validate
    from silofit.estimator import FederatedClassifier as FederatedClassifier
    from silofit.estimator import FederatedRegressor as FederatedRegressor
    from silofit.live import serve as serve
    from silofit.predict.adaptation import adapt as adapt
    from silofit.predict.model import Model as Model

__version__ = "0.2.0"

# Imported on first use, so that `silofit --help` and a site do not pay for them.
_HOMES = {
    "fit": "api",
    "load": "api",
    "describe": "api",
    "run_study": "api",
    "validate": "api",
    "submit": "analyst",
    "status": "analyst",
    "serve": "live",
    "Model": "predict.model",
    "adapt": "predict.adaptation",
    "FederatedClassifier": "estimator",
    "FederatedRegressor": "estimator",
}
# The estimators are left out, since they need scikit-learn.
__all__ = [
    "InputError",
    "RunError",
    "SilofitError",
    *sorted(name for name, home in _HOMES.items() if home != "estimator"),
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'silofit' has no attribute '{name}'")
    return getattr(import_module(f"silofit.{_HOMES[name]}"), name)
