"""An analysis that rests on another model takes what it needs of that model's options, so that it stands alone.

A site then approves it, and a resumed run checks it, as it does any other.
"""

from collections.abc import Callable, Mapping
from typing import Any

from silofit_common.errors import InputError
from silofit_common.fields import by_column, recodings
from silofit_common.formula.formula import formula_text
from silofit_common.names import key, suggestion
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.options import Options

StoredOptions = Callable[[str], Options]  # of the model in a file
_OF_CELLS = ("na", "recode", "keep_case", "codes")
_OF_A_MODEL = ("family", "link", "power", "loss", "categorical", "reference")
_OF_A_STATUS = {"event", "censored"}


def formula_of(options: Options) -> str:
    return options.formula or options.curves or options.rates or formula_text(options.target, options.features)


def source_of(options: Options) -> str | None:
    """Return the analysis, or the file, that it rests on."""
    return options.propensity or options.validate


def with_propensity(job: Job, earlier: Mapping[str, Job]) -> Job:
    """Return the job with the propensity model's options, its choice of rows, and its way of reading cells."""
    options = job.options
    name = str(options.propensity)
    source = earlier[name]
    changes: dict[str, Any] = {"propensity_model": source.options.model_dump_json(exclude_unset=True)}
    changes["complete"] = _joined(options.complete, source.options.complete, (formula_of(source.options),))
    filters = _joined(*((each,) for each in (source.options.where, options.where) if each))
    changes["where"] = " & ".join(f"({each})" for each in filters) if len(filters) > 1 else next(iter(filters), None)
    changes |= {each: _joined(getattr(source.options, each), getattr(options, each)) for each in _OF_CELLS}
    for option, by_name in (("na", by_column), ("recode", recodings)):
        there, here = by_name(getattr(source.options, option)), by_name(changes[option])
        for column in map(key, source.analysis.own_columns):
            if there.get(column) != here.get(column):
                raise InputError(f"Its {option} changes '{column}', which '{name}' uses. Give that to '{name}' too.")
    return job.but(**{option: value for option, value in changes.items() if value})


def check_is_earlier(name: str, earlier: Mapping[str, Job]) -> None:
    if name not in earlier:
        raise InputError(
            f"The propensity '{name}' must name an earlier [[analysis]] of a study.{suggestion(name, earlier)}"
        )


def options_to_validate(own: Mapping[str, Any], earlier: Mapping[str, Job], stored: StoredOptions) -> dict[str, Any]:
    """Return a validation's options, with the model's formula and family. A model of the same study lends its rows."""
    name = str(own["validate"])
    if clashing := own.keys() & {"target", "features", "formula", "describe", "curves", "rates", *_OF_A_MODEL}:
        raise InputError(f"A validation takes its formula and family from the model, so leave out {min(clashing)}.")
    try:
        source = earlier[name].options if name in earlier else stored(name)
    except InputError as error:
        about = f"'{name}' is no earlier analysis.{suggestion(name, earlier)} " if earlier else ""
        raise InputError(f"{about}{error}") from None
    if source.without_a_model or source.validate or Job.of(source).analysis.joined:
        raise InputError(f"'{name}' is no regression of sites with the same columns, so it cannot be validated.")
    if source.competing and own.get("at"):
        raise InputError(f"'{name}' has competing causes, and a validation at a time is for a risk without any.")
    lent = [*_OF_A_MODEL, *(() if own.keys() & _OF_A_STATUS else _OF_A_STATUS)]
    lent += ["where", "complete", "site_effects"] if name in earlier else []
    taken = source.model_dump(include=set(lent), exclude_defaults=True) | {"formula": formula_of(source)}
    cells = make_job(None, describe=["(any)"], **{each: own.get(each) for each in _OF_CELLS}).options
    taken |= {"missing": "mean" if source.missing == "mean" else "drop"} | dict(own)
    return taken | {each: _joined(getattr(source, each), getattr(cells, each)) for each in _OF_CELLS}


def _joined(*lists: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for each in lists for text in each))
