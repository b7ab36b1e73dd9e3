"""Running many settings on the same sites."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from silofit.launch.local import launch
from silofit.launch.order import Launch
from silofit.study.baselines import Errors, coefficient_error, errors_everywhere, fit_alone, pooled_fit
from silofit_client.tables.reading import Source
from silofit_common.console import Say
from silofit_common.errors import DivergenceError, InputError
from silofit_common.files import read_toml
from silofit_common.job import Job, make_job
from silofit_common.names import as_number
from silofit_common.results.model import ModelFile

# The options that take lists, with their short names in a label.
LISTED = {
    "strategy": "", "loss": "", "fraction": "C=", "local_epochs": "E=", "batch_size": "B=", "mu": "μ=", "lr": "η=",
    "rounds": "T=", "delta": "δ=", "l1": "l1=", "l2": "l2=", "scaling": "", "stragglers": "stragglers=",
}  # fmt: skip
_LOCAL_WORK = ("local_epochs", "batch_size", "stragglers")
IGNORED_BY = {
    "fedavg": ("mu",),
    "fedsvrg": ("mu",),
    "fedsgd": ("mu", *_LOCAL_WORK),
    "exact": ("mu", "fraction", "lr", "rounds", *_LOCAL_WORK),
}
OBJECTIVE = ("loss", "delta", "l1", "l2", "scaling")
MOST_SETTINGS = 500


@dataclass(frozen=True)
class Setting:
    label: str
    objective: str  # the part of the label that the pooled fit depends on
    job: Job
    stragglers: float


@dataclass(frozen=True)
class Result:
    label: str
    kind: str  # federated, pooled or alone
    seed: int
    job: Job
    stragglers: float = 0.0
    errors: Errors | None = None  # None if it diverged, or if the site cannot fit alone
    excess_loss: float | None = None  # above the pooled fit's, as a share of it
    coefficient_error: float | None = None
    exchanges: int | None = None
    curve: list[float] = field(default_factory=list)  # the excess loss after each round


def settings_from(config: Path | None, options: Mapping[str, Any], stragglers: str) -> list[Setting]:
    given = (read_toml(config) if config else {}) | dict(options) | {"stragglers": stragglers}
    lists = {
        n: given[n] if isinstance(given[n], list) else [v.strip() for v in str(given[n]).split(",")]
        for n in LISTED
        if n in given
    }
    settings: dict[str, Setting] = {}
    for values in itertools.product(*lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        for name in IGNORED_BY.get(chosen.get("strategy", "fedavg"), ()):
            chosen.pop(name, None)
        parts = {
            name: f"{LISTED[name]}{value}"
            for name, value in chosen.items()
            if len(lists[name]) > 1 and name != "strategy"
        }
        if (share := as_number(str(chosen.pop("stragglers", 0)))) is None or not 0 <= share < 1:
            raise InputError("--stragglers takes shares from 0 to below 1, such as 0,0.5,0.9.")
        job = make_job(None, **{name: value for name, value in given.items() if name not in LISTED} | chosen)
        if job.joined:
            raise InputError("compare is for horizontal runs.")
        label = " ".join([job.strategy, *parts.values()])
        settings[label] = Setting(
            label, "".join(f" {part}" for name, part in parts.items() if name in OBJECTIVE), job, share
        )
        if len(settings) > MOST_SETTINGS:
            raise InputError(f"The lists make more than the limit of {MOST_SETTINGS} settings.")
    return list(settings.values())


def compare(
    sources: Mapping[str, Source],
    settings: list[Setting],
    seeds: int,
    say: Say,
    alone: bool = True,
    policy: Path | None = None,
) -> list[Result]:
    sources = {site: Source(source.read(), source.options) for site, source in sources.items()}
    results: list[Result] = []
    baselines: list[Result] = []
    pooled: dict[tuple[str, int], tuple[ModelFile, float]] = {}
    for number, setting in enumerate(settings, 1):
        say(f"{number}/{len(settings)}  {setting.label}")
        for seed in range(setting.job.seed, setting.job.seed + seeds):
            job = setting.job.model_copy(update={"seed": seed})
            which = setting.objective, seed if job.test_fraction or job.cv else -1  # else the seed does not move it
            if which not in pooled:
                pooled[which] = pooled_fit(sources, job)
                baselines += _baselines(sources, job, setting.objective, pooled[which][0], alone)
            results.append(_run(sources, replace(setting, job=job), policy, *pooled[which]))
    return results + sorted(baselines, key=lambda each: each.kind != "pooled")


def _run(
    sources: Mapping[str, Source], setting: Setting, policy: Path | None, pooled: ModelFile, best: float
) -> Result:
    job = setting.job
    result = Result(setting.label, "federated", job.seed, job, setting.stragglers)
    try:
        outcome = launch(sources, job, Launch(runtime="inline", stragglers=setting.stragglers, policy=policy))
    except DivergenceError:
        return result
    model, curve = outcome.model, [entry["loss"] / (best or 1.0) - bool(best) for entry in outcome.store.history()]
    errors, distance = errors_everywhere(model, sources, job, pooled), coefficient_error(model, pooled)
    return replace(
        result, errors=errors, excess_loss=curve[-1], coefficient_error=distance, exchanges=model.exchanges, curve=curve
    )


def _baselines(sources: Mapping[str, Source], job: Job, objective: str, pooled: ModelFile, alone: bool) -> list[Result]:
    results = [
        Result(f"pooled{objective}", "pooled", job.seed, job, errors=errors_everywhere(pooled, sources, job, pooled))
    ]
    for site, source in sources.items() if alone else ():
        own = fit_alone(site, source, job, pooled)
        errors = errors_everywhere(own, sources, job, pooled) if own else None
        results.append(Result(f"{site} alone{objective}", "alone", job.seed, job, errors=errors))
    return results
