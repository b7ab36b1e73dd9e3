"""What a federated fit is held against: the pooled fit, and each site on its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from silofit.launch.local import launch_study
from silofit.launch.order import Launch
from silofit.predict import prediction
from silofit_client.rows.selected import select_rows
from silofit_client.tables.reading import Source
from silofit_common.console import stay_quiet
from silofit_common.errors import SilofitError
from silofit_common.results.fitted import predict
from silofit_common.results.loading import as_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import selection_of
from silofit_common.spec.job import Job
from silofit_common.spec.strategies import EXACT
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.session.store import Store


def as_exact(job: Job) -> Job:
    return job.but(strategy=EXACT, aggregate="mean")


def recorded_fit(sources: Mapping[str, Source], job: Job, how: Launch) -> tuple[ModelFile, Store]:
    """Return the model, and the store that holds its history."""
    outcome = launch_study(sources, Study.of(job), how)
    model = as_kind(ModelFile, outcome.results[UNNAMED], "compare takes a model, and the job is a description.")
    return model, outcome.stores[UNNAMED]


def pooled_fit(sources: Mapping[str, Source], job: Job) -> tuple[ModelFile, float]:
    """Return the fit of the pooled rows, which the exact strategy gives, and its loss."""
    model, store = recorded_fit(sources, as_exact(job), Launch(runtime="inline"))
    return model, next(store.history())["loss"]


def fit_alone(site: str, source: Source, job: Job, pooled: ModelFile) -> ModelFile | None:
    """Return one site's own fit on the pooled model's columns, or None if its rows cannot give one."""
    job = job.but(reference=(), site_effects=False)
    if not job.options.formula:
        job = job.but(features=tuple(pooled.columns), categorical=tuple(pooled.levels))
    try:
        return pooled_fit({site: source}, job)[0]
    except SilofitError:
        return None


@dataclass(frozen=True)
class Errors:
    rmse: float
    mae: float
    test_rmse: float | None


def errors_everywhere(model: ModelFile, sources: Mapping[str, Source], job: Job, pooled: ModelFile) -> Errors:
    """Return a model's errors on every site's rows. A level that it never saw counts as its reference level."""
    selection = selection_of(pooled).but(test_fraction=job.options.test_fraction, seed=job.options.seed)
    train = []
    test = []
    for site, source in sources.items():
        table = source.clean(source.read(), selection.cleaning)
        rows = select_rows(table, selection, site)
        fitted = predict(model, prediction.terms_of(model, table, stay_quiet, unseen_as_reference=True), None)
        train.append(fitted[rows.train] - rows.target(rows.train))
        test.append(fitted[rows.test] - rows.target(rows.test))
    seen = np.concatenate(train)
    unseen = np.concatenate(test)
    return Errors(
        float(np.mean(seen**2) ** 0.5),
        float(np.abs(seen).mean()),
        float(np.mean(unseen**2) ** 0.5) if len(unseen) else None,
    )


def coefficient_error(slopes: Mapping[str, float], wanted: Mapping[str, float], pooled: ModelFile) -> float:
    """Return the distance between the slopes, each times its term's sd, relative to the size of the wanted ones."""
    sds = np.array([term.sd for term in pooled.terms.values()])
    ours, theirs = (np.array([each.get(name, 0.0) for name in pooled.terms]) * sds for each in (slopes, wanted))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1.0))
