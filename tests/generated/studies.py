"""Draws a study for a table: a model, its terms and options, and how the sites hold and guard their rows."""

from dataclasses import dataclass, field, replace

import pandas as pd

from generated.chance import Chance
from generated.mishaps import with_a_mishap
from generated.models import (
    CURVES,
    RATES,
    STRATIFIED,
    TIMED,
    WITH_A_BASELINE,
    WITH_RANDOM_EFFECTS,
    WITHOUT_A_MODEL,
    family_of,
    link_of,
    model_of,
    options_that_choose,
)
from generated.tables import PAIN_LEVELS, draw_table

MAIN, PROPENSITY = "main", "choice"
# A formula takes at most one way of writing each column.
SPELLINGS = {
    "age": (
        "age",
        "age",
        "scale(age)",
        "poly(age, 2)",
        "age + I(age^2)",
        "I(age > 60)",
        "cut(age, c(0, 55, 65, Inf))",
        "ns(age, knots = c(55, 65), Boundary.knots = c(40, 80))",
        "bs(age, knots = 60, degree = 2, Boundary.knots = c(25, 95))",
    ),
    "bmi": ("bmi", "log(bmi)", "poly(bmi, 2, raw = TRUE)", "pmin(bmi, 30)"),
    "dose": ("dose", "sqrt(dose)", "log1p(dose)", "log(dose)"),
    "stage": ("stage", "factor(stage)", "factor(stage)"),
    "ward": ("ward",),
    "sex": ("sex",),
    "smoker": ("smoker",),
    "pressure": ("pressure",),
    "admitted": ("admitted",),
}
INTERACTIONS = (
    "arm * sex",
    "arm * ward",
    "arm * pressure",
    "arm * smoker",
    "ward * factor(stage)",
    "sex / pressure",
    "sex:pressure",
    "smoker * pressure",
    "(arm + sex + smoker)^2",
)
FILTERS = ("age >= 48", 'ward != "trauma"', "bmi < 30 | smoker == 1", "stage %in% c(1, 2)", "!is.na(bmi) & dose > 1")


@dataclass(frozen=True)
class Draw:
    seed: int
    model: str
    table: pd.DataFrame
    repeated: bool  # a patient has several rows, so each site's policy names the person
    guarded: bool
    stored_as: str | None  # the ending of the files that the sites read in parts. None is for tables in memory
    limits_memory: bool  # such sites were given --memory, so they refuse what cannot be done in parts
    outcome: str = "y"
    terms: tuple[str, ...] = ()
    strata: tuple[str, ...] = ()
    random: tuple[str, str] | None = None  # the terms that vary, and the groups by which they do
    options: dict = field(default_factory=dict)
    other_analyses: tuple[dict, ...] = ()  # they come before the main one

    @property
    def family(self) -> str:
        return family_of(self.model)

    @property
    def formula(self) -> str:
        random = [f"({self.random[0]} | {self.random[1]})"] if self.random else []
        return f"{self.outcome} ~ " + " + ".join([*self.terms, *(f"strata({each})" for each in self.strata), *random])

    @property
    def analyses(self) -> list[dict]:
        """Return the [[analysis]] tables of the study file."""
        main = {"name": MAIN, self.model if self.model in WITHOUT_A_MODEL else "formula": self.formula}
        return [*self.other_analyses, main | options_that_choose(self.model) | self.options]

    @property
    def is_of_a_changed_table(self) -> bool:
        """Whether the guards must blur it."""
        return self.guarded and Chance(self.seed, 2).happens(0.25)

    def with_options(self, **options) -> "Draw":
        return replace(self, options=self.options | options)

    def with_terms(self, *terms: str) -> "Draw":
        return replace(self, terms=(*self.terms, *terms))

    def __str__(self) -> str:
        sizes = self.table.site.value_counts(sort=False).to_dict()
        how = f"guarded={self.guarded}, repeated={self.repeated}, stored_as={self.stored_as}"
        return f"{self.analyses} on {sizes}, {how}"


def draw_study(seed: int) -> Draw:
    """Return the table and the study of a seed. The same seed always gives the same."""
    chance, model = Chance(seed), model_of(seed)
    repeated = chance.happens(0.35 if model in WITH_RANDOM_EFFECTS else 0.2) and family_of(model) != "fine-gray"
    stored_as = chance.one_of(".csv", ".parquet") if chance.happens(0.2) else None
    table = with_a_mishap(Chance(seed, 2), draw_table(chance, model, repeated))
    draw = Draw(seed, model, table, repeated, chance.happens(0.4), stored_as, chance.happens(0.3))
    if model == CURVES:
        steps = [with_survival_outcome, with_curve_groups, with_filter, with_propensity]
    elif model == RATES:
        steps = [with_survival_outcome, with_bands_of_rates, with_filter]
    elif draw.family == "multinomial":
        steps = [with_terms, with_filter, with_weights, with_errors_of_classes]
    else:
        steps = [with_outcome, with_terms, with_filter, with_model_options, with_site_terms, with_propensity]
        steps += [with_weights, with_errors, with_exposure, with_deaths_censored]
    for step in steps:
        draw = step(chance, draw)
    return with_further_fits(Chance(seed, 4), with_options_of_a_baseline(Chance(seed, 3), draw))


def with_bands_of_rates(chance: Chance, draw: Draw) -> Draw:
    draw = replace(draw, terms=(chance.one_of("1", "arm", "arm", "sex", "I(age > 60)"),))
    return draw.with_options(bands=chance.one_of([0], [0, 90], [30, 100.5], [0, 40, 90, 180]), per=1000)


def with_further_fits(chance: Chance, draw: Draw) -> Draw:
    """Sometimes ask for GEE, a ratio for each period, or each term alone, where nothing else rules that out."""
    options = draw.options.keys()
    if draw.model in WITHOUT_A_MODEL or draw.random or draw.family == "multinomial" or "l2" in options:
        return draw
    has_a_mean = draw.model == "mse" or draw.family in ("binomial", "poisson", "gamma")
    is_plain = not ({"weights", "propensity"} & options or "cbind" in draw.outcome)
    if has_a_mean and is_plain and draw.repeated and link_of(draw.model) != "inverse" and chance.happens(0.7):
        draw = replace(draw, options={name: draw.options[name] for name in options - {"errors"}})
        return draw.with_options(cluster="patient", correlation="exchangeable")
    interacts = any("arm" in term and term != "arm" for term in draw.terms)
    if draw.family == "cox" and "arm" in draw.terms and not interacts and draw.options.get("exposure", "arm") == "arm":
        return draw.with_options(exposure="arm", bands=chance.one_of([0, 60], [40, 120]))
    are_main_terms = all(term.isidentifier() for term in draw.terms)
    has_own_scale = draw.model in ("huber", "mae", "quantile") or draw.family == "flexible"
    return draw.with_options(univariable=True) if are_main_terms and not has_own_scale else draw


def with_outcome(chance: Chance, draw: Draw) -> Draw:
    if draw.family in TIMED:
        return with_survival_outcome(chance, draw)
    if draw.family == "binomial":
        return with_binomial_outcome(chance, draw)
    if draw.family == "ordinal" and chance.happens(0.5):
        levels = ", ".join(f'"{each}"' for each in PAIN_LEVELS[: draw.table.y.nunique()])
        table = draw.table.assign(y=draw.table.y.map(dict(enumerate(PAIN_LEVELS))))
        return replace(draw, table=table, outcome=f"factor(y, levels = c({levels}))")
    return replace(draw, outcome="log(y)") if draw.model == "mse" and chance.happens(0.15) else draw


def with_binomial_outcome(chance: Chance, draw: Draw) -> Draw:
    outcome = chance.one_of("y", "y", "y", "words", "I(y > 0)", "cbind(hits, misses)", "I(hits / trials)")
    if outcome == "words":
        return replace(draw, table=draw.table.assign(y=draw.table.y.map({0: "no", 1: "yes"})))
    draw = replace(draw, outcome=outcome)
    return draw.with_options(weights="trials") if "trials" in outcome else draw


def with_survival_outcome(chance: Chance, draw: Draw) -> Draw:
    if draw.family == "fine-gray":
        return replace(draw, outcome="Surv(stop, cause)").with_options(event="relapse")
    times = "start, stop" if draw.repeated or chance.happens(0.25) else "stop"
    status = chance.one_of("status", "status", 'cause == "relapse"', "cause" if draw.model == CURVES else "status")
    draw = replace(draw, outcome=f"Surv({times}, {status})")
    needs_naming = status == "status" and "discharged" in set(draw.table.status)
    return draw.with_options(event="discharged") if needs_naming else draw


def with_curve_groups(chance: Chance, draw: Draw) -> Draw:
    groups = chance.one_of("1", "arm", "arm", "ward", "factor(stage)", "I(age > 60)")
    strata = ("sex",) if groups != "1" and chance.happens(0.2) else ()
    times = sorted(chance.some_of([30, 40, 90, 100.5, 180, 365], chance.integers(0, 4)))
    draw = replace(draw, terms=(groups,), strata=strata)
    return draw.with_options(times=times) if times else draw


def with_terms(chance: Chance, draw: Draw) -> Draw:
    terms = ["arm"] if chance.happens(0.75) else []
    columns = chance.some_of(list(SPELLINGS), chance.integers(0 if terms else 1, 4))
    terms += [chance.one_of(*SPELLINGS[column]) for column in columns]
    if chance.happens(0.3):
        interaction = chance.one_of(*INTERACTIONS)
        terms = [*(term for term in terms if term != "stage" or "stage" not in interaction), interaction]
    if "period" in draw.table and chance.happens(0.3):
        terms.append("arm * factor(period)")
    if chance.happens(0.04):
        terms += ["pressure", "I(pressure / 10)"]  # the second follows from the first
    if (link_of(draw.model) == "log" and chance.happens(0.3)) or chance.happens(0.05):
        terms.append("offset(log(years) / 50)" if link_of(draw.model) == "inverse" else "offset(log(years))")
    if draw.family not in WITH_A_BASELINE and chance.happens(0.08):
        terms.insert(0, "0")
    draw = replace(draw, terms=tuple(chance.some_of(terms, len(terms)) if chance.happens(0.3) else terms))
    return draw.with_options(reference=["ward=surgical"]) if "ward" in terms and chance.happens(0.2) else draw


def with_filter(chance: Chance, draw: Draw) -> Draw:
    return draw.with_options(where=chance.one_of(*FILTERS)) if chance.happens(0.25) else draw


def with_model_options(chance: Chance, draw: Draw) -> Draw:
    if draw.model == "quantile":
        return draw.with_options(quantile=chance.one_of(0.25, 0.5, 0.9))
    if draw.model == "huber" and chance.happens(0.4):
        return draw.with_options(delta=chance.one_of(1.5, 4.0))
    if draw.family == "flexible":
        return draw.with_options(baseline_df=chance.one_of(1, 2, 3, 4))
    if draw.family in STRATIFIED and chance.happens(0.35):
        strata = chance.one_of(("sex",), ("ward",), ("stage",), ("sex", "smoker"))
        is_a_term = any(column in term for column in strata for term in draw.terms)
        return replace(draw, strata=strata) if not is_a_term or chance.happens(0.2) else draw
    return draw


def with_site_terms(chance: Chance, draw: Draw) -> Draw:
    """Sometimes add random effects, an intercept for each site, or a term that is constant within sites."""
    if chance.happens(0.06):
        draw = draw.with_terms("beds")
    if draw.family in WITH_A_BASELINE or "0" in draw.terms:
        return draw
    if draw.model in WITH_RANDOM_EFFECTS and chance.happens(0.6 if draw.repeated else 0.25):
        draw = with_random_effects(chance, draw)
    has_random_sites = draw.random and draw.random[1] == "site"
    return draw.with_options(site_effects=True) if not has_random_sites and chance.happens(0.2) else draw


def with_options_of_a_baseline(chance: Chance, draw: Draw) -> Draw:
    """Sometimes add site effects, or to a Cox model that needs no standard errors a ridge penalty."""
    if draw.family in ("flexible", "ordinal") and chance.happens(0.35):
        return draw.with_options(site_effects=True)
    needs_errors = {"errors", "cluster", "exposure", "propensity"} & draw.options.keys()
    # With both of these, coxph's ridge() does not tend to its own unpenalised fit as the penalty vanishes.
    is_beyond_r = "weights" in draw.options and "start" in draw.outcome
    if draw.family == "cox" and not needs_errors and chance.happens(0.5) and not is_beyond_r:
        return draw.with_options(l2=chance.one_of(0.002, 0.05), scaling="none")
    return draw


def with_random_effects(chance: Chance, draw: Draw) -> Draw:
    group, slope = ("patient", "week") if draw.repeated else ("site", "smoker")
    varying = chance.one_of("1", "1", "1", f"1 + {slope}", f"0 + {slope}")
    return replace(draw if varying == "1" else draw.with_terms(slope), random=(varying, group))


def with_propensity(chance: Chance, draw: Draw) -> Draw:
    """Sometimes weigh the rows by an earlier logistic model of the treatment."""
    if "arm" not in draw.terms or draw.random or "weights" in draw.options or not chance.happens(0.15):
        return draw
    treatment = chance.one_of("arm", "treated")
    features = chance.one_of("age + factor(stage)", "age + sex + log(bmi)", "poly(age, 2) + smoker")
    choice = {"name": PROPENSITY, "formula": f"{treatment} ~ {features}", "family": "binomial"}
    choice |= {"where": draw.options["where"]} if "where" in draw.options else {}
    estimand = chance.one_of("ate", "att", "overlap", "matching")
    draw = replace(draw, other_analyses=(choice,)).with_options(propensity=PROPENSITY, estimand=estimand)
    return draw.with_options(treated="new") if (estimand, treatment) == ("att", "arm") else draw


def with_weights(chance: Chance, draw: Draw) -> Draw:
    if {"weights", "propensity"} & draw.options.keys() or not chance.happens(0.05 if draw.random else 0.25):
        return draw
    return draw.with_options(weights=chance.one_of("copies", "sampled"))


def with_errors(chance: Chance, draw: Draw) -> Draw:
    """Choose the standard errors. Models that the docs give only one kind seldom get asked for another."""
    has_one_kind = draw.random or draw.model in ("huber", "mae")
    if chance.happens(0.95 if has_one_kind else 0.45):
        return draw
    if chance.happens(0.7 if draw.repeated else 0.25):
        # Where a policy names no person, the guards take the cluster column to identify people.
        column = "patient" if draw.repeated or draw.guarded else "ward"
        return draw.with_options(cluster=column if draw.repeated else chance.one_of("site", "site", column))
    if draw.model == "quantile" and chance.happens(0.9):
        return draw
    takes_hc3 = draw.family not in WITH_A_BASELINE or chance.happens(0.1)
    return draw.with_options(errors=chance.one_of("classical", "hc1", "hc3" if takes_hc3 else "hc1"))


def with_errors_of_classes(chance: Chance, draw: Draw) -> Draw:
    """A multinomial model has only classical errors, which sampling weights must ask for by name."""
    if "weights" in draw.options:
        return draw.with_options(errors="classical")
    return draw.with_options(errors="hc1") if chance.happens(0.05) else draw


def with_exposure(chance: Chance, draw: Draw) -> Draw:
    """Sometimes ask for standardised means, and for subgroups if the exposure is in no interaction."""
    exposures = [term for term in ("arm", "ward", "smoker", "I(age > 60)") if term in draw.terms]
    is_seldom_allowed = draw.model in ("huber", "mae", "quantile") or (draw.random and draw.model != "mse")
    if not exposures or not chance.happens(0.05 if is_seldom_allowed else 0.4):
        return draw
    exposure = chance.one_of(*exposures)
    draw = draw.with_options(exposure=exposure)
    if draw.family == "flexible":
        draw = draw.with_options(at=chance.one_of(60, 150))
    interacts = any(exposure in term and term != exposure for term in draw.terms)
    if not interacts and (draw.family in (*STRATIFIED, "ordinal") or chance.happens(0.4)):
        variables = [each for each in ("sex", "ward", "I(pressure > 130)") if each != exposure]
        return draw.with_options(subgroups=chance.some_of(variables, chance.one_of(1, 1, 2)))
    return draw


def with_deaths_censored(chance: Chance, draw: Draw) -> Draw:
    """Mostly say that a death only ends the follow-up, as a risk of relapse needs."""
    is_needed = "at" in draw.options and "relapse" in draw.outcome
    censored = chance.one_of(["death"], ["censored", "death"], ["censored", "death"])
    return draw.with_options(censored=censored) if is_needed and chance.happens(0.8) else draw
