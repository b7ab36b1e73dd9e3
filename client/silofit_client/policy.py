"""The site's own rules. The server cannot relax them, and a refusal names the rule and carries no data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from silofit_client.rows import Rows
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.errors import InputError, first_problem
from silofit_common.files import read_toml
from silofit_common.job import Names
from silofit_common.names import key, suggestion
from silofit_common.protocol.plan import Selection
from silofit_common.protocol.request import FaultError
from silofit_common.protocol.survey import Intent

# Huber's gradient is MAE's in all but name once δ is this small beside the typical residual.
TINY_DELTA = 0.01


def refusal(rule: str, reason: str, local: str | None = None) -> FaultError:
    return FaultError("refused", f"{rule}: {reason}", local)


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    min_rows: int = Field(default=10, ge=0)
    min_level_rows: int = Field(default=3, ge=0)
    min_rows_per_term: float = Field(default=3, ge=0)
    min_group: int = Field(default=3, ge=0)
    require_secure: bool = False
    share_summaries: bool = True
    allow_full_batch_mae: bool = False
    allow_scoring: bool = False
    allow_columns: Names | None = None
    deny_columns: Names = ()

    @classmethod
    def load(cls, path: Path | None) -> Self:
        rules = read_toml(path) if path else {}
        for name in rules.keys() - cls.model_fields.keys():
            raise InputError(f"{path}: a policy has no rule '{name}'.{suggestion(name, cls.model_fields)}")
        try:
            return cls(**rules)
        except ValidationError as error:
            raise InputError(f"{path}: {first_problem(error)}.") from None

    @classmethod
    def unrestricted(cls) -> Self:
        """For a federation on one machine, whose user already holds every file."""
        return cls(
            min_rows=0,
            min_level_rows=0,
            min_rows_per_term=0,
            min_group=0,
            allow_full_batch_mae=True,
            allow_scoring=True,
        )

    def doubts(self, table: Table) -> list[str]:
        """A misspelt name in deny_columns would protect nothing."""
        unknown = (name for name in self.deny_columns if name not in table)
        return [
            f"deny_columns lists '{name}', which is no column here.{suggestion(name, table.names)}" for name in unknown
        ]

    def check_selection(self, selection: Selection) -> None:
        self.check_columns(name for name in (*selection.features, selection.target, selection.id_column) if name)

    def check_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if key(name) in map(key, self.deny_columns):
                raise refusal("deny_columns", f"column '{name}' may not be used")
            if self.allow_columns is not None and key(name) not in map(key, self.allow_columns):
                raise refusal("allow_columns", f"column '{name}' is not on the list")

    def check_rows(self, rows: Rows, chosen: Ints, terms: int = 0, scope: str = "") -> None:
        """Whether sums over these rows may leave."""
        scope = scope or (" in the overlap" if rows.selection.matched else "")
        if len(chosen) < self.min_rows:
            causes = ", ".join(f"{name} ({count:,})" for name, count in rows.missing.items())
            local = f"{len(chosen):,} usable rows{scope}." + (f" Missing cells: {causes}." if causes else "")
            raise refusal(f"min_rows = {self.min_rows}", f"too few usable rows{scope}", local)
        if len(chosen) < self.min_rows_per_term * terms:
            raise refusal(f"min_rows_per_term = {self.min_rows_per_term:g}", f"too few rows{scope} for {terms} terms")
        for name in rows.columns if self.min_level_rows > 1 else ():
            for group, count in _groups(rows, name, chosen).items():
                if 0 < count < self.min_level_rows:
                    rule, local = (
                        f"min_level_rows = {self.min_level_rows}",
                        f"'{name}' is {group} in {count} row(s){scope}.",
                    )
                    raise refusal(rule, f"column '{name}' has a rare level{scope}", local)

    def check_folds(self, rows: Rows, folds: int, terms: int = 0) -> None:
        fold_of = rows.fold_of(folds)
        for fold in range(folds):
            self.check_rows(rows, rows.train[fold_of == fold], terms, " in a cross-validation fold")

    def check_intent(self, intent: Intent, rows: Rows) -> None:
        if intent.loss == "mae" and not 0 < intent.gradient_rows < len(rows.train):
            self.check_full_batch_mae()
        if intent.site_effects:
            self.check_site_effects()
        if intent.folds > 1:
            self.check_folds(rows, intent.folds)

    def check_full_gradient(self, loss: str, delta: float, residuals: Floats) -> None:
        """Two such gradients can differ by exactly one row: the one whose residual changed sign between them."""
        if loss == "mae":
            self.check_full_batch_mae()
        if loss == "huber" and 2 * np.count_nonzero(TINY_DELTA * np.abs(residuals) > delta) > len(residuals):
            self.check_full_batch_mae("Huber's δ is so small that it acts as MAE, and ")

    def check_full_batch_mae(self, preface: str = "") -> None:
        if not self.allow_full_batch_mae:
            reason = "MAE gradients over a whole table can expose a row. Use Huber, or fedavg with smaller batches"
            raise refusal("allow_full_batch_mae = false", preface + reason)

    def check_site_effects(self) -> None:
        if not self.share_summaries:
            raise refusal("share_summaries = false", "site effects would show this site's own means")

    def check_unmasked(self) -> None:
        if self.require_secure:
            raise refusal("require_secure = true", "the sums would not be masked")

    def check_group(self, size: int) -> None:
        if size < self.min_group:
            raise refusal(f"min_group = {self.min_group}", f"a masked sum would have only {size} sites")

    def check_scoring(self) -> None:
        if not self.allow_scoring:
            raise refusal("allow_scoring = false", "this site takes no part in joint scoring")


def _groups(rows: Rows, name: str, chosen: Ints) -> dict[str, int]:
    """The sets of rows that this column singles out. A number that is nearly constant does so as a category would."""
    column = rows.columns[name]
    gaps = int(column.is_missing[chosen].sum())
    groups = {"filled in": len(chosen) - gaps} if gaps else {}
    if name in rows.selection.categorical:
        return groups | {f"'{level}'": count for level, count in rows.level_counts(name, chosen).items()}
    values = column.numbers[chosen][~column.is_missing[chosen]]
    usual = np.sort(values[:255])[len(values[:255]) // 2] if len(values) else 0.0
    return groups | {f"other than {usual:g}": int(np.count_nonzero(values != usual))}
