"""A study: named analyses that run on one connection. Its file's top-level keys are their defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.files import read_toml
from silofit_common.job import DESCRIBING, Job, flag, make_job
from silofit_common.limits import MAX_ANALYSES
from silofit_common.maths.accounting import cost_of, epsilon_of
from silofit_common.names import key, listing, suggestion

_NAME = re.compile(r"\w[\w .-]{0,59}(?<![ .])")
_TAKEN = re.compile(r"(report|tables|study)\.\w+|con|prn|aux|nul|(com|lpt)\d")  # our own files, and Windows' devices
_MODEL_KEYS = ("formula", "target", "features")


@dataclass(frozen=True)
class Study:
    analyses: dict[str, Job]
    title: str = "A study"
    same_rows: bool = False
    guarantee: tuple[float, float] | None = None  # the ε and δ that the analyses share


def check_name(name: object) -> str:
    """An analysis has a folder of its name, at the server and at each site."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _TAKEN.fullmatch(name.lower()):
        raise InputError(f"{str(name)[:80]!r} cannot name an analysis. Use up to 60 letters, digits, spaces, _ and -.")
    return name


def read_work(config: Path | None, **options: Any) -> Job | Study:
    """A study if the file has analyses. Options are then defaults too, and win over the file's own."""
    stored = read_toml(config) if config else {}
    if "analysis" not in stored:
        return make_job(config, **options)
    listed, title, same_rows = stored.pop("analysis"), stored.pop("title", Study.title), stored.pop("same_rows", False)
    if (
        not isinstance(listed, list)
        or not all(isinstance(each, dict) for each in listed)
        or not 0 < len(listed) <= MAX_ANALYSES
    ):
        raise InputError(f"{config}: a study has 1 to {MAX_ANALYSES} analyses, each under [[analysis]].")
    if not isinstance(title, str) or not isinstance(same_rows, bool):
        raise InputError(f"{config}: title is a text, and same_rows is true or false.")
    defaults, analyses = (
        stored | {name: value for name, value in options.items() if value is not None},
        dict[str, Job](),
    )
    for name in defaults.keys() - Job.model_fields.keys():
        raise InputError(
            f"{config}: a study has no key '{name}'.{suggestion(name, [*Job.model_fields, 'same_rows', 'title'])}"
        )
    for number, each in enumerate(listed, 1):
        own = {name.lower().replace("-", "_"): value for name, value in each.items()}
        if own.keys() & {"epsilon", "dp_delta"}:
            raise InputError(f"{config}: a study has one epsilon, at the top, which its analyses share equally.")
        if "name" not in own:
            raise InputError(f"{config}: analysis {number} has no name.")
        if key(name := check_name(own.pop("name"))) in map(key, analyses):
            raise InputError(f"{config}: two analyses are named '{name}'.")
        try:
            analyses[name] = job_among(defaults, own)
        except InputError as error:
            raise InputError(f"{config}, analysis '{name}': {error}") from None
        if analyses[name].joined:
            raise InputError(f"{config}, analysis '{name}': a study's analyses are horizontal. Run this one by itself.")
    for name in (name for name, value in options.items() if value is not None):
        if all(
            name in (each.replace("-", "_") for each in own) or ("describe" in own and name not in DESCRIBING)
            for own in listed
        ):
            raise InputError(f"{flag(name)} is only a default for a study, and no analysis of {config} would take it.")
        if keeping := [each for each, own in zip(analyses, listed, strict=True) if flag(name) in map(flag, own)]:
            say(f"{flag(name)} is only a default for a study, so it does not apply to {listing(keeping)}.")
    first = next(iter(analyses.values()))
    if first.epsilon is None:
        return Study(_on_same_rows(analyses) if same_rows else analyses, title, same_rows)
    if same_rows:
        raise InputError(f"{config}: same_rows cannot go with epsilon.")
    share = epsilon_of(cost_of(first.epsilon, first.dp_delta) / len(analyses), first.dp_delta) * (1 - 1e-12)
    shared = {name: job.model_copy(update={"epsilon": share}) for name, job in analyses.items()}
    return Study(shared, title, guarantee=(first.epsilon, first.dp_delta))


def job_among(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> Job:
    """It takes only the defaults that apply to its kind."""
    if "describe" in own:
        defaults = {name: value for name, value in defaults.items() if name in DESCRIBING}
    replaced = _MODEL_KEYS if "formula" in own else ["formula"] if "target" in own else []
    replaced = [*replaced, *([] if "describe" in own else ["by"])]
    if "config" in own:
        raise InputError("A job has no option 'config'.")
    return make_job(None, **{name: value for name, value in defaults.items() if name not in replaced} | dict(own))


def _on_same_rows(analyses: dict[str, Job]) -> dict[str, Job]:
    """An analysis that fills or imputes missing cells keeps its own rows."""
    dropping = {name: job for name, job in analyses.items() if job.missing == "drop"}
    models = tuple(dict.fromkeys(text for job in dropping.values() if not job.describe for text in _needs(job)))
    return analyses | {
        name: job.model_copy(update={"complete": tuple(dict.fromkeys((*job.complete, *models)))})
        for name, job in dropping.items()
    }


def _needs(job: Job) -> list[str]:
    features = " + ".join(f"`{name}`" for name in job.features) if job.features else "."
    others = (f"`{name}` ~ 1" for name in (job.weights, job.cluster_column) if name)
    return [job.formula or f"`{job.target}` ~ {features}", *others]
