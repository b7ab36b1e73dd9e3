"""A fitted model, as Python users meet it."""

import itertools
from collections.abc import Mapping
from html import escape
from typing import Any, Self

import numpy as np

from silofit.models import prediction
from silofit.models.contrasts import Contrast, Hypothesis, contrast
from silofit.models.frames import data_frame
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.design.chosen import design_at
from silofit_common.results import fitted
from silofit_common.results.model import ModelFile
from silofit_server.report import wording
from silofit_server.report.sheets import coefficient_rows
from silofit_server.report.summary import summary_text


class Model(ModelFile):
    """The fields are those of model.json. `data` is a path or a data frame, or a list of them."""

    @classmethod
    def of(cls, file: ModelFile) -> Self:
        return cls.model_construct(**dict(file))

    def design(self, data: Any) -> Floats:
        """A column for each coefficient, and then any offset. A row that cannot be scored holds NaN."""
        sources = [Source(each) for each in (data if isinstance(data, list | tuple) else [data])]
        return np.vstack(
            [prediction.terms_of(self, table, prediction.warn) for table in prediction.tables_for(self, sources)]
        )

    def predict(self, data: Any, site: str | None = None) -> Floats:
        """One prediction for each row: NaN, with a warning, where it cannot be scored."""
        return fitted.predict(self, self.design(data), site)

    def predict_interval(
        self, data: Any, level: float = 0.95, site: str | None = None, kind: str = "prediction"
    ) -> tuple[Floats, Floats]:
        """The lower and upper ends: of a new row, or with `kind="confidence"` of the fitted value."""
        return fitted.interval(self, self.design(data), level, site, kind)

    def predict_at(
        self,
        values: Mapping[str, Any] | None = None,
        /,
        *,
        level: float = 0.95,
        site: str | None = None,
        kind: str = "confidence",
        **named: Any,
    ) -> Any:
        """A data frame of predictions with intervals, at every combination of the values.

        Other features stay at their means or reference levels.
        """
        given = {name: np.atleast_1d(each).tolist() for name, each in {**(values or {}), **named}.items()}
        rows = list(itertools.product(*given.values()))
        grid = {name: [row[index] for row in rows] for index, name in enumerate(given)}
        design = design_at(self, grid)
        lower, upper = fitted.interval(self, design, level, site, kind)
        return data_frame(grid | {"prediction": fitted.predict(self, design, site), "lower": lower, "upper": upper})

    def test(self, *hypotheses: Hypothesis, level: float = 0.95) -> Contrast:
        """A Wald test of "age = 0.5", "ward=west - ward=north", {"age": 10} or a whole term, or of several at once."""
        return contrast(self, hypotheses, level)

    def table(self) -> Any:
        """coefficients.csv as a data frame."""
        headings, *lines = coefficient_rows(self)
        return data_frame(lines, columns=headings).set_index("term").astype(float)

    def summary(self) -> str:
        return summary_text(self)

    def to_torch(self, site: str | None = None) -> Any:
        """A float64 `torch.nn.Linear` whose input is `design(data)`. For a family, its link's inverse follows."""
        from silofit.models.exports import to_torch

        return to_torch(self, site)

    def to_sklearn(self, site: str | None = None) -> Any:
        """A fitted scikit-learn Pipeline whose input is a data frame."""
        from silofit.models.exports import to_sklearn

        return to_sklearn(self, site, self.design)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<silofit.Model: {wording.method(self)}>"

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        headings, lines = wording.coefficient_table(self)
        body = row(headings, "th") + "".join(row(line, "td") for line in lines)
        facts = "<br>".join(escape(fact) for fact in (*wording.facts(self), *self.notes))
        # The classes keep a notebook from reading a name such as $x^$ as a formula.
        table = f"<table><caption>{escape(wording.method(self))}</caption>{body}</table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{facts}</p></div>'
