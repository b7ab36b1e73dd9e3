"""A study: named analyses that run on one connection. A single job is a study of one analysis, which has no name."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.fields import unquoted
from silofit_common.formula.formula import formula_text, parse_formula
from silofit_common.limits import MAX_ANALYSES
from silofit_common.maths.accounting import epsilon_of
from silofit_common.names import key, listing, suggestion
from silofit_common.spec.analyses import Noise
from silofit_common.spec.companions import with_companions
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.linking import (
    StoredOptions,
    check_is_earlier,
    formula_of,
    options_to_validate,
    with_propensity,
)
from silofit_common.spec.options import DESCRIBING, OF_CURVES, OF_RATES, OF_VALIDATION, WRITTEN, Options, flag

UNNAMED = ""
ABOUT_A_STUDY = ("title", "purpose", "analyst")
_KEYS = (*WRITTEN, "same_rows", "labels", *ABOUT_A_STUDY)
_NAME = re.compile(r"\w[\w .-]{0,59}(?<![ .])")
# The names of our own files, and of Windows' devices.
_TAKEN = re.compile(r"(report|tables|study|flow|silofit|submission)\.\w+|con|prn|aux|nul|(com|lpt)\d")


@dataclass(frozen=True)
class Study:
    analyses: dict[str, Job]
    title: str = "A study"
    same_rows: bool = False
    purpose: str = ""
    analyst: str = ""
    labels: dict[str, str] = field(default_factory=dict)  # names to print, for columns and analyses
    models: dict[str, bytes] = field(default_factory=dict)  # the model.json of each stored model that it validates
    guarantee: tuple[float, float] | None = None  # the ε and δ that the analyses share

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls({UNNAMED: job})

    @property
    def only_job(self) -> Job | None:
        """The job, if that is all that the user wrote. Its files lie in the output folder itself."""
        return self.analyses.get(UNNAMED)

    def with_companions(self) -> Iterator[tuple[str, Job]]:
        """Yield each analysis, and then under its name the further ones that it brings with it."""
        for name, job in self.analyses.items():
            yield from ((name, replace(job, analysis=each)) for each in with_companions(job.analysis))

    def changed(self, change: Callable[[Job], Job]) -> Self:
        return replace(self, analyses={name: change(job) for name, job in self.analyses.items()})


def check_name(name: object) -> str:
    """Return the name if it can be that of the analysis's folder, at the server and at each site."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _TAKEN.fullmatch(name.lower()):
        raise InputError(f"{str(name)[:80]!r} cannot name an analysis. Use up to 60 letters, digits, spaces, _ and -.")
    return name


def study_of(keys: Mapping[str, Any], origin: str, stored_model: StoredOptions, options: Mapping[str, Any]) -> Study:
    """Return the study that a file's `keys` state. The options win over those at its top.

    It opens no file: `stored_model` gives a model's options.
    """
    stored = dict(keys)
    options = {name: value for name, value in options.items() if value is not None}
    labels = stored.pop("labels", {})
    if "analysis" in stored:
        study = _study_of_analyses(stored, origin, stored_model, options)
    else:
        study = Study.of(linked_job({}, stored | options, {}, stored_model))
    return replace(study, labels=_checked_labels(labels, study, origin))


def _checked_labels(labels: Any, study: Study, origin: str) -> dict[str, str]:
    """Return the labels. In TOML every key below [labels] is one, so refuse any that was meant for the study."""
    analyses = (job.analysis for job in study.analyses.values())
    in_use = set(map(key, [*study.analyses, *(column for each in analyses for column in each.named_columns)]))
    for name in labels if isinstance(labels, dict) else ():
        if name.lower().replace("-", "_") in _KEYS and key(name) not in in_use:
            raise InputError(
                f"{origin}: {name} stands below [labels], so it would be a label and have no effect. Move that line "
                f'above [labels]. If it is the label of a column, write its key as "`{name}`".'
            )
    if not isinstance(labels, dict) or not all(isinstance(each, str) and len(each) <= 300 for each in labels.values()):
        raise InputError(f'{origin}: labels is a table of short texts, as in labels = {{ age = "Age, years" }}.')
    return {unquoted(name): label for name, label in labels.items()}


def _study_of_analyses(
    stored: dict[str, Any], origin: str, stored_model: StoredOptions, options: Mapping[str, Any]
) -> Study:
    listed = _listed_analyses(stored.pop("analysis"), origin)
    about = {name: stored.pop(name) for name in ABOUT_A_STUDY if name in stored}
    same_rows = stored.pop("same_rows", False)
    if not all(isinstance(each, str) and len(each) <= 2000 for each in about.values()) or not isinstance(
        same_rows, bool
    ):
        raise InputError(f"{origin}: title, purpose and analyst are short texts, and same_rows is true or false.")
    defaults = stored | dict(options)
    problems = [
        f"{origin}: a study has no key '{name}'.{suggestion(name, _KEYS)}" for name in defaults if name not in WRITTEN
    ]
    defaults = {name: value for name, value in defaults.items() if name in WRITTEN}
    jobs: dict[str, Job] = {}
    failed: set[str] = set()
    for name, own in listed.items():
        if {str(own.get("propensity")), str(own.get("validate"))} & failed:
            failed.add(name)
            continue
        try:
            jobs[name] = linked_job(_meanings_for(name, listed, defaults), own, jobs, stored_model, in_a_study=True)
            if jobs[name].analysis.joined:
                raise InputError("a study's analyses are horizontal. Run this one by itself.")
        except InputError as error:
            failed.add(name)
            problems.append(f"{origin}, analysis '{name}': {error}")
    if problems:
        raise InputError("\n".join(problems))
    _check_options_apply(options, listed, origin)
    study = Study(jobs, same_rows=same_rows, **about)
    noise = next(iter(jobs.values())).analysis.noise
    if noise and same_rows:
        raise InputError(f"{origin}: same_rows cannot go with epsilon.")
    if noise:
        return _sharing_one_budget(study, noise)
    return _on_same_rows(study) if same_rows else study


def _listed_analyses(tables: Any, origin: str) -> dict[str, dict[str, Any]]:
    """Return each [[analysis]] table's own keys, by its name."""
    is_list = isinstance(tables, list) and all(isinstance(each, dict) for each in tables)
    if not is_list or not 0 < len(tables) <= MAX_ANALYSES:
        raise InputError(f"{origin}: a study has 1 to {MAX_ANALYSES} analyses, each under [[analysis]].")
    listed: dict[str, dict[str, Any]] = {}
    for place, table in enumerate(tables, 1):
        own = {name.lower().replace("-", "_"): value for name, value in table.items()}
        if own.keys() & {"epsilon", "dp_delta"}:
            raise InputError(f"{origin}: a study has one epsilon, at the top, which its analyses share equally.")
        if "name" not in own:
            raise InputError(f"{origin}: analysis {place} has no name.")
        name = check_name(own.pop("name"))
        if key(name) in map(key, listed):
            raise InputError(f"{origin}: two analyses are named '{name}'.")
        listed[name] = own
    return listed


def _check_options_apply(options: Iterable[str], listed: Mapping[str, Mapping[str, Any]], origin: str) -> None:
    """Refuse an option of the command line that no analysis takes, and name the analyses that keep their own."""
    for option in options:
        with_their_own = [name for name, own in listed.items() if option in own]
        ignoring = [name for name, own in listed.items() if option not in _defaults_for(own)]
        if {*with_their_own, *ignoring} == set(listed):
            raise InputError(
                f"{flag(option)} is only a default for a study, and no analysis of {origin} would take it."
            )
        if with_their_own:
            say(f"{flag(option)} is only a default for a study, so it does not apply to {listing(with_their_own)}.")


def _defaults_for(own: Mapping[str, Any]) -> set[str]:
    """Return the options that an analysis with these keys takes from its study."""
    if "describe" in own:
        return set(DESCRIBING)
    if "curves" in own:
        return set(OF_CURVES)
    if "rates" in own:
        return set(OF_RATES)
    if "validate" in own:
        return set(OF_VALIDATION)
    applying = set(Options.model_fields) - {"by", "times", "bands", "per", "standard"}
    if "formula" in own:
        return applying - {"target", "features"}
    return applying - {"formula"} if "target" in own else applying


def _meanings_for(name: str, listed: Mapping[str, Mapping[str, Any]], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the study's defaults for one analysis, without an event or a treatment that is about others.

    The event is that of the statuses. In a study with none, it is that of the yes/no outcomes, other than a treatment.
    """
    given = {**defaults, **listed[name]}
    not_its_own = set() if given.get("propensity") else {"treated", "estimand"}
    if defaults.keys() & {"event", "censored"} and not _has_status_with_levels(given):
        is_yes_or_no = given.get("family") == "binomial" and all(
            own.get("propensity") != name for own in listed.values()
        )
        some_have_a_status = any(_has_status_with_levels({**defaults, **own}) for own in listed.values())
        not_its_own |= {"censored"} if is_yes_or_no and not some_have_a_status else {"event", "censored"}
    return {option: value for option, value in defaults.items() if option not in not_its_own}


def _has_status_with_levels(given: Mapping[str, Any]) -> bool:
    try:
        formula = parse_formula(str(given.get("curves") or given.get("rates") or given.get("formula")))
    except InputError:  # it has no formula, or one whose own analysis says what is wrong
        return False
    return bool(formula.times) and formula.response.tree.args[0].kind != "truth"


def linked_job(
    defaults: Mapping[str, Any],
    own: Mapping[str, Any],
    earlier: Mapping[str, Job],
    stored_model: StoredOptions,
    in_a_study: bool = False,
) -> Job:
    """Return one analysis's job, with the defaults that apply to its kind, and what it needs of an `earlier` one."""
    if "config" in own or "propensity_model" in own:
        raise InputError(f"A job has no option '{'config' if 'config' in own else 'propensity_model'}'.")
    applying = _defaults_for(own)
    given = {name: value for name, value in defaults.items() if name in applying or name not in Options.model_fields}
    if own.get("validate"):
        if str(own["validate"]) in earlier:  # it then has that model's rows, unless it has a filter of its own
            given.pop("where", None)
        return make_job(None, True, **options_to_validate(given | dict(own), earlier, stored_model))
    job = make_job(None, in_a_study, **given | dict(own))
    if job.options.propensity is None:
        return job
    check_is_earlier(job.options.propensity, earlier)
    return with_propensity(job, earlier)


def _sharing_one_budget(study: Study, noise: Noise) -> Study:
    share = epsilon_of(noise.cost / len(study.analyses), noise.delta) * (1 - 1e-12)
    return replace(study.changed(lambda job: job.but(epsilon=share)), guarantee=(noise.epsilon, noise.delta))


def _on_same_rows(study: Study) -> Study:
    """Give every analysis the same complete rows. One that fills or imputes keeps its own, unless it is weighted."""
    dropping = [job.options for job in study.analyses.values() if job.options.missing == "drop"]
    models = [text for options in dropping if not options.describe for text in _what_a_row_needs(options)]

    def completed(job: Job) -> Job:
        if job.options.missing != "drop" and not job.options.propensity:
            return job
        return job.but(complete=tuple(dict.fromkeys([*job.options.complete, *models])))

    return study.changed(completed)


def _what_a_row_needs(options: Options) -> list[str]:
    """Return formulas that name all that a row must have to be used."""
    group = parse_formula(options.formula).group if options.formula else None
    roles = [name for name in (options.weights, options.cluster, group) if name and key(name) != "site"]
    subgroups = [f"{each} ~ 1" if "(" in each else formula_text(each, ()) for each in options.subgroups]
    return [formula_of(options), *(formula_text(name, ()) for name in roles), *subgroups]
