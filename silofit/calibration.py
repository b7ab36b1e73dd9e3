"""Turning a vertical model's linear scores into probabilities, on the label holder's own machine."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from silofit.api import fit
from silofit.predict.model import Model
from silofit_client.rows.ids import distinct_ids
from silofit_client.tables.reading import Source
from silofit_client.tables.table import Table
from silofit_common.design.outcome import is_binary
from silofit_common.errors import InputError
from silofit_common.results.loading import as_kind, load_model
from silofit_common.results.other_models import VerticalModel
from silofit_common.spec.job import Job

SCORE = "prediction"


def calibrate(
    model_path: Path | str, scores: Any, labels: Any, new_scores: Any = None
) -> tuple[Model, list[list[Any]]]:
    """Fit a logistic regression of the known labels on their scores, and give each new score its probability.

    `scores` and `new_scores` are what joint scoring wrote, and `labels` is the label holder's table.
    """
    model = as_kind(VerticalModel, load_model(model_path), "Only a vertical model's scores need this.")
    if not is_binary(model.target_mean, model.target_sd):
        raise InputError(f"'{model.target}' is not yes or no, so its predictions cannot be probabilities.")
    id_column = str(Job.of(model.options).analysis.id_of(model.label_holder))
    outcome = model.derived[model.target].columns if model.target in model.derived else [model.target]
    scored = _read(scores, id_column, [SCORE])
    known = _read(labels, id_column, outcome)
    score_of = dict(zip(_ids(scored, id_column), scored[SCORE].numbers.tolist(), strict=True))
    if all(math.isnan(score_of.get(each, math.nan)) for each in _ids(known, id_column)):
        raise InputError(
            f"Nobody in {known.origin} has a score in {scored.origin}. Give the scores of people whose outcome is "
            "known, and new ones with --apply."
        )
    own = known.to_arrow().select([known[name].name for name in outcome])
    joined = own.append_column(SCORE, pa.array([score_of.get(each) for each in _ids(known, id_column)], pa.float64()))
    left = (model.options.formula or "").partition("~")[0] or f"`{model.target}` "
    cleaning: dict[str, Any] = {
        option: [
            each for each in getattr(model.options, option) if each.lower().startswith(tuple(map(str.lower, outcome)))
        ]
        for option in ("na", "recode", "reference")
    }
    line: Model = fit(joined, formula=f"{left}~ {SCORE}", family="binomial", **cleaning)
    wanted = scored if new_scores is None else _read(new_scores, id_column, [SCORE])
    values = wanted[SCORE].numbers
    chances = line.file.loss.link.to_mean(line.intercept + line.coefficients[SCORE] * values)
    figures = ([None if math.isnan(each) else each for each in column.tolist()] for column in (values, chances))
    return line, [[id_column, SCORE, "probability"], *map(list, zip(_ids(wanted, id_column), *figures, strict=True))]


def _read(data: Any, id_column: str, needed: Sequence[str]) -> Table:
    table = (data if isinstance(data, Source) else Source(data)).read([id_column])
    for name in (id_column, *needed):
        if name not in table:
            raise InputError(f"{table.origin} has no column '{name}'.")
    return table


def _ids(table: Table, id_column: str) -> list[str]:
    return list(distinct_ids(table, id_column, "strict").to_pylist())
