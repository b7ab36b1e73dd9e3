"""A job: the options that a user wrote, and the typed analysis that they stand for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from silofit_common.errors import InputError
from silofit_common.fields import split_names
from silofit_common.files import read_toml
from silofit_common.formula.formula import parse_formula
from silofit_common.formula.syntax import check_length
from silofit_common.likelihoods import families, plain_losses
from silofit_common.names import key, suggestion
from silofit_common.spec.analyses import Analysis
from silofit_common.spec.models import likelihood_of
from silofit_common.spec.options import LINK_NAMES, SMALLEST_EPSILON, WRITTEN, Options, flag
from silofit_common.spec.parsing import OF_TRAINING_BY_ROUNDS, parse_analysis
from silofit_common.spec.reading import OptionReader
from silofit_common.spec.strategies import EXACT, STRATEGIES, is_own


@dataclass(frozen=True)
class Job:
    options: Options  # for the record: the checkpoint, the result and the messages quote them
    analysis: Analysis  # what runs
    unused: tuple[str, ...]  # the options that the analysis does not read
    notes: tuple[str, ...]  # on those of them that the user wrote
    is_exact_by_default: bool = False  # the user named no strategy

    @classmethod
    def of(cls, options: Options) -> Self:
        """Parse the options. Raises InputError if they cannot go together."""
        reader = OptionReader(options)
        analysis = parse_analysis(reader)
        return cls(options, analysis, tuple(reader.unused), tuple(reader.notes()))

    def but(self, **changes: Any) -> Self:
        """Return the job with some options changed."""
        changed = self.of(self.options.model_copy(update=changes))
        return replace(changed, is_exact_by_default=self.is_exact_by_default and "strategy" not in changes)


def make_job(config: Path | None = None, in_a_study: bool = False, /, **options: Any) -> Job:
    """Return a job from a TOML file and from options, which win. An option that is None is not given."""
    given = read_toml(config) if config else {}
    given |= {name: value for name, value in options.items() if value is not None}
    if "analysis" in given:
        raise InputError(f"{config} is a study, and this takes one job.")
    if unknown := [name for name in given if name not in Options.model_fields]:
        raise InputError(" ".join(f"A job has no option '{name}'.{suggestion(name, WRITTEN)}" for name in unknown))
    if not given.keys() & {"target", "formula", "describe", "curves", "rates"}:
        raise InputError("Name the column to predict with --target or --formula, or give either in a job file.")
    try:
        checked = Options(**_with_implied_options(given))
    except ValidationError as error:
        raise InputError(_what_is_wrong(error, given)) from None
    _check_values(checked)
    if _is_exact_by_default(checked, given, in_a_study):
        return replace(make_job(None, **given, strategy=EXACT), is_exact_by_default=True)
    return Job.of(checked)


def _is_exact_by_default(options: Options, given: dict[str, Any], in_a_study: bool) -> bool:
    if "strategy" in given or options.without_a_model:
        return False
    likelihood = likelihood_of(options)
    if likelihood.needs_exact_fit:
        return True
    if given.keys() & OF_TRAINING_BY_ROUNDS or (options.epsilon and not likelihood.row_loss().quadratic):
        return False
    needs_errors = options.exposure or options.univariable or options.correlation != "independence"
    return in_a_study or options.formula is not None or bool(needs_errors or options.leave_site_out)


def _with_implied_options(given: dict[str, Any]) -> dict[str, Any]:
    """Add what a formula implies: the target, whether there is an intercept, and with Surv() the family.

    A description's first column is its target.
    """
    columns = split_names(given.get("describe"))
    if isinstance(columns, list | tuple) and columns:
        return {"target": columns[0]} | given
    for option in ("curves", "rates"):
        if isinstance(given.get(option), str):
            check_length(flag(option), given[option])
            return given | {"target": parse_formula(given[option]).response.name}
    if given.get("epsilon") and given.get("strategy") in (None, "fedavg", "fedprox"):
        given = {"local_epochs": 1} | given  # with more, a site cannot share its noise
    if not isinstance(given.get("formula"), str):
        return given
    check_length("--formula", given["formula"])
    formula = parse_formula(given["formula"])
    outcome = formula.response.name
    if given.get("features") or key(str(given.get("target", outcome))) != key(outcome):
        raise InputError("--formula takes the place of --target and --features. Give one or the other.")
    family = given.get("family", "cox")
    if formula.times and family in ("cox", "fine-gray"):  # every output then shows that it is stratified
        given = given | {
            "family": family,
            "formula": given["formula"] + " + strata(site)" * (not formula.has_site_strata),
        }
    return given | {"target": outcome} | ({} if formula.intercept else {"no_intercept": True})


def _check_values(options: Options) -> None:
    """Check what the types of the options leave open: the names that are looked up, and two limits."""
    choices = {"loss": plain_losses(), "family": families(), "link": LINK_NAMES, "strategy": [*STRATEGIES, EXACT]}
    for option, names in choices.items():
        value = getattr(options, option)
        if value not in names and not (option == "strategy" and is_own(value)):
            *others, last = map(repr, names)
            raise InputError(f"{flag(option)} cannot be {value!r}: it should be {', '.join(others)} or {last}.")
    if options.epsilon is not None and options.epsilon < SMALLEST_EPSILON:
        raise InputError(f"--epsilon cannot be {options.epsilon:g}: it should be at least {SMALLEST_EPSILON}.")
    for text in options.complete:
        check_length("--complete", text)


def _what_is_wrong(error: ValidationError, given: dict[str, Any]) -> str:
    problems = [each for each in error.errors() if each["type"] != "missing"] or error.errors()
    wanted: dict[str, dict[str, None]] = {}
    for problem in problems:
        text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
        wanted.setdefault(str(problem["loc"][0]), {})[text] = None
    return " ".join(
        f"{flag(name)} cannot be {given.get(name)!r}: it {', or '.join(texts)}." for name, texts in wanted.items()
    )
