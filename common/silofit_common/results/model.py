"""model.json: everything that prediction and the report need. docs/files.md describes it."""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from silofit_common.errors import InputError, first_problem
from silofit_common.files import read_text, write_atomically
from silofit_common.formula.tree import Expr
from silofit_common.names import counted, listing
from silofit_common.results.packed import MOST_PLAIN_ROWS, Symmetric

# A model is written in the oldest format whose readers would predict rightly from it.
MODEL_FORMAT = 2
INTERCEPT, OFFSET = "(intercept)", "(offset)"


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """An estimator that an earlier release pickled lacks the fields that have come since."""
        super().__setstate__(state | {"__dict__": vars(self.model_construct(**state["__dict__"]))})


class Metrics(Record):
    rows: int
    rmse: float
    mae: float | None = None
    r2: float | None = None


class SiteRecord(Record):
    rows: int
    dropped: int
    held_out: int = 0
    rounds: int = 0
    missing: dict[str, int] = {}
    filled: dict[str, int] = {}  # cells that got the pooled mean
    unmatched: int = 0  # of the dropped rows, those whose ids another party lacks
    excluded: int = 0  # by the filter. These are not among the dropped rows
    undefined: dict[str, int] = {}  # of the dropped rows, those in which an expression has no value
    least: int = 0  # the smallest count that the site's policy shows
    # The counts that the site kept back: "excluded", "missing NAME" or "undefined NAME". `dropped` is then a lower
    # bound.
    suppressed: list[str] = []
    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    means: dict[str, float] | None = None

    def fills(self, site: str, imputed: bool = False) -> str | None:
        cells = listing((f"{name} {count:,}" for name, count in self.filled.items()), 50)
        how = "imputed" if imputed else "filled with the pooled mean"
        return f"Site '{site}' has missing cells {how}: {cells}." if cells else None

    def losses(self, site: str) -> str | None:
        """A sentence on the rows that the site dropped, and why."""
        parts = []
        for kind, counts in (("missing", self.missing), ("undefined", self.undefined)):
            names = [f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1])]
            names += [f"{each.partition(' ')[2]} <{self.least}" for each in self.suppressed if each.startswith(kind)]
            parts += [f"{kind}: {listing(names)}"] if names else []
        causes = "; ".join(parts)
        if not self.rows:
            return f"Site '{site}' has no usable row and takes no part ({causes or 'the filter keeps none'})."
        total = counted(self.rows + self.held_out + self.dropped, "row")
        amount = "rows" if self.suppressed else f"{self.dropped:,} of {total}"
        return f"Site '{site}' drops {amount} ({causes})." if causes or self.dropped else None


class TermRecord(Record):
    """A numeric column, or one level of a category. `mean` fills missing cells under `--missing mean`."""

    column: str
    level: str | None = None
    mean: float
    sd: float
    built: dict[str, Any] | None = None  # for an interaction or a curve, of which `column` is the first that it reads


class FeatureRecord(Record):
    """A number that a curve or an interaction is built from. `low` and `high` are near its ends."""

    mean: float
    low: float
    high: float


class JointTest(Record):
    """A Wald test: F with two degrees of freedom, or χ² with one."""

    statistic: float
    df: list[int]
    p: float


class RandomEffects(Record):
    sd: dict[str, float]  # the intercept first
    correlations: list[list[float]]
    residual_sd: float | None = None
    icc: float | None = None  # with random slopes, at the features' means. For a family, on the scale of its link
    criterion: float  # −2 times the restricted log-likelihood, or for a family the log-likelihood
    singular: bool = False  # a variance is zero, or a correlation is ±1
    sites: dict[str, dict[str, float]] = {}  # the effects of those that share theirs


class Heterogeneity(Record):
    """One coefficient over the sites' own fits, pooled by random-effects meta-analysis."""

    estimate: float
    se: float
    tau2: float
    q: float
    q_p: float
    i2: float
    sites: dict[str, tuple[float, float]] = {}  # each one's estimate and standard error
    without: dict[str, float] = {}  # the pooled fit's coefficient with that site left out


class Imputation(Record):
    count: int
    cycles: int
    df: dict[str, float]  # Barnard and Rubin's, for each coefficient
    missing_information: dict[str, float]


class Privacy(Record):
    """The guarantee for each row, against anybody who sees all that the server saw."""

    epsilon: float
    delta: float
    unit: str = "one row"
    honest_sites: int  # it holds if this many add their share of the noise and keep it secret. 1 is the row's own
    rows: int  # with noise

    def in_words(self) -> str:
        trust = f"It assumes that {self.honest_sites} of the sites add their share of the noise and keep it secret."
        return f"Differential privacy: ε = {self.epsilon:.3g} and δ = {self.delta:g}, for {self.unit}. " + (
            trust if self.honest_sites > 1 else "Each site adds enough noise alone, so it assumes nobody else honest."
        )


class GlmRecord(Record):
    deviance: float
    null_deviance: float | None = None
    aic: float | None = None
    dispersion: float | None = None  # Pearson's χ² over the residual degrees of freedom
    events: float | None = None
    auc: float | None = None
    test_auc: float | None = None
    calibration: list[tuple[float, float, int]] = []  # by tenth of the rows: fitted share, observed share, rows


class FTest(Record):
    f: float
    df: tuple[int, int]
    p: float
    robust: bool = False  # a Wald test with the fit's own covariance, instead of the classical F test


class Inference(Record):
    kind: str  # of covariance
    sigma: float
    about_mean: bool | None = None  # whether R² and the overall test compare with a constant, or with zero
    r2: float | None = None
    adjusted_r2: float | None = None
    overall: FTest | None = None
    slopes_differ: FTest | None = None
    vif: dict[str, float] = {}
    normal: bool = False  # tests use the normal distribution instead of t
    clusters: int | None = None  # then t has one degree of freedom fewer than this
    # The covariance with the intercepts taken at the terms' means. Intervals from it survive a column's large offset.
    centred_covariance: Symmetric


class Covariance(Record):
    terms: list[str]
    matrix: Symmetric


class Validation(Record):
    """The path that cross-validation tried, and the penalty that it chose."""

    folds: int
    l1: float
    l2: float
    path: list[tuple[float, float, float]]  # l1, l2, held-out loss


class Histogram(Record):
    edges: list[float]
    counts: list[int]  # one more than the edges: the outer bins are open


class ModelFile(Record):
    format: int = 1
    target: str
    link: str = "identity"
    intercept: float
    coefficients: dict[str, float]
    standard_errors: dict[str, float | None] | None = None
    sites: dict[str, SiteRecord]
    rounds: int
    exchanges: int
    secure: bool
    secure_reason: str | None = None
    delta: float | None = None
    job: dict[str, Any]
    mode: Literal["horizontal", "vertical", "transfer"] = "horizontal"
    terms: dict[str, TermRecord]
    levels: dict[str, list[str]] = {}
    reference_levels: dict[str, str] = {}
    derived: dict[str, Expr] = {}  # how the features, the target and the offset that are no columns are worked out
    features: dict[str, FeatureRecord] = {}
    knots: dict[str, list[float]] = {}  # of each spline, with the boundary knots first and last
    empty_cells: dict[str, TermRecord] = {}  # of interactions. The model says nothing of a row in one
    groups: dict[str, list[str]] = {}  # the coefficients of each term of several columns
    tests: dict[str, JointTest] = {}
    glm: GlmRecord | None = None
    privacy: Privacy | None = None
    random_effects: RandomEffects | None = None
    heterogeneity: dict[str, Heterogeneity] = {}
    imputation: Imputation | None = None
    labels: dict[str, str] = {}  # of the columns, from the sites' files
    target_mean: float = 0.0
    target_sd: float = 0.0
    site_intercepts: dict[str, float] | None = None
    covariance: Covariance | None = None
    df_resid: int | None = None
    inference: Inference | None = None
    no_inference_reason: str | None = None
    optimum_distance: float | None = None  # of the slopes, in standard units and as a share of the optimum's
    validation: Validation | None = None
    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    residuals: Histogram | None = None
    id_column: str | None = None
    label_holder: str | None = None
    owners: dict[str, str] | None = None
    overlap: int | None = None
    adapted_to: str | None = None
    trust: float | None = None
    notes: list[str] = []

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        if self.terms.keys() != self.coefficients.keys():
            raise ValueError("its terms and its coefficients have different names")
        built = self.derived.keys() - {self.target} or any(term.built for term in self.terms.values())
        if (
            built
            or self.random_effects
            or self.imputation
            or self.link != "identity"
            or any(map(self.job.get, ("recode", "keep_case", "party_id")))
        ):
            self.format = max(self.format, 2)
        return self

    @property
    def is_wide(self) -> bool:
        return len(self.covariance.terms if self.covariance else ()) > MOST_PLAIN_ROWS

    @property
    def joined(self) -> bool:
        """Whether its parties held different columns, and were joined by id."""
        return self.mode != "horizontal"

    @property
    def needs_every_party(self) -> bool:
        """Whether a prediction needs columns from several parties."""
        return self.mode == "vertical"

    @property
    def columns(self) -> list[str]:
        """The columns that prediction reads."""
        parts = (part for term in self.terms.values() for part in (term.built or {}).get("parts", [dict(term)]))
        names = [*(part["column"] for part in parts), *(self.derived.keys() & {OFFSET})]
        return list(dict.fromkeys(c for n in names for c in (self.derived[n].columns if n in self.derived else [n])))

    @property
    def test_df(self) -> float:
        """The degrees of freedom of its t tests. They are infinite for z tests."""
        if self.imputation and self.imputation.df:
            return max(math.floor(min(self.imputation.df.values())), 1)
        if self.inference and self.inference.clusters:
            return self.inference.clusters - 1
        return math.inf if self.inference and self.inference.normal else self.df_resid or 0

    def to_json(self) -> str:
        self.format = max(self.format, 2 if self.is_wide else 1)
        return self.model_dump_json(indent=1) + "\n"

    def save(self, path: Path | str) -> None:
        write_atomically(Path(path), self.to_json().encode())

    @classmethod
    def from_json(cls, text: str, origin: str) -> Self:
        try:
            return cls.model_validate(versioned(text, origin, "model", MODEL_FORMAT))
        except ValidationError as error:
            raise InputError(f"{origin} is not a whole silofit model ({first_problem(error)}).") from None

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a model.json, or the one in a run's folder."""
        path = Path(path) / "model.json" if Path(path).is_dir() else Path(path)
        return cls.from_json(read_text(path), str(path))


def versioned(text: str, origin: str, kind: str, newest: int) -> dict[str, Any]:
    """A stored JSON object whose format number this release can read."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{origin} is not a silofit {kind}: it should be a JSON object with a format number.")
    check_format(stored["format"], origin, kind, newest)
    return stored


def check_format(number: int, origin: str, kind: str, newest: int) -> None:
    if number > newest:
        raise InputError(
            f"{origin} is a {kind} of format {number}, and this silofit reads up to format {newest}. Upgrade silofit."
        )
