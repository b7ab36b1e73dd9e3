"""What a federated fit is held against: the pooled fit, and each site on its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from silofit.launch.local import launch
from silofit.launch.order import Launch
from silofit.models import prediction
from silofit_client.design.rows import select_rows
from silofit_client.tables.reading import Source
from silofit_common.console import stay_quiet
from silofit_common.design.stored import selection_of
from silofit_common.errors import SilofitError
from silofit_common.job import Job
from silofit_common.results.fitted import predict
from silofit_common.results.model import ModelFile


def pooled_fit(sources: Mapping[str, Source], job: Job) -> tuple[ModelFile, float]:
    """The fit of the pooled rows, which the exact strategy gives, and its loss."""
    outcome = launch(
        sources,
        job.model_copy(update={"strategy": "exact", "fraction": 1.0, "min_sites": None, "aggregate": "mean"}),
        Launch(runtime="inline"),
    )
    return outcome.model, next(outcome.store.history())["loss"]


def fit_alone(site: str, source: Source, job: Job, pooled: ModelFile) -> ModelFile | None:
    """One site's own fit on the pooled model's columns, or None if its rows cannot give one."""
    own = {
        "features": tuple(pooled.columns),
        "categorical": tuple(pooled.levels),
        "reference": (),
        "site_effects": False,
    }
    try:
        return pooled_fit(
            {site: source}, job.model_copy(update={"reference": (), "site_effects": False} if job.formula else own)
        )[0]
    except SilofitError:
        return None


@dataclass(frozen=True)
class Errors:
    rmse: float
    mae: float
    test_rmse: float | None


def errors_everywhere(model: ModelFile, sources: Mapping[str, Source], job: Job, pooled: ModelFile) -> Errors:
    """A model's errors on every site's rows. A level that it never saw counts as its reference level."""
    selection = selection_of(pooled).but(test_fraction=job.test_fraction, seed=job.seed)
    train, test = [], []
    for site, source in sources.items():
        table = source.clean(source.read(), selection.cleaning)
        rows = select_rows(table, selection, site)
        fitted = predict(model, prediction.terms_of(model, table, stay_quiet, unseen_as_reference=True), None)
        train.append(fitted[rows.train] - rows.target(rows.train))
        test.append(fitted[rows.test] - rows.target(rows.test))
    seen, unseen = np.concatenate(train), np.concatenate(test)
    return Errors(
        float(np.mean(seen**2) ** 0.5),
        float(np.abs(seen).mean()),
        float(np.mean(unseen**2) ** 0.5) if len(unseen) else None,
    )


def coefficient_error(slopes: Mapping[str, float], wanted: Mapping[str, float], pooled: ModelFile) -> float:
    """The distance between the slopes, each times its term's sd, relative to the size of the wanted ones."""
    sds = np.array([term.sd for term in pooled.terms.values()])
    ours, theirs = (np.array([each.get(name, 0.0) for name in pooled.terms]) * sds for each in (slopes, wanted))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1.0))
