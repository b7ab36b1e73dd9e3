"""A site's policy file. The server cannot relax it."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from silofit_client.rules.inputs import Identity, Limits
from silofit_common.console import say
from silofit_common.design.selection import ForModel, Selection
from silofit_common.errors import InputError, first_problem
from silofit_common.fields import Names
from silofit_common.files import read_toml
from silofit_common.migrations.policies import current_policy
from silofit_common.names import key, suggestion
from silofit_common.statistics.request import refusal

if TYPE_CHECKING:
    from silofit_client.tables.table import Table

POLICY_FILE = "policy.toml"
LEDGER_FILE = "ledger.sqlite"


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    disclosure: Literal["refuse", "ignore"] = "refuse"
    require_approval: bool = True
    person: str | None = None  # the column that tells whose row it is, if a person can have several
    one_row_each: bool = False  # it says that nobody can
    ledger: Path | None = None
    min_rows: int = Field(default=10, ge=0)
    min_level_rows: int = Field(default=3, ge=0)
    min_rows_per_term: float = Field(default=3, ge=0)
    min_group: int = Field(default=2, ge=0)
    max_levels: int = Field(default=40, ge=0)
    max_level_share: float = Field(default=1 / 3, ge=0)
    max_level_length: int = Field(default=80, ge=0)
    max_epsilon: float | None = Field(default=None, ge=0, le=1000)
    max_delta: float = Field(default=1e-6, ge=1e-15, le=0.01)
    min_honest_sites: int | None = Field(default=None, ge=1)
    witness: Path | None = None
    require_secure: bool = False
    share_summaries: bool = True
    allow_full_batch_mae: bool = False
    allow_scoring: bool = False
    allow_own_strategies: bool = False
    allow_columns: Names | None = None
    deny_columns: Names = ()

    @property
    def guards(self) -> bool:
        return self.disclosure == "refuse"

    @property
    def limits(self) -> Limits:
        keys = (each for each in fields(Limits) if each.name in type(self).model_fields)
        return Limits(**{each.name: getattr(self, each.name) for each in keys}) if self.guards else Limits()

    @property
    def min_count(self) -> int:
        return self.limits.min_count

    @property
    def identity(self) -> Identity:
        return Identity(self.person, self.one_row_each and not self.person, self.min_count)

    def check_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if key(name) in map(key, self.deny_columns):
                raise refusal("deny_columns", f"column '{name}' may not be used")
            if self.allow_columns is not None and key(name) not in map(key, self.allow_columns):
                raise refusal("allow_columns", f"column '{name}' is not on the list")

    def check_selection(self, selection: Selection) -> None:
        self.check_columns(selection.sources)
        needed = tuple(each for each in selection.needed if each[1].op != "column")  # of a column, only its gaps count
        in_values = selection.but(cluster=None, made_for=ForModel(), needed=needed).sources if self.person else ()
        if key(self.person or "") in map(key, in_values):
            raise refusal(
                "person",
                f"column '{self.person}' identifies people, so it may only be a cluster, a random group or an id",
            )

    @classmethod
    def load(cls, path: Path | None) -> Self:
        """Read a policy, or with no path return the standard one. By default the ledger is beside the file."""
        rules = current_policy(read_toml(path), path, say) if path else {}
        for name in rules.keys() - cls.model_fields.keys():
            raise InputError(f"{path}: a policy has no rule '{name}'.{suggestion(name, cls.model_fields)}")
        try:
            policy = cls(**rules)
        except ValidationError as error:
            raise InputError(f"{path}: {first_problem(error)}.") from None
        if path is None or (policy.ledger is None and not policy.guards and policy.max_epsilon is None):
            return policy
        # Beside the policy, so that the same ledger is found from any working folder.
        paths = {"ledger": policy.ledger or Path(LEDGER_FILE)}
        if policy.witness or policy.max_epsilon is not None:
            paths["witness"] = policy.witness or Path(f"{path.name}.witness")
        return policy.model_copy(update={name: (path.parent / each).absolute() for name, each in paths.items()})

    @classmethod
    def of_site(cls, path: Path | None, kit: Path | None) -> Self:
        """Read the named policy, or else the kit's. A kit that has none gets the standard one, and holds the ledger."""
        if path or not kit:
            return cls.load(path)
        if (kit / POLICY_FILE).exists():
            return cls.load(kit / POLICY_FILE)
        return cls(ledger=(kit / LEDGER_FILE).absolute())

    @classmethod
    def unrestricted(cls) -> Self:
        """Return the policy for a federation on one machine, whose user already holds every file."""
        return cls(
            disclosure="ignore",
            require_approval=False,
            min_rows=0,
            min_level_rows=0,
            min_rows_per_term=0,
            min_group=0,
            allow_full_batch_mae=True,
            allow_scoring=True,
        )

    def doubts(self, table: "Table") -> list[str]:
        """Warn of each misspelt name in deny_columns, which would protect nothing."""
        unknown = (name for name in self.deny_columns if name not in table)
        return [
            f"deny_columns lists '{name}', which is no column here.{suggestion(name, table.names)}" for name in unknown
        ]
