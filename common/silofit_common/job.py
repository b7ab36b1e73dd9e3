"""The job. Each option is declared here once; the command line, job files and docs/options.md come from this."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from silofit_common.errors import InputError
from silofit_common.files import read_toml
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_EPOCHS, MAX_FOLDS, MAX_IMPUTATIONS, MAX_LABEL_CHARS
from silofit_common.losses import links_of, plain_losses
from silofit_common.names import as_number, key, level_key, suggestion, tidy

if TYPE_CHECKING:
    from silofit_common.formula.formula import Formula
    from silofit_common.formula.tree import Expr


def _split_names(value: object) -> object:
    return [tidy(name) for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _as_pairs(value: object) -> object:
    """COLUMN=VALUE texts from one text, a list of them or a table."""
    if isinstance(value, Mapping):
        listed = {name: each if isinstance(each, list | tuple) else [each] for name, each in value.items()}
        return [f"{name}={one}" for name, each in listed.items() for one in each]
    pairs = [value] if isinstance(value, str) else value
    if isinstance(pairs, list | tuple) and not all("=" in str(pair) for pair in pairs):
        raise ValueError("should look like COLUMN=VALUE")
    return pairs


def _as_joined(mark: str, value: object) -> object:
    """In a table, each column's list is one value."""
    if isinstance(value, Mapping):
        value = {n: mark.join(map(str, each)) if isinstance(each, list | tuple) else each for n, each in value.items()}
    return _as_pairs(value)


def ranges(texts: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    """COLUMN=LOW:HIGH texts by each column's key."""
    found = {}
    for column, each in by_column(texts).items():
        low, _, high = map(as_number, each[-1].partition(":"))
        if low is None or high is None or not -LARGEST_MAGNITUDE < low < high < LARGEST_MAGNITUDE:
            raise ValueError("should look like COLUMN=LOW:HIGH, with LOW under HIGH")
        found[column] = low, high
    return found


def _check_bounds(texts: tuple[str, ...]) -> tuple[str, ...]:
    ranges(texts)
    return texts


def _known_loss(name: str) -> str:
    if name not in plain_losses():
        *others, last = (f"'{each}'" for each in plain_losses())
        raise ValueError(f"should be {', '.join(others)} or {last}")
    return name


def _as_recodings(value: object) -> object:
    """COLUMN:OLD=NEW texts from one text, a list of them, or a table of tables."""
    if isinstance(value, Mapping) and all(isinstance(each, Mapping) for each in value.values()):
        return [f"{column}:{old}={new}" for column, each in value.items() for old, new in each.items()]
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and not all(_RECODING.fullmatch(str(text)) for text in texts):
        raise ValueError("should look like COLUMN:OLD=NEW")
    return texts


_RECODING = re.compile(r"([^:]+):(.*?[^<>])=(.*)")
Label = Annotated[str, Field(max_length=MAX_LABEL_CHARS)]
Names = Annotated[tuple[Label, ...], BeforeValidator(_split_names)]
Pairs = Annotated[tuple[Label, ...], BeforeValidator(_as_pairs)]
Recodings = Annotated[tuple[Label, ...], BeforeValidator(_as_recodings)]
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Bounds = Annotated[tuple[Label, ...], BeforeValidator(partial(_as_joined, ":")), AfterValidator(_check_bounds)]
DeclaredLevels = Annotated[tuple[str, ...], BeforeValidator(partial(_as_joined, ","))]
IdMatching = Literal["strict", "loose"]
Positive = Annotated[float, Field(gt=0, le=1e300)]
LossName = Annotated[str, AfterValidator(_known_loss)]
Backend = Literal["numpy", "numba", "torch"]


def _option(default: Any, metavar: str | None, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"metavar": metavar}, **bounds)


def _parsed(text: str, dot: tuple[str, ...]) -> "Formula":
    from silofit_common.formula.formula import parse_formula

    return parse_formula(text, dot)


class Job(BaseModel):
    """What to fit and how."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: Label = _option(..., "COLUMN", "The column to predict.", min_length=1)
    features: Names | None = _option(None, "A,B", "The columns to predict from. Default: all that the sites share.")
    formula: str | None = _option(None, "TEXT", "R's syntax, in place of --target and --features: cost ~ age * sex.")
    where: str | None = _option(None, "CONDITION", "Use only the rows that meet this, such as age > 18.")
    weights: Label | None = _option(None, "COLUMN", "Each row's weight, as in R's lm and glm.", min_length=1)
    complete: Texts = _option((), "FORMULA", "Use only rows that are complete for this other model too.")
    describe: Names | None = _option(None, "A,B", "Describe these columns, instead of fitting a model.", min_length=1)
    by: Label | None = _option(None, "site|COLUMN", "The groups of a description.", min_length=1)
    categorical: Names = _option((), "A,B", "Treat these as categories too, besides the text columns.")
    reference: Pairs = _option((), "COLUMN=LEVEL", "A category's reference level. Default: the first in sorted order.")
    na: Pairs = _option((), "COLUMN=VALUE", "A code that means missing in that column, such as chol=0.")
    recode: Recodings = _option((), "COLUMN:OLD=NEW", "Merge or rename levels. An empty NEW means missing.")
    keep_case: Names = _option((), "A,B", "Categories in which letter case counts, as with the genotypes Aa and aa.")
    missing: Literal["drop", "mean", "impute"] = _option(
        "drop", None, "Drop incomplete rows, fill in the pooled mean, or impute by chained equations."
    )
    imputations: int = _option(20, "M", "The completed tables of --missing impute.", ge=2, le=MAX_IMPUTATIONS)
    no_intercept: bool = _option(False, None, "Fit through the origin. Nothing is centred.")
    scaling: Literal["standard", "minmax", "minmax-symmetric", "robust", "none"] = _option(
        "standard", None, "The shared scaler. Penalties act on the scaled features."
    )
    loss: LossName = _option("mse", "|".join(plain_losses()), "What to minimise.")
    delta: Positive | Literal["auto"] = _option("auto", "NUMBER|auto", "Huber's δ, in the target's units.")
    quantile: float = _option(0.5, "SHARE", "The quantile that --loss quantile fits.", ge=0.01, le=0.99)
    family: Literal["gaussian", "binomial", "poisson", "gamma"] = _option(
        "gaussian", None, "For a number, a yes/no outcome, a count or a positive amount."
    )
    link: Literal["auto", "identity", "log", "logit", "probit", "inverse"] = _option(
        "auto", None, "Auto is R's default for the family."
    )
    l1: float = _option(0.0, "NUMBER", "The lasso penalty.", ge=0)
    l2: float = _option(0.0, "NUMBER", "The ridge penalty. With --l1 it makes the elastic net.", ge=0)
    strategy: Literal[
        "fedavg", "fedprox", "fedsgd", "fedsvrg", "fedavgm", "fedadam", "fedyogi", "scaffold", "exact"
    ] = _option("fedavg", None, "How to fit. Exact gives the pooled answer with standard errors.")
    rounds: int = _option(100, "T", "Training rounds.", ge=1)
    target_loss: float | None = _option(None, "NUMBER", "Stop once the loss is this low.", ge=0)
    patience: int | None = _option(None, "ROUNDS", "Stop after this many rounds without a lower loss.", ge=1)
    fraction: float = _option(1.0, "C", "The share of the sites that trains in each round.", gt=0, le=1)
    sampling: Literal["auto", "shuffled", "independent"] = _option(
        "auto", None, "Deal the sites from a shuffled deck, or draw anew each round. Auto deals under --lr auto."
    )
    local_epochs: int = _option(5, "E", "Passes over a site's rows in each round.", ge=1, le=MAX_EPOCHS)
    batch_size: int = _option(32, "B", "Rows in a mini-batch. 0 is the whole shard.", ge=0, le=10**12)
    lr: Positive | Literal["auto"] = _option("auto", "NUMBER|auto", "The step size η. A number is used as it is.")
    lr_decay: float | None = _option(None, "D", "Divide the step by 1 + D × (rounds done).", ge=0, le=1e6)
    mu: Annotated[float, Field(ge=0)] | Literal["adaptive"] = _option(0.1, "NUMBER|adaptive", "FedProx's μ.")
    server_lr: Positive | Literal["auto"] = _option(
        "auto", "NUMBER|auto", "The server's step, for fedavgm, fedadam, fedyogi and scaffold."
    )
    momentum: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = _option(
        "auto", "NUMBER|auto", "The server's β, for fedavgm, fedadam and fedyogi."
    )
    aggregate: Literal["mean", "median", "trimmed-mean"] = _option(
        "mean", None, "How updates combine. The last two resist a bad site, but show the server each site's update."
    )
    trim: float = _option(0.2, "SHARE", "The share of the sites that a trimmed mean cuts at each end.", gt=0, lt=0.5)
    init: str | None = _option(None, "FILE|random", "Start from a model.json, from a fit to a table, or at random.")
    test_fraction: float = _option(0.0, "SHARE", "The share of its rows that each site holds out.", ge=0, lt=1)
    seed: int = _option(0, "N", "Seeds the sampling, the shuffling and the splits.", ge=0, lt=2**63)
    backend: Literal["auto", Backend] = _option("auto", None, "The local trainer. A site may override it.")
    round_timeout: float = _option(600.0, "SECONDS", "How long to wait for a site's answer.", gt=0, le=10**6)
    min_sites: int | None = _option(
        None, "N", "The fewest answers that make a round. Default: most of those picked.", ge=1
    )
    skip_refusing_sites: bool = _option(False, None, "Go on without the sites whose policy refuses the job.")
    secure: Literal["auto", "on", "off"] = _option("auto", None, "Mask the sums, so that the server sees only totals.")
    epsilon: float | None = _option(
        None, "E", "Add noise for (ε, δ)-differential privacy of each row.", ge=1e-3, le=100
    )
    dp_delta: float = _option(1e-6, "D", "The δ of that guarantee.", ge=1e-15, le=0.01)
    bounds: Bounds = _option((), "COLUMN=LOW:HIGH", "A number's public range, for --epsilon. Values are clipped to it.")
    levels: DeclaredLevels = _option((), "COLUMN=A,B,C", "A category's public levels, for --epsilon.")
    errors: Literal["classical", "hc1", "hc3"] = _option("classical", None, "The kind of standard errors, for exact.")
    cluster: Label | None = _option(None, "site|COLUMN", "Cluster the standard errors, for exact.", min_length=1)
    site_effects: bool = _option(False, None, "Give each site its own intercept, for exact.")
    by_site: bool = _option(False, None, "Also fit each site alone, and pool those fits by meta-analysis.")
    cv: int | None = _option(None, "FOLDS", "Choose the penalty by cross-validation, for exact.", ge=2, le=MAX_FOLDS)
    mode: Literal["horizontal", "vertical", "transfer"] = _option(
        "horizontal", None, "Whether the sites share columns, people, or only a few people."
    )
    id_column: Label | None = _option(None, "COLUMN", "The column that identifies a person. It is never a feature.")
    party_id: Pairs = _option((), "PARTY=COLUMN", "A party whose id column has another name.")
    match_ids: IdMatching = _option(
        "strict", None, "Loose ignores letter case, and matches numbers such as 007 and 7.0."
    )
    source: str | None = _option(None, "NAME", "The site that teaches, for transfer.")

    @property
    def exact(self) -> bool:
        return self.strategy == "exact" or self.joined or bool(self.describe)

    @property
    def random(self) -> "Formula | None":
        return formula.random if (formula := self.parsed()) else None

    @property
    def by_column(self) -> str | None:
        return None if key(self.by or "") == "site" else self.by

    @property
    def joined(self) -> bool:
        """Whether the parties hold different columns, and are joined by id."""
        return self.mode != "horizontal"

    @property
    def sees_updates(self) -> bool:
        """Whether the server needs each site's own update, and not just their total."""
        return self.aggregate != "mean"

    @property
    def lacks_source(self) -> bool:
        return self.mode == "transfer" and not self.source

    @property
    def penalised(self) -> bool:
        return bool(self.l1 or self.l2 or self.cv)

    @property
    def loss_name(self) -> str:
        link = links_of(self.family)[0] if self.link == "auto" else self.link
        return self.loss if (self.family, link) == ("gaussian", "identity") else f"{self.family}-{link}"

    @property
    def is_glm(self) -> bool:
        return self.loss_name != self.loss

    @property
    def clusters_sites(self) -> bool:
        return key(self.cluster or "") == "site"

    @property
    def cluster_column(self) -> str | None:
        return None if self.clusters_sites else self.cluster

    def parsed(self, dot: Iterable[str] = ()) -> "Formula | None":
        """`dot` holds the columns that a dot may stand for."""
        return _parsed(self.formula, tuple(dot)) if self.formula else None

    def completed(self, dot: Iterable[str] = ()) -> list["Formula"]:
        """The other models whose complete rows this one keeps to."""
        dot = tuple(dot)
        return [
            _parsed(text, tuple(c for c in dot if key(c) not in map(key, _parsed(text, ()).response.tree.columns)))
            for text in self.complete
        ]

    @property
    def condition(self) -> "Expr | None":
        from silofit_common.formula.expressions import parse_condition

        return None if self.where is None else parse_condition(self.where)

    @property
    def outcome_columns(self) -> list[str]:
        return formula.response.tree.columns if (formula := self.parsed()) else [self.target]

    @property
    def named_columns(self) -> list[str]:
        """Those that the model, the filter, the weights and the clusters read. A dot or a default adds more."""
        model = (
            formula.columns if (formula := self.parsed()) else (self.target, *(self.features or self.describe or ()))
        )
        model = (*model, *(column for each in self.completed() for column in each.columns))
        filtering = condition.columns if (condition := self.condition) else ()
        return [*model, *filtering, *filter(None, (self.weights, self.cluster_column, self.by_column))]

    @property
    def declared_levels(self) -> dict[str, tuple[str, ...]]:
        lists = {
            column: filter(None, map(tidy, each[-1].split(","))) for column, each in by_column(self.levels).items()
        }
        return {column: tuple({level_key(level): level for level in each}.values()) for column, each in lists.items()}

    def id_of(self, party: str) -> str:
        return by_column(self.party_id).get(key(party), [str(self.id_column)])[-1]

    def in_words(self) -> dict[str, str]:
        """The options that are not at their defaults. A path on the server is not the sites' business."""
        given = self.model_dump(mode="json", exclude_defaults=True)
        given |= {"init": "a file"} if self.init not in (None, "random") else {}
        return {name: ", ".join(value) if isinstance(value, list) else str(value) for name, value in given.items()}

    def picked(self, sites: int) -> int:
        """m = max(floor(C·K), 1), in decimal arithmetic so that 0.29 × 100 is 29."""
        return sites if self.exact else max(math.floor(Fraction(str(self.fraction)) * sites), 1)

    @model_validator(mode="before")
    @classmethod
    def _read_formula(cls, given: Any) -> Any:
        """A formula sets the target, and whether there is an intercept. A description's first column stands for one."""
        if (
            isinstance(given, dict)
            and given.get("epsilon")
            and "describe" not in given
            and given.get("strategy") in (None, "fedavg", "fedprox")
        ):
            given = {"local_epochs": 1} | given  # with more, a site cannot share its noise
        if isinstance(given, dict) and isinstance(names := _split_names(given.get("describe")), list | tuple) and names:
            return {"target": names[0]} | given
        if not isinstance(given, dict) or not isinstance(given.get("formula"), str):
            return given
        formula = _parsed(given["formula"], ())
        if given.get("features") or key(str(given.get("target", formula.response.name))) != key(formula.response.name):
            raise ValueError("--formula takes the place of --target and --features. Give one or the other.")
        return given | {"target": formula.response.name} | ({} if formula.intercept else {"no_intercept": True})

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        from silofit_common.conflicts import conflicts_in

        if conflict := next(conflicts_in(self), None):
            raise ValueError(conflict)
        return self


# The options that a description reads.
DESCRIBING = (
    "describe",
    "by",
    "where",
    "complete",
    "categorical",
    "na",
    "recode",
    "keep_case",
    "id_column",
    "secure",
    "seed",
    "round_timeout",
    "skip_refusing_sites",
    "epsilon",
    "dp_delta",
    "bounds",
    "levels",
)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def make_job(config: Path | None = None, **options: Any) -> Job:
    """A job from a TOML file and from options, which win. An option that is None is not given."""
    given = (read_toml(config) if config else {}) | {
        name: value for name, value in options.items() if value is not None
    }
    if "analysis" in given:
        raise InputError(f"{config} is a study, and this takes one job.")
    for name in given.keys() - Job.model_fields.keys():
        raise InputError(f"A job has no option '{name}'.{suggestion(name, Job.model_fields)}")
    if not given.keys() & {"target", "formula", "describe"}:
        raise InputError("Name the column to predict with --target or --formula, or give either in a job file.")
    try:
        return Job(**given)
    except ValidationError as error:
        problems = error.errors()
        problems = [each for each in problems if each["type"] != "missing"] or problems
        if not problems[0]["loc"]:
            raise InputError(problems[0]["msg"].removeprefix("Value error, ")) from None
        name = str(problems[0]["loc"][0])
        wanted = [
            p["msg"].removeprefix("Value error, ").removeprefix("Input ") for p in problems if p["loc"][0] == name
        ]
        reasons = ", or ".join(text.split(", unable")[0] for text in dict.fromkeys(wanted))
        raise InputError(f"{flag(name)} cannot be {given[name]!r}: it {reasons}.") from None


def by_column(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    """COLUMN=VALUE texts as the values of each column's key."""
    values: dict[str, list[str]] = {}
    for pair in pairs:
        column, found, value = pair.partition("=")
        if not found:
            raise InputError(f"'{pair}' should look like COLUMN=VALUE.")
        values.setdefault(key(column), []).append(value)
    return values


def recodings(texts: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """COLUMN:OLD=NEW texts as each column's key, with the new spelling of each old level."""
    found: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (parts := _RECODING.fullmatch(text)):
            raise InputError(f"--recode '{text}' should look like COLUMN:OLD=NEW.")
        found.setdefault(key(parts[1]), {})[parts[2]] = parts[3].strip()
    return found
