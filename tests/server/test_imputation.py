"""Multiple imputation by chained equations."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest

import silofit
from benchmarks import imputation
from silofit_client.gate.policy import Policy
from silofit_server.inference.rubin import pooled_model
from support.missing import TRUTH, coverage, with_gaps
from support.wiring import Wiring


@pytest.mark.thorough
def test_intervals_cover_the_truth_where_complete_cases_are_biased():
    covered, mean = coverage(range(100), missing="impute", imputations=5)
    assert 0.92 <= covered.mean() <= 0.98 and mean.to_dict() == pytest.approx(TRUTH, abs=0.04)
    covered, mean = coverage(range(25))
    assert covered.x < 0.8 and mean.x < 0.9


@pytest.mark.parametrize("case", [imputation.interaction, imputation.gamma, imputation.spline])
def test_interactions_families_and_curves_keep_their_slopes(case):
    """`make bench ONLY=imputation` runs 300 tables of each kind."""
    trials = [imputation.trial(partial(case, rows=5000), seed, imputations=2) for seed in range(6)]
    assert np.mean([each.ratio for each in trials], axis=0) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    "job", [{"site_effects": True}, {"loss": "huber"}, {"family": "negative-binomial"}, {"cluster": "site"}], ids=str
)
def test_site_effects_and_other_likelihoods_are_imputed_under_the_default_policy(job):
    random, sites = np.random.default_rng(0), {}
    for place, name in enumerate("abcd"):
        shift = place * job.get("site_effects", 0)
        x = random.normal(shift, size=2000)
        y = random.normal(0.5 * x - 2 * shift)
        y = random.negative_binomial(3, 3 / (3 + np.exp(0.5 * x))) if "family" in job else y
        sites[name] = imputation.with_gaps(random, pd.DataFrame({"x": x, "y": y}), "x")
    model = Wiring(sites, Policy()).fit(strategy="exact", missing="impute", imputations=3, **job)
    assert model.coefficients["x"] == pytest.approx(0.5, abs=0.04) and model.rows == 8000


@pytest.mark.parametrize(
    ("formula", "job"),
    [
        ("visits ~ x + offset(log(years))", {"family": "poisson"}),
        ("share ~ x", {"family": "binomial", "weights": "n"}),
        ("cost ~ x", {"family": "gamma", "link": "log"}),
        ("mean ~ x", {"weights": "n"}),
    ],
)
def test_counts_shares_costs_and_weighted_rows_keep_their_slope(formula, job):
    random, rows = np.random.default_rng(0), 20_000
    x, years, n = random.normal(size=rows), random.uniform(0.1, 5, rows), random.integers(1, 30, rows)
    table = pd.DataFrame({"x": np.where(random.random(rows) < 0.3, np.nan, x), "years": years, "n": n}).assign(
        visits=random.poisson(years * np.exp(0.5 * x)),
        share=random.binomial(n, 1 / (1 + np.exp(2 - 0.5 * x))) / n,
        cost=random.gamma(2, np.exp(0.5 * x) / 2),
        mean=random.normal(0.5 * x, 2 / np.sqrt(n)),
    )
    job = job | {"target": None, "formula": formula, "strategy": "exact", "missing": "impute", "imputations": 3}
    model = Wiring({name: table[place::3] for place, name in enumerate("abc")}, Policy()).fit(secure="on", **job)
    assert model.coefficients["x"] == pytest.approx(0.5, rel=0.04)


def test_a_city_among_villages_leaves_the_imputation_its_slope():
    random = np.random.default_rng(0)
    x, people = random.normal(size=300), np.append(2e6, random.lognormal(7, 1, 299).round())
    table = pd.DataFrame({"x": x, "people": people, "cases": random.poisson(people * 0.01 * np.exp(0.5 * x))})
    table.loc[1::3, "x"] = np.nan
    job = {"formula": "cases ~ x + offset(log(people))", "family": "poisson", "missing": "impute"}
    assert silofit.fit(table, strategy="exact", **job).coefficients["x"] == pytest.approx(0.5, abs=0.05)


def test_rubins_rules_combine_the_fits_as_their_closed_form_says():
    models = [silofit.fit(with_gaps(seed), "y", strategy="exact") for seed in range(4)]
    pooled = pooled_model(models, 1)
    values, errors = np.array([(each.coefficients["x"], each.standard_errors["x"]) for each in models]).T
    between = 1.25 * values.var(ddof=1)
    share, left = between / (total := np.mean(errors**2) + between), models[0].df_resid
    old, observed = 3 / share**2, (left + 1) / (left + 3) * left * (1 - share)
    found = pooled.coefficients["x"], pooled.standard_errors["x"] ** 2, pooled.imputation.df["x"]
    assert found == pytest.approx((values.mean(), total, old * observed / (old + observed)))


def test_masked_it_is_the_same_even_if_a_site_restarts_and_no_imputed_value_leaves(tmp_path):
    sites = {name: table.assign(y=1 * (table.y > 0.5)) for name, table in with_gaps(0, 900, 3).items()}
    job = {"strategy": "exact", "missing": "impute", "imputations": 3, "family": "binomial"}
    plain = Wiring(sites, Policy()).fit(**job)

    def forgetful(site, message, answer):
        wiring.sites[site]._at_hand.chains = None
        return answer(message)

    wiring = Wiring(sites, Policy(), meddle=forgetful)
    model = wiring.fit(secure="on", out=tmp_path, **job)
    assert model.standard_errors == plain.standard_errors and not any("sums" in each.answered for each in wiring.log)
    assert model.metrics.rows == 900 and "3 imputations are pooled" in (tmp_path / "report.html").read_text()


def test_a_column_with_one_gap_is_refused_with_a_cure_that_works():
    sites, job = with_gaps(0, 600), {"strategy": "exact", "missing": "impute", "imputations": 2}
    sites["site0"] = sites["site0"].assign(z=lambda table: table.z.where(table.index != 4))
    with pytest.raises(silofit.InputError, match=re.escape('complete = ["z ~ 1"]')):
        Wiring(sites, Policy()).fit(**job)
    record = Wiring(sites, Policy()).fit(complete=["z ~ 1"], **job).sites["site0"]
    assert record.rows == 299 and set(record.filled) == {"x", "group"}
