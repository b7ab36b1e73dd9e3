"""Where the pickles of estimators from release 0.1 look for `Model`."""

from silofit.models.model import Model as Model
