"""Where the pickles of estimators from release 0.1 look for the model's classes."""

from silofit_common.results.model import *  # noqa: F403
