"""A study: named analyses that run on one connection. A single job is a study of one analysis, which has no name."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.files import read_toml
from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.limits import MAX_ANALYSES
from silofit_common.maths.accounting import epsilon_of
from silofit_common.names import key, listing, suggestion
from silofit_common.spec.analyses import Noise
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.options import DESCRIBING, OF_CURVES, Options, flag

UNNAMED = ""
ABOUT_A_STUDY = ("title", "purpose", "analyst")
_NAME = re.compile(r"\w[\w .-]{0,59}(?<![ .])")
_TAKEN = re.compile(r"(report|tables|study)\.\w+|con|prn|aux|nul|(com|lpt)\d")  # our own files, and Windows' devices


@dataclass(frozen=True)
class Study:
    analyses: dict[str, Job]
    title: str = "A study"
    same_rows: bool = False
    purpose: str = ""
    analyst: str = ""
    guarantee: tuple[float, float] | None = None  # the ε and δ that the analyses share

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls({UNNAMED: job})

    @property
    def only_job(self) -> Job | None:
        """The job, if that is all that the user wrote. Its files lie in the output folder itself."""
        return self.analyses.get(UNNAMED)

    def changed(self, change: Callable[[Job], Job]) -> Self:
        return replace(self, analyses={name: change(job) for name, job in self.analyses.items()})


def check_name(name: object) -> str:
    """An analysis has a folder of its name, at the server and at each site."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _TAKEN.fullmatch(name.lower()):
        raise InputError(f"{str(name)[:80]!r} cannot name an analysis. Use up to 60 letters, digits, spaces, _ and -.")
    return name


def read_study(config: Path | None, **options: Any) -> Study:
    """From a job file or a study file, and from options, which win over the file's top-level keys."""
    stored = read_toml(config) if config else {}
    if "analysis" not in stored:
        return Study.of(make_job(config, **options))
    listed = _listed_analyses(stored.pop("analysis"), config)
    about = {name: stored.pop(name) for name in ABOUT_A_STUDY if name in stored}
    same_rows = stored.pop("same_rows", False)
    if not all(isinstance(each, str) and len(each) <= 2000 for each in about.values()) or not isinstance(
        same_rows, bool
    ):
        raise InputError(f"{config}: title, purpose and analyst are short texts, and same_rows is true or false.")
    options = {name: value for name, value in options.items() if value is not None}
    defaults = stored | options
    for name in defaults:
        if name not in Options.model_fields:
            nearest = suggestion(name, [*Options.model_fields, "same_rows", *ABOUT_A_STUDY])
            raise InputError(f"{config}: a study has no key '{name}'.{nearest}")

    jobs = {}
    for name, own in listed.items():
        try:
            jobs[name] = job_among(defaults, own, in_a_study=True)
        except InputError as error:
            raise InputError(f"{config}, analysis '{name}': {error}") from None
        if jobs[name].analysis.joined:
            raise InputError(f"{config}, analysis '{name}': a study's analyses are horizontal. Run this one by itself.")
    _check_options_apply(options, listed, config)

    study = Study(jobs, same_rows=same_rows, **about)
    noise = next(iter(jobs.values())).analysis.noise
    if noise and same_rows:
        raise InputError(f"{config}: same_rows cannot go with epsilon.")
    if noise:
        return _sharing_one_budget(study, noise)
    return _on_same_rows(study) if same_rows else study


def _listed_analyses(tables: Any, config: Path | None) -> dict[str, dict[str, Any]]:
    """Each [[analysis]] table's own keys, by its name."""
    is_list = isinstance(tables, list) and all(isinstance(each, dict) for each in tables)
    if not is_list or not 0 < len(tables) <= MAX_ANALYSES:
        raise InputError(f"{config}: a study has 1 to {MAX_ANALYSES} analyses, each under [[analysis]].")
    listed: dict[str, dict[str, Any]] = {}
    for place, table in enumerate(tables, 1):
        own = {name.lower().replace("-", "_"): value for name, value in table.items()}
        if own.keys() & {"epsilon", "dp_delta"}:
            raise InputError(f"{config}: a study has one epsilon, at the top, which its analyses share equally.")
        if "name" not in own:
            raise InputError(f"{config}: analysis {place} has no name.")
        name = check_name(own.pop("name"))
        if key(name) in map(key, listed):
            raise InputError(f"{config}: two analyses are named '{name}'.")
        listed[name] = own
    return listed


def _check_options_apply(options: Iterable[str], listed: Mapping[str, Mapping[str, Any]], config: Path | None) -> None:
    """An option on the command line is only a default, so an analysis that sets its own keeps that."""
    for option in options:
        with_their_own = [name for name, own in listed.items() if option in own]
        ignoring = [name for name, own in listed.items() if option not in _defaults_for(own)]
        if {*with_their_own, *ignoring} == set(listed):
            raise InputError(
                f"{flag(option)} is only a default for a study, and no analysis of {config} would take it."
            )
        if with_their_own:
            say(f"{flag(option)} is only a default for a study, so it does not apply to {listing(with_their_own)}.")


def _defaults_for(own: Mapping[str, Any]) -> set[str]:
    """The options that an analysis with these keys takes from its study."""
    if "describe" in own:
        return set(DESCRIBING)
    if "curves" in own:
        return set(OF_CURVES)
    applying = set(Options.model_fields) - {"by", "times"}
    if "formula" in own:
        return applying - {"target", "features"}
    return applying - {"formula"} if "target" in own else applying


def job_among(defaults: Mapping[str, Any], own: Mapping[str, Any], in_a_study: bool = False) -> Job:
    """The job of one analysis, with those of the defaults that apply to its kind."""
    if "config" in own:
        raise InputError("A job has no option 'config'.")
    applying = _defaults_for(own)
    given = {
        name: value for name, value in defaults.items() if name in applying or name not in Options.model_fields
    } | dict(own)
    return make_job(None, in_a_study, **given)


def _sharing_one_budget(study: Study, noise: Noise) -> Study:
    share = epsilon_of(noise.cost / len(study.analyses), noise.delta) * (1 - 1e-12)
    return replace(study.changed(lambda job: job.but(epsilon=share)), guarantee=(noise.epsilon, noise.delta))


def _on_same_rows(study: Study) -> Study:
    """An analysis that fills or imputes missing cells keeps its own rows."""
    dropping = [job.options for job in study.analyses.values() if job.options.missing == "drop"]
    models = [text for options in dropping if not options.describe for text in _what_a_row_needs(options)]

    def completed(job: Job) -> Job:
        if job.options.missing != "drop":
            return job
        return job.but(complete=tuple(dict.fromkeys([*job.options.complete, *models])))

    return study.changed(completed)


def _what_a_row_needs(options: Options) -> list[str]:
    """As formulas."""
    group = parse_formula(options.formula).group if options.formula else None
    roles = [name for name in (options.weights, options.cluster, group) if name and key(name) != "site"]
    model = options.formula or options.curves or formula_text(options.target, options.features)
    return [model, *(formula_text(name, ()) for name in roles)]
