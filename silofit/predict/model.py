"""A fitted model, as Python users meet it."""

import itertools
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from silofit.predict import prediction
from silofit.predict.columns import Asked, columns_of
from silofit.predict.contrasts import Contrast, Hypothesis, contrast
from silofit.predict.frames import data_frame, readable
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.results.loading import MODEL_KINDS, load_model
from silofit_common.results.model import ModelFile
from silofit_common.results.stored_design import design_at
from silofit_server.report.exhibits import findings_of
from silofit_server.report.sentences import facts, headline
from silofit_server.report.summary import summary_text
from silofit_server.report.tables import coefficient_rows, coefficient_table
from silofit_server.session.store import whole_history

_KEYS_OF_ANY_KIND = {name for kind in MODEL_KINDS.values() for name in kind.model_fields}


class Model:
    """Its attributes are the keys of model.json. One that belongs to another kind of model is None.

    In its methods, `data` is a path or a data frame of pandas or polars, or a list of them.
    """

    def __init__(self, file: ModelFile, rounds: Sequence[dict[str, Any]] | None = None) -> None:
        self.file = file
        self._rounds = rounds

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a model.json, or the one in a run's folder."""
        model = load_model(path)
        is_of_a_run = Path(path).is_dir() or Path(path).name == model.file_name
        folder = Path(path) if Path(path).is_dir() else Path(path).parent
        return cls(model, whole_history(folder) if is_of_a_run else None)

    @property
    def history(self) -> Any:
        """A data frame with a row for each round, as history.jsonl has them."""
        if not self._rounds:
            raise InputError("This model has no history. A run keeps that in history.jsonl, beside its model.json.")
        names = dict.fromkeys(name for entry in self._rounds for name in entry)
        frame = data_frame({name: [entry.get(name) for entry in self._rounds] for name in names})
        return frame.astype({"loss": float})

    def save(self, path: Path | str) -> None:
        self.file.save(path)

    def __getattr__(self, name: str) -> Any:
        if name == "file" or name.startswith("_"):  # as while it is copied
            raise AttributeError(name)
        if name in self.file.extra_parameters:
            return self.file.extra_parameters[name]
        return getattr(self.file, name, None) if name in _KEYS_OF_ANY_KIND else getattr(self.file, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_KEYS_OF_ANY_KIND, *self.file.extra_parameters]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.file == other.file

    def design(self, data: Any) -> Floats:
        """Return a column for each coefficient, and then any offset. A row that cannot be scored holds NaN."""
        sources = [Source(readable(each)) for each in (data if isinstance(data, list | tuple) else [data])]
        tables = prediction.tables_for(self.file, sources)
        return np.vstack([prediction.terms_of(self.file, table, prediction.warn) for table in tables])

    def predict(
        self, data: Any, site: str | None = None, *, at: float | None = None, restricted_mean: bool = False
    ) -> NDArray[Any]:
        """Return one prediction for each row: NaN, with a warning, where it cannot be scored.

        A flexible model gives the survival up to the time `at`, or the restricted mean time up to then.
        """
        return columns_of(self.file, self.design(data), Asked(site, at=at, restricted_mean=restricted_mean))[
            "prediction"
        ]

    def predict_proba(self, data: Any, site: str | None = None) -> Any:
        """Return a data frame with the chance of each level of an ordinal or multinomial model."""
        _, *chances = columns_of(self.file, self.design(data), Asked(site)).items()
        if not chances:
            raise InputError(
                "predict_proba is for an ordinal or multinomial model. For a yes/no outcome, predict gives the chance."
            )
        return data_frame({name.partition(" ")[2]: each for name, each in chances})

    def predict_interval(
        self,
        data: Any,
        level: float = 0.95,
        site: str | None = None,
        kind: str = "prediction",
        *,
        at: float | None = None,
        restricted_mean: bool = False,
    ) -> tuple[Floats, Floats]:
        """Return the lower and upper ends: of a new row, or with `kind="confidence"` of the fitted value."""
        columns = columns_of(self.file, self.design(data), Asked(site, level, kind, at, restricted_mean))
        return columns["lower"], columns["upper"]

    def predict_at(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        *,
        level: float = 0.95,
        site: str | None = None,
        kind: str = "confidence",
        at: float | None = None,
        restricted_mean: bool = False,
        **named: Any,
    ) -> Any:
        """Return a data frame of predictions with intervals, at every combination of the values.

        Other features stay at their means or reference levels.
        """
        given = {name: np.atleast_1d(each).tolist() for name, each in {**(values or {}), **named}.items()}
        rows = list(itertools.product(*given.values()))
        grid = {name: [row[index] for row in rows] for index, name in enumerate(given)}
        outcome = self.file.loss.outcome
        asked = Asked(site, None if outcome.is_ordered or outcome.is_unordered else level, kind, at, restricted_mean)
        return data_frame(grid | columns_of(self.file, design_at(self.file, grid), asked))

    def test(self, *hypotheses: Hypothesis, level: float = 0.95) -> Contrast:
        """Test "age = 0.5", "ward=west - ward=north", {"age": 10} or a whole term, or several of them at once."""
        return contrast(self.file, hypotheses, level)

    def table(self) -> Any:
        """Return coefficients.csv as a data frame."""
        headings, *lines = coefficient_rows(self.file)
        return data_frame(lines, columns=headings).set_index(headings[: headings.index("term") + 1]).astype(float)

    def tables(self) -> dict[str, Any]:
        """Return what it has of effects.csv, subgroups.csv, balance.csv and validation.csv, as data frames by name."""
        sheets = (item for each in findings_of(self.file) for item in each.sheets.items())
        return {Path(name).stem: data_frame(lines, columns=headings) for name, (headings, *lines) in sheets}

    def summary(self) -> str:
        return summary_text(self.file)

    def to_torch(self, site: str | None = None) -> Any:
        """Return a float64 `torch.nn.Linear` whose input is `design(data)`. A link's inverse follows it."""
        from silofit.predict.exports import to_torch

        return to_torch(self.file, site)

    def to_sklearn(self, site: str | None = None) -> Any:
        """Return a fitted scikit-learn Pipeline whose input is a data frame."""
        from silofit.predict.exports import to_sklearn

        return to_sklearn(self.file, site, self.design)

    def to_sql(self, table: str, site: str | None = None, *, schema: str | None = None) -> str:
        """Return one SELECT, for SQLite and PostgreSQL, that gives each row of the table its `prediction`."""
        from silofit.predict.sql.query import to_sql

        return to_sql(self.file, table, site, schema)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<silofit.Model: {headline(self.file)}>"

    def _repr_html_(self) -> str:
        below = "<br>".join(escape(fact) for fact in (*facts(self.file), *self.file.notes))
        table = f"<p>{escape(headline(self.file))}</p>{coefficient_table(self.file).as_html()}"
        # The classes keep a notebook from reading a name such as $x^$ as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{below}</p></div>'
