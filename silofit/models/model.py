"""A fitted model, as Python users meet it."""

from html import escape
from typing import Any, Self

import numpy as np

from silofit.models import prediction
from silofit_client.tables.reading import Source
from silofit_common.arrays import Floats
from silofit_common.results.model import ModelFile
from silofit_server.report import wording
from silofit_server.report.summary import summary_text


class Model(ModelFile):
    """The fields are those of model.json. `data` is a path or a data frame, or a list of them."""

    @classmethod
    def of(cls, file: ModelFile) -> Self:
        return cls.model_construct(**dict(file))

    def design(self, data: Any) -> Floats:
        """One column for each coefficient, in the data's units. A row that cannot be scored holds NaN."""
        sources = [Source(each) for each in (data if isinstance(data, list | tuple) else [data])]
        return np.vstack(
            [prediction.terms_of(self, table, prediction.warn) for table in prediction.tables_for(self, sources)]
        )

    def predict(self, data: Any, site: str | None = None) -> Floats:
        """One prediction for each row: NaN, with a warning, where it cannot be scored."""
        return prediction.predict(self, self.design(data), site)

    def predict_interval(self, data: Any, level: float = 0.95, site: str | None = None) -> tuple[Floats, Floats]:
        """The lower and the upper ends of the prediction intervals."""
        terms = self.design(data)
        centre, reach = prediction.predict(self, terms, site), prediction.interval_reach(self, terms, level, site)
        return centre - reach, centre + reach

    def summary(self) -> str:
        return summary_text(self)

    def to_torch(self, site: str | None = None) -> Any:
        """A float64 `torch.nn.Linear` whose input is `design(data)`."""
        from silofit.models.exports import to_torch

        return to_torch(self, site)

    def to_sklearn(self, site: str | None = None) -> Any:
        """A fitted scikit-learn Pipeline whose input is a data frame."""
        from silofit.models.exports import to_sklearn

        return to_sklearn(self, site)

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
