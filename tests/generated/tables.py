"""Draws a table of patients at several sites, with the awkward features of real ones."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from generated.chance import Chance
from generated.models import CURVES, TIMED, family_of, link_of

SITES = ("east", "north", "south", "valley", "west")
RARE_WARD = "urology"
PAIN_LEVELS = ("none", "mild", "severe", "worst")
PERIOD_ENDS = (40.0, 120.0)
NEAR = 1e-7  # times that differ by less are the same but for rounding
# Each pair spells a censoring and an event. Only the last needs the study to say which is which.
STATUS_SPELLINGS = ((0, 1), (0, 1), (1, 2), (False, True), ("no", "yes"), ("alive", "dead"), ("stayed", "discharged"))


def draw_table(chance: Chance, model: str, repeated: bool) -> pd.DataFrame:
    """Return the rows of all the sites. With `repeated`, a patient has several: visits, or periods of follow-up."""
    is_timed = family_of(model) in TIMED
    has_visits = repeated and not is_timed
    table = draw_people(chance, int(chance.integers(90, 160) if has_visits else chance.integers(150, 500)))
    if has_visits:
        table = with_visits(chance, table)
    risk = risk_of(chance, table)
    table = with_follow_up(chance, table, risk, model) if is_timed else with_outcome(chance, table, risk, model)
    table = with_gaps(chance, table)
    return split_at(table, PERIOD_ENDS) if repeated and is_timed else table


def draw_people(chance: Chance, count: int) -> pd.DataFrame:
    site = draw_sites(chance, count)
    age = chance.normal(60, 11, count).clip(25, 95).round(chance.one_of(0, 0, 3))
    stage = chance.choice([1, 2, 3], count, p=[0.4, 0.35, 0.25])
    is_treated = chance.random(count) < expit((age - 60) / 25 + 0.3 * (stage - 2))
    table = pd.DataFrame(
        {
            "site": site,
            "age": age,
            "stage": stage,
            "arm": np.where(is_treated, "new", "control"),
            "treated": is_treated.astype(int),
            "sex": chance.choice(["female", "male"], count),
            "ward": chance.choice(["medical", "surgical", "trauma"], count, p=[0.45, 0.35, 0.2]),
            "smoker": (chance.random(count) < 0.3).astype(int),
            "bmi": chance.lognormal(3.25, 0.15, count).round(1),
            "dose": chance.gamma(3, 2, count).round(1) * (chance.random(count) > 0.06),
            "pressure": chance.normal(130, 15, count),
            "admitted": chance.integers(2010, 2024, count),
            "years": chance.uniform(0.6, 1.6, count).round(2),
            "copies": chance.integers(1, 4, count),
            "sampled": chance.uniform(0.4, 2.5, count).round(3),
            "unrelated": chance.normal(0, 1, count),
        }
    )
    table["beds"] = table.site.map(dict(zip(SITES, chance.permutation([120, 250, 310, 480, 900]), strict=True)))
    table["patient"] = table.groupby("site").cumcount() + 1  # so the same number at two sites is two people
    return with_thin_levels(chance, table)


def draw_sites(chance: Chance, count: int) -> np.ndarray:
    """Return each person's site. Sometimes the last site has only a few people."""
    names = chance.some_of(SITES, chance.one_of(1, 2, 3, 3, 3, 4, 4, 5))
    if len(names) > 3 and chance.happens(0.3):
        few = int(chance.integers(3, 10))
        return np.append(chance.choice(names[:-1], count - few), [names[-1]] * few)
    return chance.choice(names, count, p=chance.dirichlet([6] * len(names)))


def with_thin_levels(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    """Sometimes add a rare ward, empty one cell of ward by stage, or take a ward from one site."""
    if chance.happens(0.15):
        table.loc[chance.choice(len(table), chance.integers(1, 12), replace=False), "ward"] = RARE_WARD
    if chance.happens(0.2):
        table.loc[(table.ward == "trauma") & (table.stage == chance.one_of(1, 3)), "stage"] = 2
    if chance.happens(0.2):
        table.loc[(table.site == table.site[0]) & (table.ward == "medical"), "ward"] = "surgical"
    return table


def with_visits(chance: Chance, people: pd.DataFrame) -> pd.DataFrame:
    table = people.loc[people.index.repeat(chance.integers(2, 6, len(people)))]
    return table.assign(week=table.groupby(level=0).cumcount()).reset_index(drop=True)


def risk_of(chance: Chance, table: pd.DataFrame) -> np.ndarray:
    """Return a linear predictor that lies mostly between −1 and 1. Sites and patients have effects of their own."""
    site = pd.factorize(table.site)[0]
    age = (table.age.to_numpy() - 60) / 11
    columns = [age, table.treated, table.ward == "surgical", table.stage - 2, table.smoker]
    risk = np.column_stack(columns).astype(float) @ chance.normal(0, 0.25, len(columns))
    risk += chance.normal(0, 0.35, len(SITES))[site] + chance.normal(0, 0.15, len(SITES))[site] * age
    if "week" in table:
        patient = table.groupby(["site", "patient"]).ngroup().to_numpy()
        level, slope = chance.normal(0, 1, (2, len(table)))[:, patient]
        risk += 0.6 * level + 0.2 * slope * table.week.to_numpy()
    return risk


def mean_of(risk: np.ndarray, link: str) -> np.ndarray:
    """Return means that are positive under any link."""
    bounded = np.tanh(risk / 2)
    return {"identity": 6 + 4 * bounded, "inverse": 1 / (0.25 + 0.15 * bounded)}.get(link, np.exp(1 + 2 * bounded))


def with_outcome(chance: Chance, table: pd.DataFrame, risk: np.ndarray, model: str) -> pd.DataFrame:
    """Add the outcome `y`. A binomial one also comes as hits and misses."""
    family, link, count = family_of(model), link_of(model), len(table)
    mean = mean_of(risk, link)
    lacks_events = site_without_events(chance, table)
    if family == "binomial":
        share = {"probit": ndtr(risk - 0.3), "log": 0.22 * np.exp(0.7 * np.tanh(risk))}.get(link, expit(risk - 0.5))
        share = np.where(lacks_events, 0.0, share)
        trials = chance.integers(1, 9, count)
        hits = chance.binomial(trials, share)
        return table.assign(y=chance.binomial(1, share), hits=hits, misses=trials - hits, trials=trials)
    if family in ("poisson", "negative-binomial"):
        is_spread = chance.happens(0.3 if family == "poisson" else 0.9)
        spread = chance.gamma(2, 0.5, count) if is_spread else 1.0
        return table.assign(y=chance.poisson(np.where(lacks_events, 0.0, mean * spread)))
    if family == "ordinal":
        cuts = chance.one_of([-0.5, 0.8], [-1.0, 0.2, 1.5])
        return table.assign(y=np.searchsorted(cuts, risk + chance.logistic(size=count)))
    if family == "multinomial":
        slopes = np.array([0.0, 1.0, -0.6, 0.4][: chance.integers(2, 5)])
        places = (risk[:, None] * slopes + chance.gumbel(size=(count, len(slopes)))).argmax(axis=1)
        return table.assign(y=np.array(chance.one_of([3, 5, 7, 10], ["blood", "bone", "gut", "skin"]))[places])
    if family == "gamma":
        return table.assign(y=chance.gamma(6, mean / 6))
    if family == "tweedie":
        return table.assign(y=chance.gamma(2 * chance.poisson(1.5 * (mean / mean.mean()) ** 0.4), mean**0.6))
    if family == "gaussian":
        return table.assign(y=mean * chance.lognormal(0, 0.15, count))
    return table.assign(y=(20 + 3 * risk + 2 * chance.standard_t(5, count)).round(chance.one_of(0, 2, 8, 8)))


def site_without_events(chance: Chance, table: pd.DataFrame) -> np.ndarray:
    """Sometimes flag the rows of the smallest site."""
    sizes = table.site.value_counts()
    return (table.site == sizes.index[-1]).to_numpy() & (len(sizes) > 1 and chance.happens(0.12))


def with_follow_up(chance: Chance, table: pd.DataFrame, risk: np.ndarray, model: str) -> pd.DataFrame:
    """Add `start`, `stop`, `status` and `cause`. Some people enter late."""
    count = len(table)
    event = 150 * (chance.exponential(1, count) / np.exp(risk)) ** chance.one_of(0.7, 1.0, 1.3)
    leaving = np.minimum(chance.exponential(chance.one_of(150, 400, 2000), count), chance.one_of(365, 365, np.inf))
    has_event = (event <= leaving) & ~site_without_events(chance, table)
    unit = chance.one_of(1e-6, 1e-6, 1, 1, 10)  # the larger it is, the more times are tied
    stop = np.ceil(np.minimum(event, leaving) / unit) * unit
    start = np.floor(stop * chance.uniform(0, 0.8, count) / unit) * unit * (chance.random(count) < 0.4)
    if model != "flexible-log" and chance.happens(0.2):
        start, stop = (with_rounding_errors(chance, times) for times in (start, stop))
    censored, happened = chance.one_of(*STATUS_SPELLINGS)
    causes = chance.choice(["death", "relapse"], count, p=[0.3, 0.7] if model != CURVES else None)
    return table.assign(
        start=start,
        stop=stop,
        status=np.where(has_event, happened, censored),
        cause=np.where(has_event, causes, "censored"),
    )


def with_rounding_errors(chance: Chance, times: np.ndarray) -> np.ndarray:
    """Return the times as a difference of two ages would give them, so that ties become near ties."""
    age = chance.uniform(20, 90, len(times))
    return ((age + times / 365.25) - age) * 365.25


def with_gaps(chance: Chance, table: pd.DataFrame) -> pd.DataFrame:
    for column in ("bmi", "sex", "y"):
        if column in table and chance.happens(0.25):
            table[column] = table[column].where(chance.random(len(table)) > 0.08)
    return table


def without_events(table: pd.DataFrame, rows: pd.Series) -> pd.DataFrame:
    """Return the table with no event in these rows. An outcome that is an amount has no events."""
    if "status" in table:
        status = table.status.mask(rows, spelling_of_censored(table.status))
        return table.assign(status=status, cause=table.cause.mask(rows, "censored"))
    if "hits" in table:
        table = table.assign(hits=table.hits.mask(rows, 0), misses=table.misses.mask(rows, table.trials))
    return table.assign(y=table.y.mask(rows, 0)) if table.y.min() == 0 else table


def split_at(table: pd.DataFrame, ends) -> pd.DataFrame:
    """Return a row for each period in which a person is followed. Only the last row can have the event."""
    periods = []
    for period, (low, high) in enumerate(zip([-np.inf, *ends], [*ends, np.inf], strict=True), 1):
        goes_on = table.stop > high + NEAR
        rows = without_events(table, goes_on).assign(period=table.get("period", period))
        rows = rows.assign(start=rows.start.clip(lower=low), stop=rows.stop.mask(goes_on, high))
        periods.append(rows[(table.start < high - NEAR) & (table.stop > low + NEAR)])
    return pd.concat(periods).sort_index(kind="stable").reset_index(drop=True)


def spelling_of_censored(status: pd.Series):
    return next(pair[0] for pair in STATUS_SPELLINGS if set(map(str, status)) <= set(map(str, pair)))
