"""What a federated fit is held against: the pooled fit, and each site on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from silofit.launch.local import launch_study
from silofit.launch.order import Launch
from silofit.predict import prediction
from silofit_client.rows.selected import select_rows
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.console import stay_quiet
from silofit_common.errors import SilofitError
from silofit_common.results.fitted import predict
from silofit_common.results.loading import as_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.multinomial import MultinomialModel
from silofit_common.results.stored_design import selection_of
from silofit_common.results.terms import term_of
from silofit_common.spec.job import Job
from silofit_common.spec.strategies import EXACT
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.session.store import Store


def as_exact(job: Job) -> Job:
    return job.but(strategy=EXACT, aggregate="mean", local=None)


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
    """A model of classes has accuracies. If they are more than two, it has nothing else."""

    rmse: float | None = None
    mae: float | None = None
    test_rmse: float | None = None
    accuracy: float | None = None
    test_accuracy: float | None = None


class Judge:
    """It gives a model's errors on every site's rows. A level that a model never saw counts as its reference level."""

    def __init__(self, sources: Mapping[str, Source], job: Job, pooled: ModelFile) -> None:
        selection = selection_of(pooled).but(test_fraction=job.options.test_fraction, seed=job.options.seed)
        self._pooled = pooled
        self._tables = {site: source.clean(source.read(), selection.cleaning) for site, source in sources.items()}
        self._rows = [select_rows(table, selection, site) for site, table in self._tables.items()]
        self._targets = [
            np.concatenate([rows.target(getattr(rows, part)) for rows in self._rows]) for part in ("train", "test")
        ]
        self._pooled_terms = self._terms_of(pooled)

    def _terms_of(self, model: ModelFile) -> list[Floats]:
        """Return the model's terms in the training rows, and in the held-out ones."""
        terms = [
            prediction.terms_of(model, table, stay_quiet, unseen_as_reference=True) for table in self._tables.values()
        ]
        return [
            np.vstack([own[getattr(rows, part)] for own, rows in zip(terms, self._rows, strict=True)])
            for part in ("train", "test")
        ]

    def errors_of(self, model: ModelFile) -> Errors:
        pooled = self._pooled
        has_pooled_terms = list(model.terms) == list(pooled.terms) and (model.knots, model.derived) == (
            pooled.knots,
            pooled.derived,
        )
        has_pooled_terms &= all(
            term_of(model.terms[name]) == term_of(each) for name, each in pooled.terms.items() if name in model.terms
        )
        terms = self._pooled_terms if has_pooled_terms else self._terms_of(model)
        if isinstance(model, MultinomialModel):
            hits = [model.probabilities(own).argmax(axis=1) == y for own, y in zip(terms, self._targets, strict=True)]
            return Errors(accuracy=_mean(hits[0]), test_accuracy=_mean(hits[1]))
        seen, unseen = (predict(model, own, None) - y for own, y in zip(terms, self._targets, strict=True))
        squares = [_mean(each**2) for each in (seen, unseen)]
        rmse, test_rmse = (None if each is None else each**0.5 for each in squares)
        accuracies = [_mean(np.abs(each) < 0.5) for each in (seen, unseen)] if model.has_event else [None, None]
        return Errors(rmse, _mean(np.abs(seen)), test_rmse, *accuracies)


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None


def coefficient_error(slopes: Mapping[str, float], wanted: Mapping[str, float], pooled: ModelFile) -> float:
    """Return the distance between the slopes, each times its term's sd, relative to the size of the wanted ones."""
    sds = pooled.sds_by_coefficient
    ours, theirs = (np.array([each.get(name, 0.0) * sd for name, sd in sds.items()]) for each in (slopes, wanted))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1.0))
