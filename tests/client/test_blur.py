"""An analysis that is safe alone, but not beside another answer, is answered with secret weights."""

import json
import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import silofit
from leaks.detector import patients
from silofit_client.gate.ledger import Ledger
from silofit_client.gate.policy import Policy
from silofit_client.rows.clusters import rows_beyond_a_common_size
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.spec.study import study_of
from silofit_common.statistics.survey import Declare
from silofit_server.federation.federation import Federation
from silofit_server.report.exhibits import exhibits_of
from silofit_server.report.methods import methods
from silofit_server.study.folders import StudyFolder
from support.tables import write_sites
from support.wiring import Killed, Wiring, dying_after

LINEAR = {"formula": "cost ~ age + hiv"}
WITHOUT_HER = {"where": "number != 7"}


def hospitals(*sizes, seed=0):
    return {name: patients(size, seed + place) for place, (name, size) in enumerate(zip("abcdef", sizes, strict=False))}


def study(*analyses, **top):
    listed = [{"name": f"a{place}"} | each for place, each in enumerate(analyses)]
    return study_of({"analysis": listed} | top, "study.toml", None, {})


def run(wiring, *analyses, out=None, resume=False, **top):
    with closing(StudyFolder(out, study(*analyses, **top), resume)) as folder:
        outcome = folder.run(wiring.connected(), lambda job: None)
    assert not outcome.failures
    return list(outcome.results.values())


def ledgers(folder, tables):
    return {name: Policy(ledger=folder / f"{name}.sqlite") for name in tables}


def after_a_correction(layout, tables):
    """Return the sites, once they have answered exactly for a table in which one value was wrong."""
    policies = ledgers(layout.folder, tables)
    wrong = tables | {"a": tables["a"].assign(age=lambda rows: rows.age + (rows.index == 7))}
    run(layout.wiring(wrong, policies=policies), LINEAR)
    return layout.wiring(tables, policies=policies)


def with_secret_weights(wiring, tables):
    """Return the pooled rows with the weights that the sites gave them, which only a test can see."""
    asked = next(each for each in reversed(wiring.log) if each.route == Declare.route).asked["request"]
    selection = Selection(features=("age",), draw=Declare.unpack(asked).selection.draw)
    weights = {
        name: np.concatenate([each.blur for each in site.rows(selection).parts()])
        for name, site in wiring.sites.items()
    }
    return pd.concat(table.assign(u=weights[name][: len(table)]) for name, table in tables.items())


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_a_blurred_model_is_the_fit_with_the_secret_weights(layout, family):
    tables = hospitals(150, 120, 100)
    formula = {"gaussian": "cost", "binomial": "died", "poisson": "visits"}[family] + " ~ age + hiv"
    wiring = after_a_correction(layout, tables)
    [model] = run(wiring, {"formula": formula, "family": family, "errors": "classical"})
    rows = with_secret_weights(wiring, tables)
    assert rows.u.sum() == pytest.approx(370)
    assert rows.u.std() == pytest.approx(0.2, abs=0.03)
    rows = pd.concat([rows] * layout.copies, ignore_index=True)
    oracle = smf.glm(formula, rows, family=getattr(sm.families, family.title())(), freq_weights=rows.u).fit(tol=1e-13)
    assert model.blurred
    assert model.rows == len(rows)
    assert model.coefficients["age"] == pytest.approx(oracle.params["age"], rel=1e-7)
    assert model.standard_errors["age"] == pytest.approx(oracle.bse["age"] * 1.04**0.5, rel=1e-6)


def test_a_blurred_table_has_weighted_means_and_whole_counts(layout):
    tables = hospitals(150, 120, 100)
    wiring = after_a_correction(layout, tables)
    [table] = run(wiring, {"describe": ["age", "ward"], "by": "hiv"})
    rows = with_secret_weights(wiring, tables).query("hiv == 'yes'")
    found = {line[:4]: line.value for line in table.lines}
    assert found["yes", "age", "", "mean"] == pytest.approx(np.average(rows.age, weights=rows.u))
    assert found["yes", "age", "", "median"] == pytest.approx(rows.age.median(), abs=1.5)
    assert found["yes", "ward", "east", "n"] == round(layout.copies * rows.u[rows.ward == "east"].sum())
    assert found["yes", "ward", "east", "n"] + found["yes", "ward", "west", "n"] == found["yes", "ward", "", "n"]
    assert found["yes", "age", "", "missing"] == 0


ANALYSES = {
    "robust": {"formula": "cost ~ age + hiv", "errors": "hc3", "exposure": "hiv", "subgroups": ["ward"]},
    "cox": {"formula": "Surv(days, died) ~ ns(age, 2) + hiv", "by_site": True},
    "flexible": {"formula": "Surv(days, died) ~ age + hiv", "family": "flexible", "exposure": "hiv", "at": 200},
    "ordinal": {"formula": "pain ~ age + hiv", "family": "ordinal"},
    "negative binomial": {"formula": "visits ~ age + hiv", "family": "negative-binomial"},
    "mixed": {"formula": "died ~ age + hiv + (1 | site)", "family": "binomial"},
    "quantile": {"formula": "cost ~ age + hiv", "loss": "quantile"},
    "huber": {"formula": "cost ~ age + hiv", "loss": "huber"},
    "left out": {"formula": "died ~ age + hiv", "family": "binomial", "leave_site_out": True},
    "weights": {"formula": "cost ~ age + hiv", "weights": "pain", "site_effects": True},
    "imputed": {"formula": "cost ~ age + hiv + gaps", "missing": "impute", "imputations": 3},
    "fedavg": {"formula": "cost ~ age + hiv", "strategy": "fedavg", "rounds": 30, "test_fraction": 0.2},
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ANALYSES)
def test_each_kind_of_model_is_blurred_and_stays_near_the_exact_one(name):
    tables = hospitals(200, 160, 120)
    for table in tables.values():
        table["gaps"] = table.bmi.where(table.index % 9 > 0)
    [exact] = run(Wiring(tables), ANALYSES[name] | ({"strategy": "exact"} if name == "fedavg" else {}))
    wiring = Wiring(tables | {"a": tables["a"][1:]}, Policy())
    run(wiring, LINEAR)
    wiring.sites["a"].source = Wiring(tables).sites["a"].source
    [model] = run(wiring, ANALYSES[name])
    assert model.blurred
    gap = abs(model.coefficients["hiv=yes"] - exact.coefficients["hiv=yes"]) / exact.standard_errors["hiv=yes"]
    assert 1e-6 < gap < 0.8
    if name != "fedavg":
        share = 0.35 if name in ("quantile", "imputed") else 0.1
        assert model.standard_errors["hiv=yes"] == pytest.approx(exact.standard_errors["hiv=yes"], rel=share)
    assert all("Blurred." in each.table.footnote for each in exhibits_of(model))


def test_a_first_study_on_one_set_of_rows_is_exact_and_says_nothing_of_blur(layout):
    analyses = [{"describe": ["age", "ward"], "by": "hiv"}, LINEAR, {"curves": "Surv(days, died) ~ hiv"}]
    results = run(layout.wiring(hospitals(150, 8, 100)), *analyses)
    assert not any("blurred" in each.stored() for each in results)


def test_within_a_study_the_model_stays_exact_and_the_table_with_its_gaps_is_blurred(layout):
    tables = hospitals(150, 120, 100)
    tables["a"].loc[7, "bmi"] = np.nan
    analyses = [{"describe": ["age", "bmi"]}, {"formula": "cost ~ age + bmi"}]
    wiring = layout.wiring(tables)
    said = wiring.connected().convene(study(*analyses)).in_words()
    assert "'a0' will be blurred, since its rows differ from those of 'a1'" in said
    assert "'a1' will be exact." in said
    table, model = run(wiring, *analyses)
    assert json.loads(table.to_json())["blurred"] is True
    assert not model.blurred
    assert "Blurred." in exhibits_of(table)[0].table.footnote
    paragraph = methods(study(*analyses), {"a0": table, "a1": model}, ())[1]
    assert "the sums were blurred" in paragraph
    assert "allow for that (a0)." in paragraph


def test_asking_again_gets_the_same_weights_and_other_rows_or_another_sites_change_get_fresh_ones(layout):
    tables = hospitals(150, 120, 100)
    policies = ledgers(layout.folder, tables)

    def mean(tables, analysis):
        return run(layout.wiring(tables, policies=policies), analysis)[0].sites["b"].means["age"]

    def draws():
        with Ledger(policies["b"].ledger, "b").opened() as ledger:
            return ledger.draws()

    exact = mean(tables, LINEAR)
    first = mean(tables, LINEAR | WITHOUT_HER)
    assert first != exact
    assert mean(tables, {"formula": "bmi ~ age"} | WITHOUT_HER) == pytest.approx(first, rel=1e-12)
    assert draws() == 1
    assert mean(tables, LINEAR | {"where": "number != 8"}) not in (exact, first)
    assert mean(tables | {"a": tables["a"].assign(bmi=20.0 + tables["a"].pain)}, LINEAR | WITHOUT_HER) != first
    assert draws() == 3


def test_two_blurred_studies_that_would_show_somebody_together_get_different_weights():
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table["diabetes"] = 1 * (table.hiv == "yes")
        table["insulin"] = table.diabetes * (table.number != 7)
    wiring = Wiring(tables, Policy())
    run(wiring, LINEAR | {"where": "number != 8"})
    first, second = (run(wiring, {"formula": f"cost ~ {each}"})[0] for each in ("diabetes", "insulin"))
    assert (first.blurred, second.blurred) == (True, True)
    assert first.target_mean != second.target_mean
    with pytest.raises(InputError, match="a combination of 'diabetes' and 'insulin'"):
        run(Wiring(tables, Policy()), {"formula": "cost ~ diabetes"}, {"formula": "cost ~ insulin"})


def test_a_level_of_under_ten_is_refused_by_name_and_merging_it_works(layout):
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[20:23, "ward"] = "icu"
    model = {"formula": "cost ~ ward"}
    assert not run(layout.wiring(tables), model)[0].blurred
    wiring = after_a_correction(layout, tables)
    with pytest.raises(InputError) as refused:
        run(wiring, model)
    for words in ("by blur", "That level is 'icu'", "--recode", "the table has changed since 'a0' of 20", "--exact"):
        assert words in str(refused.value)
    assert not wiring.sent_sums()
    assert run(wiring, model | {"recode": ["ward:icu=east"]})[0].blurred
    [table] = run(wiring, {"describe": ["ward"]})
    assert {line.level: line.value for line in table.lines if line.statistic == "n"}["icu"] is None


def test_a_second_set_of_curves_of_the_same_people_is_blurred(layout):
    """Exact, the overall curve less that of those without HIV would leave single deaths alone in a window."""
    tables = hospitals(150, 120, 100)
    wiring = layout.wiring(tables)
    by_hiv = {"curves": "Surv(days, died) ~ hiv", "times": [300]}
    overall, groups = run(wiring, {"curves": "Surv(days, died) ~ 1"}, by_hiv)
    assert (overall.blurred, groups.blurred) == (None, True)
    [exact] = run(Wiring(tables), by_hiv)
    for ours, theirs in zip(groups.curves, exact.curves, strict=True):
        assert ours.at(300).estimate == pytest.approx(theirs.at(300).estimate, abs=0.06)
    wiring = layout.wiring(tables)
    first, second = run(wiring, by_hiv | {"times": [200]}, by_hiv | {"times": [201]})
    assert (first.blurred, second.blurred) == (None, True)
    assert "who left when" in " ".join(second.notes)


def test_curves_of_other_people_stay_exact():
    curves = ({"curves": "Surv(days, died) ~ 1", "where": f'hiv == "{each}"'} for each in ("yes", "no"))
    assert not any(each.blurred for each in run(Wiring(hospitals(150, 120, 100), Policy()), *curves))


@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_blurred_study_resumes_to_the_same_figures(tmp_path, share):
    tables = hospitals(150, 120, 100)
    analyses = [LINEAR, {"formula": "died ~ age", "family": "binomial"} | WITHOUT_HER]
    analyses += [{"curves": "Surv(days, died) ~ hiv", "times": [each]} for each in (200, 201)]
    policies, copies = ({name: Policy(ledger=tmp_path / f"{name}{end}") for name in tables} for end in (".a", ".b"))
    for name, gate in Wiring(tables, policies=policies).gates.items():  # the same ledger gives the same blur
        with gate.ledger.opened():
            pass
        shutil.copy(policies[name].ledger, copies[name].ledger)
    whole = run(wiring := Wiring(tables, policies=copies), *analyses, out=tmp_path / "whole")
    dying = dying_after(int(len(wiring.log) * share))
    with pytest.raises(Killed):
        run(Wiring(tables, policies=policies, meddle=dying), *analyses, out=tmp_path / "out")
    resumed = run(Wiring(tables, policies=policies), *analyses, out=tmp_path / "out", resume=True)
    assert [each.blurred for each in resumed] == [each.blurred for each in whole] == [None, True, None, True]
    assert (tmp_path / "out" / "tables.tex").read_text() == (tmp_path / "whole" / "tables.tex").read_text()


def test_a_server_that_leaves_the_blur_out_gets_no_sum(monkeypatch):
    monkeypatch.setattr(Federation, "screen_late", lambda *arguments: None)  # ours would put the blur back in
    wiring = Wiring(hospitals(150, 120, 100), Policy())
    run(wiring, LINEAR)
    wiring.log.clear()
    connected = wiring.connected()
    participants = connected.convene(study(LINEAR | WITHOUT_HER))
    participants.protections["a0"] = participants.protections["a0"].but(rows="")
    with closing(StudyFolder(None, study(LINEAR | WITHOUT_HER))) as folder, pytest.raises(silofit.SilofitError):
        connected.analyse("a0", folder.store("a0"))
    assert not wiring.sent_sums()


def test_fit_screen_says_what_will_be_blurred_and_opens_nothing(cli, tmp_path):
    files = write_sites(tmp_path / "data", hospitals(150, 120, 100))
    (tmp_path / "policy.toml").touch()
    job = (*files, "--policy", tmp_path / "policy.toml", "--runtime", "inline", "--formula", "cost ~ age")
    assert "The job will be exact." in cli("fit", *job, "--where", "number != 7", "--screen")[1]
    assert cli("fit", *job, "--out", tmp_path / "first")[0] == 0
    assert "The job will be blurred, since its rows differ" in cli("fit", *job, "--where", "number != 7", "--screen")[1]
    status, shown, _ = cli("fit", *job, "--where", "number != 7", "--out", tmp_path / "second")
    assert status == 0
    assert "Blurred." in shown
    assert "Blurred." in (tmp_path / "second" / "report.html").read_text()
    assert silofit.load(tmp_path / "second").predict(patients(5, 9)).shape == (5,)


@pytest.mark.parametrize("seed", range(30))
def test_evened_clusters_have_sizes_that_three_people_share(seed):
    random = np.random.default_rng(seed)
    clusters = random.permutation(np.repeat(np.arange(count := random.integers(3, 40)), random.geometric(0.3, count)))
    kept = ~rows_beyond_a_common_size(clusters, clusters, np.ones(len(clusters), bool), 3)
    before, after = np.bincount(clusters), np.bincount(clusters[kept], minlength=count)
    assert (after == 0).sum() < 3
    assert before[after == 0].max(initial=0) < before[after > 0].min()
    assert np.unique(after[after > 0], return_counts=True)[1].min() >= 3
    assert kept.all() == (np.unique(before, return_counts=True)[1].min() >= 3)


def test_one_patient_with_a_single_visit_does_not_cost_the_others_theirs():
    clusters = np.repeat(np.arange(50), [1] + [5] * 49)
    assert np.flatnonzero(rows_beyond_a_common_size(clusters, clusters, np.ones(246, bool), 3)).tolist() == [0]
