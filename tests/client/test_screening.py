"""Small sites join, because the other sites' rows hide theirs.

Nobody shows when any one site takes its own rows out.
"""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import tomli_w

from silofit.study_files import read_study
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.statistics.screening import JudgeLeverage
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites
from support.clinic import pooled_clinics
from support.wiring import Wiring


def dealt(table, sizes):
    ends = np.cumsum([0, *sizes])
    return {f"h{n:02}": table[ends[n] : ends[n + 1]].drop(columns="site").copy() for n in range(len(sizes))}


def exact(wiring, formula, **job):
    return wiring.fit(target=None, formula=formula, strategy="exact", **job)


def run_study(wiring, folder, analyses, **top):
    listed = [{"name": f"a{number}"} | each for number, each in enumerate(analyses)]
    (folder / "study.toml").write_text(tomli_w.dumps({"strategy": "exact", "analysis": listed} | top))
    with closing(StudyFolder(None, read_study(folder / "study.toml"))) as opened:
        outcome = opened.run(ConnectedSites(wiring.grid, len(wiring.tables)), lambda job: None)
    assert not outcome.failures
    return list(outcome.results.values())


@pytest.mark.parametrize("sizes", [[8] * 12, [1, 2, 5, 90, 200, 300]], ids=["all small", "some tiny"])
@pytest.mark.parametrize("job", [{"errors": "hc1"}, {"family": "binomial"}], ids=str)
def test_small_sites_all_take_part_and_the_fit_is_the_pooled_one(layout, sizes, job):
    sites = dealt(pooled_clinics(), sizes)
    formula = f"{'died' if 'family' in job else 'cost'} ~ age + sex + bmi"
    model = exact(wiring := layout.wiring(sites), formula, **job)
    family = sm.families.Binomial() if "family" in job else sm.families.Gaussian()
    oracle = smf.glm(formula, pd.concat(sites.values()), family=family).fit(tol=1e-12)
    assert model.coefficients["age"] == pytest.approx(oracle.params["age"], rel=1e-8)
    assert model.secure and model.guarded and [site.rows / layout.copies for site in model.sites.values()] == sizes
    assert all(site.means is None for site in model.sites.values() if site.rows < 10 * layout.copies)
    assert not any("sums" in each.answered for each in wiring.log)
    with pytest.raises(InputError, match=r"'h00'.*refused, by min_rows"):
        exact(layout.wiring(sites), formula, secure="off", **job)


def test_the_sites_that_keep_their_means_back_are_enough_to_hide_a_tiny_one(layout):
    model = exact(layout.wiring(dealt(pooled_clinics(), [1, 60, 60, 60, 60, 60])), "cost ~ age")
    silent = [name for name, site in model.sites.items() if site.means is None]
    assert "h00" in silent and 3 <= len(silent) < 6


def test_a_small_site_keeps_only_its_own_column_of_a_table_and_its_own_fit_back(layout, tmp_path):
    sites = dealt(pooled_clinics(), [4, 7, 9, 9, 200, 200])
    analyses = [{"describe": ["age"], "by": "site"}, {"formula": "cost ~ age", "by_site": True}]
    table, model = run_study(layout.wiring(sites), tmp_path, analyses)
    means = {line.group: line.value for line in table.lines if line.statistic == "mean"}
    assert means["all"] == pytest.approx(pd.concat(sites.values()).age.mean()) and "h00" not in means
    assert model.rows == 429 * layout.copies and set(model.heterogeneity["age"].sites) == set(means) - {"all"} == {
        "h04",
        "h05",
    }


@pytest.mark.parametrize(
    ("holders", "passes"), [([1] * 6, True), ([1, 40], False), ([1, 3, 3], True), ([1, 2, 2], True), ([1, 2, 1], False)]
)
def test_a_rare_level_needs_enough_people_without_any_one_site(layout, holders, passes):
    sites = dealt(pooled_clinics().assign(stage="early"), [100] * 6)
    for table, count in zip(sites.values(), holders, strict=False):
        table.loc[table.index[:count], "stage"] = "late"
    wiring, formula = layout.wiring(sites), 'cost ~ age + factor(stage, levels = c("early", "late"))'
    if not passes:
        with pytest.raises(InputError, match=r"'h00'.*rare level"):
            exact(wiring, formula)
        return
    oracle = smf.ols("cost ~ age + stage", pd.concat(sites.values())).fit()
    assert list(exact(wiring, formula).coefficients.values())[-1] == pytest.approx(oracle.params["stage[T.late]"])
    if max(holders) < 3:
        with pytest.raises(InputError, match="declare the levels"):
            exact(layout.wiring(sites), "cost ~ age + stage")


@pytest.mark.parametrize("coverers", [1, 2])
def test_a_person_whom_only_one_other_site_covers_is_refused(layout, coverers):
    sites = dealt(pooled_clinics().assign(twice=lambda rows: 2 * rows.age), [100] * 4)
    sites["h00"].loc[7, "twice"] += 1
    for name in ("h01", "h02")[:coverers]:
        sites[name]["twice"] += np.sin(np.arange(100))
    wiring = layout.wiring(sites)
    if coverers == 2:
        assert exact(wiring, "cost ~ age + twice").rows == 400 * layout.copies
        return
    for _ in range(2):
        wiring.log.clear()
        with pytest.raises(InputError, match="'h00': refused, by leverage: a combination of 'age' and 'twice'"):
            exact(wiring, "cost ~ age + twice")
        assert not wiring.sent_sums()
    assert (
        JudgeLeverage.route not in wiring.routes()
    )  # the refusal is remembered, so the distortion cannot be averaged away


def test_a_later_study_without_the_small_site_that_was_hidden_is_blurred(layout, tmp_path):
    sites = dealt(pooled_clinics(), [2, 100, 100, 100])
    policies = {name: Policy(ledger=tmp_path / name) for name in sites}
    exact(layout.wiring(sites, policies=policies), "cost ~ age")
    others = {name: table for name, table in sites.items() if name != "h00"}
    model = exact(layout.wiring(others, policies=policies), "cost ~ age")
    assert model.blurred
    assert "hid people of h00" in model.notes[0]
    with pytest.raises(InputError, match="'h00'"):
        exact(layout.wiring(sites, policies=policies), "cost ~ age", secure="off")
    assert not exact(layout.wiring(sites, policies=policies), "visits ~ bmi").blurred


@pytest.mark.parametrize("job", [{"formula": "cost ~ age", "strategy": "exact"}, {"describe": ["ward"]}], ids=str)
def test_a_later_study_that_adds_a_site_of_one_person_is_blurred(layout, tmp_path, job):
    sites = dealt(pooled_clinics(), [100, 100, 100, 1])
    policies = {name: Policy(ledger=tmp_path / name) for name in sites}
    layout.wiring(dict(list(sites.items())[:3]), policies=policies).fit(target=None, **job)
    result = layout.wiring(sites, policies=policies).fit(target=None, **job)
    assert result.blurred
    assert "h03 needs other sites to hide its people" in result.notes[0]


def test_one_verdict_has_every_reason_and_nothing_runs(layout, tmp_path):
    sites = dealt(pooled_clinics(), [200] * 4)
    sites["h01"].loc[207, "cost"] = 1e6
    sites["h02"].loc[407, "ward"] = "attic room"
    wiring = layout.wiring(sites)
    with pytest.raises(InputError) as refused:
        run_study(wiring, tmp_path, [{"formula": each} for each in ("bmi ~ age", "cost ~ sex", "visits ~ ward")])
    assert "'h01', in 'a1': refused, by leverage" in str(refused.value) and "'h02', in 'a2'" in str(refused.value)
    assert not wiring.sent_sums() and b"attic room" not in wiring.received()


def test_a_description_is_suppressed_by_its_pooled_counts(layout, tmp_path):
    sites = dealt(pooled_clinics(), [6, 12, 200, 200])
    [table] = run_study(layout.wiring(sites), tmp_path, [{"describe": ["sex", "age"], "by": "died"}])
    rows = pd.concat(sites.values())
    found = {line[:4]: line.value for line in table.lines}
    assert found["1", "sex", "f", "n"] == layout.copies * len(rows.query("died == 1 and sex == 'f'"))
    assert found["1", "age", "", "mean"] == pytest.approx(rows[rows.died == 1].age.mean())


def test_a_crude_model_beside_an_imputed_one_where_a_site_has_two_gaps(layout, tmp_path):
    sites = dealt(pooled_clinics(), [200] * 3)
    for table, gaps in zip(sites.values(), (2, 30, 30), strict=True):
        table.loc[table.index[:gaps], "bmi"] = np.nan
    analyses = [{"formula": "cost ~ age"}, {"formula": "cost ~ age + bmi", "missing": "impute", "imputations": 2}]
    assert [each.rows for each in run_study(layout.wiring(sites), tmp_path, analyses, same_rows=True)] == [
        600 * layout.copies
    ] * 2


def test_a_site_that_forgets_all_between_messages_can_be_screened(layout, tmp_path):
    """As a SuperNode does, which keeps only Flower's state and the ledger."""
    sites = dealt(pooled_clinics(), [3, 100, 100])
    policies = {name: Policy(ledger=tmp_path / name, require_approval=False) for name in sites}

    def forgetful(site, message, answer):
        wiring.gates[site] = Gate(site=wiring._site(site), policy=policies[site])
        return answer(message)

    wiring = layout.wiring(sites, policies=policies, meddle=forgetful)
    assert exact(wiring, "cost ~ ns(age, 2) + bmi").rows == 203 * layout.copies


@pytest.mark.thorough
def test_no_random_study_that_passes_lets_a_value_be_solved_for(tmp_path):
    """The oracle stacks the vectors that cost is summed with, over all the rows and without each site in turn."""
    passed = refused = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        table = pooled_clinics().sample(frac=1, random_state=seed).reset_index(drop=True)
        table["bmi"] = table.bmi.where(random.random(800) > random.choice([0, 0.01, 0.3]))
        table["rare"] = 1.0 * (random.random(800) < random.choice([0.02, 0.3]))
        sites = dealt(table, random.choice([1, 3, 8, 30, 80], random.integers(2, 6)))
        terms = [
            list(random.choice(["age", "bmi", "rare", "years"], 2, replace=False)) for _ in range(random.integers(1, 4))
        ]
        limits = random.choice([0, 0, 30, 45, 45.5], len(terms))
        analyses = [
            {"formula": f"cost ~ {' + '.join(own)}", "where": f"age > {at}"}
            for own, at in zip(terms, limits, strict=True)
        ]
        wiring = Wiring(sites, Policy())
        try:
            models = run_study(wiring, tmp_path, analyses)
        except InputError:
            refused += 1
            assert not wiring.sent_sums()
            continue
        passed += 1
        rows = pd.concat(sites.values(), keys=sites)
        home = rows.index.get_level_values(0)
        vectors = []
        for own, limit, model in zip(terms, limits, models, strict=True):
            if model.blurred:
                continue
            used = (rows[own].notna().all(axis=1) & (rows.age > limit)).to_numpy()
            vectors += [used, *(rows[name].fillna(0) * used for name in (*own, "cost"))]
            vectors += [used & (home == name) for name, site in model.sites.items() if site.means]
        for absent in (None, *sites):
            matrix = np.array(vectors, float).T[home != absent]
            assert np.diag(matrix @ np.linalg.pinv(matrix, 1e-11)).max() <= 0.9 + 1e-9, seed
    assert passed > 15
    assert refused > 10


@pytest.mark.parametrize("by", [{}, {"by": "sex"}, {"by": "site"}], ids=str)
def test_two_tables_of_categories_that_differ_by_one_person(layout, tmp_path, by):
    sites = dealt(pooled_clinics(), [100] * 3)
    sites["h00"].loc[7, "age"] = 99
    analyses = [{"describe": ["ward"]} | by, {"describe": ["ward"], "where": "age < 99"} | by]
    everybody, others = (
        {line[:4]: line.value for line in each.lines} for each in run_study(Wiring(sites), tmp_path, analyses)
    )
    hers = "all", "ward", sites["h00"].ward[7], "n"
    assert everybody[hers] - others[hers] == 1
    assert [each.blurred for each in run_study(layout.wiring(sites), tmp_path, analyses)] == [None, True]


def test_a_renamed_column_is_not_forgotten(layout, tmp_path):
    sites = dealt(pooled_clinics(), [100] * 3)
    policies = {name: Policy(ledger=tmp_path / name) for name in sites}
    layout.wiring(sites, policies=policies).fit(target=None, describe=["cost"])
    sites["h00"] = sites["h00"][1:]
    renamed = {name: table.rename(columns={"cost": "bill"}) for name, table in sites.items()}
    assert layout.wiring(renamed, policies=policies).fit(target=None, describe=["bill"]).blurred


def test_errors_by_patient_where_a_small_site_has_one_patient_with_two_rows(layout):
    sites = dealt(pooled_clinics(), [3, 100, 100])
    sites = {name: table.assign(pair=np.arange(len(table)) // 2) for name, table in sites.items()}
    assert exact(layout.wiring(sites), "cost ~ age", cluster="pair").inference.clusters == 102
