"""Multinomial logistic regression, exact and by rounds."""

import numpy as np
import pandas as pd
import pytest
import torch

import silofit
from silofit_client.gate.policy import Policy
from silofit_common.design.block import Block
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.multinomial import Multinomial
from support.clinic import clinics, fit_clinics, pooled_clinics
from support.wiring import Killed, Wiring, dying_after

FORMULA = "kind ~ age * sex + ward"
JOB = {"target": None, "formula": FORMULA, "family": "multinomial"}
# m <- nnet::multinom(kind ~ age * sex + ward, tumours, reltol = 1e-16, maxit = 5000)
# c(t(coef(m))), c(t(summary(m)$standard.errors)), deviance(m), AIC(m), and predict(m, tumours[1, ], "probs")
ESTIMATES = [
    *(-3.0376142, 0.056257657, -1.493527, -0.11893015, 0.018165105, 0.015706753),
    *(1.7186136, -0.03160657, 1.1709912, -0.26260294, 0.78658936, -0.014434649),
]
ERRORS = [
    *(0.77017793, 0.01352106, 1.2036289, 0.23346861, 0.2586874, 0.020464006),
    *(0.64454002, 0.012089705, 0.9053775, 0.21185172, 0.21819307, 0.016949273),
]
DEVIANCE, AIC, ACCURACY = 1526.555727, 1550.555727, 0.51875
FIRST_ROW = [0.2353241364, 0.2317533566, 0.5329225070]


def tumours():
    table = pooled_clinics()
    age, male = (table.age - 54) / 11, table.sex == "m"
    scores = np.array([0 * age, 0.8 * age - 0.5 * male, 0.5 * male - 0.4 * age + 0.6 * (table.ward == "west")]).T
    places = (scores + np.random.default_rng(5).gumbel(size=scores.shape)).argmax(axis=1)
    return table.assign(kind=np.array(["bone", "gut", "skin"])[places])


def test_its_derivatives_are_those_of_torchs_cross_entropy():
    random = np.random.default_rng(0)
    block = Block(random.normal(size=(30, 3)), 1.0 * random.integers(0, 4, 30), random.uniform(0.5, 2, 30))
    z, y, weights, point = map(torch.tensor, (block.z, block.y.astype(int), block.row_weights, random.normal(size=9)))

    def total(parameters):
        scores = torch.nn.functional.pad(z @ parameters.reshape(3, 3).T, (1, 0))
        return torch.nn.functional.cross_entropy(scores, y, reduction="none") @ weights

    found = SumOfLosses(loss=Multinomial(classes=4)).expand(block, point.numpy())
    assert found.value == pytest.approx(float(total(point)))
    np.testing.assert_allclose(found.gradient, torch.autograd.functional.jacobian(total, point))
    np.testing.assert_allclose(found.hessian, torch.autograd.functional.hessian(total, point), atol=1e-12)


def test_masked_and_guarded_it_equals_multinom(tmp_path):
    model = fit_clinics(FORMULA, tumours(), family="multinomial", out=tmp_path)
    written = pd.read_csv(tmp_path / "coefficients.csv")
    assert list(written.columns[:2]) == ["y.level", "term"] and list(written["y.level"]) == ["gut"] * 6 + ["skin"] * 6
    assert list(written.estimate) == pytest.approx(ESTIMATES, rel=1e-5)
    assert list(written["std.error"]) == pytest.approx(ERRORS, rel=1e-5)
    assert (model.deviance, model.aic) == pytest.approx((DEVIANCE, AIC)) and model.accuracy == pytest.approx(
        ACCURACY, abs=0.01
    )
    stored = silofit.load(tmp_path)
    assert list(stored.predict_proba(tumours()[:1]).iloc[0]) == pytest.approx(FIRST_ROW, rel=1e-6)
    assert np.mean(stored.predict(tumours()) == tumours().kind) == ACCURACY
    assert stored.table().loc["skin", "ward=west"].estimate == pytest.approx(0.78658936, rel=1e-5)
    assert stored.test("ward").df == [4] and stored.test("gut:age = 0").se == pytest.approx(0.01352106, rel=1e-5)
    assert "skin" in (tmp_path / "report.html").read_text()


def test_another_reference_class_gives_the_differences():
    model = silofit.fit(clinics(tumours()), **JOB, reference="kind=skin")
    assert model.coefficients["gut:age"] == pytest.approx(0.056257657 + 0.03160657, rel=1e-5)


def test_a_study_has_a_column_for_each_class(tmp_path):
    (study := tmp_path / "study.toml").write_text(
        f'[[analysis]]\nname = "m"\nformula = "{FORMULA}"\nfamily = "multinomial"'
    )
    silofit.run_study(clinics(tumours()), study, out=tmp_path / "out")
    page = (tmp_path / "out" / "tables.html").read_text()
    assert "skin: Odds ratio" in page and "2.20 (1.43 to 3.37)" in page and "a multinomial logistic regression" in page


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold", "fedsvrg"])
def test_rounds_reach_it_under_the_default_policy(strategy):
    model = Wiring(clinics(tumours()), Policy()).fit(**JOB, strategy=strategy, secure="on")
    assert list(model.values.values()) == pytest.approx(ESTIMATES, abs=0.05) and model.optimum_distance < 0.02


def test_the_history_has_the_accuracy_and_a_killed_run_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("silofit_server.session.store.CHECKPOINT_SECONDS", 0)
    job = JOB | {"rounds": 10, "fraction": 0.5, "test_fraction": 0.25, "l2": 0.001}
    model = silofit.fit(clinics(tumours()), **job)
    last = model.history.iloc[-1]
    assert (last.accuracy, last.test_accuracy) == (model.accuracy, model.test_accuracy)
    right = np.sum(model.predict(tumours()) == tumours().kind)
    assert model.accuracy * model.file.rows + model.test_accuracy * model.test_rows == pytest.approx(right)
    with pytest.raises(Killed):
        Wiring(clinics(tumours()), meddle=dying_after(60)).fit(out=tmp_path, **job)
    assert (again := Wiring(clinics(tumours()))).fit(
        out=tmp_path, resume=True, **job
    ).coefficients == model.coefficients
    assert "Resuming after round" in again.heard


def test_a_class_that_a_level_lacks_is_named_as_separated():
    table = tumours()
    table.loc[(table.ward == "north") & (table.kind == "gut"), "kind"] = "bone"
    model = silofit.fit(clinics(table), formula="kind ~ ward", family="multinomial")
    assert [name for name, error in model.standard_errors.items() if error is None] == ["gut:ward=north"]
    assert "separation" in " ".join(model.notes)


def test_a_slope_that_rests_on_one_person_of_a_class_is_refused():
    table = tumours()
    table.loc[table.index[(table.sex == "m") & (table.kind == "gut")][1:], "kind"] = "bone"
    with pytest.raises(silofit.InputError, match="has a slope of its own"):
        fit_clinics(FORMULA, table, family="multinomial")


@pytest.mark.parametrize("job", [{"errors": "hc1"}, {"cv": 3}, {"site_effects": True}, {"missing": "impute"}], ids=str)
def test_what_it_cannot_go_with_is_refused_by_name(job):
    with pytest.raises(silofit.InputError, match="--family multinomial cannot go with"):
        silofit.fit(clinics(tumours()), **JOB, **job)


def test_compare_draws_the_papers_experiment(cli, tmp_path):
    assert (
        cli("partition", "--synthetic", "1,1", "--classes", 3, "--sites", 6, "--features", 4, "--out", tmp_path)[0] == 0
    )
    job = "--target", "y", "--family", "multinomial", "--strategy", "fedavg,fedprox", "--test-fraction", 0.1
    conditions = "--stragglers", "0,0.5", "--rounds", 3, "--seeds", 1, "--lr", 0.01
    status, out, _ = cli("compare", *sorted(tmp_path.glob("*.csv")), *job, *conditions, "--out", tmp_path / "c")
    assert status == 0 and "held-out accuracy" in out
    figure = (tmp_path / "c" / "held_out.svg").read_text()
    assert figure.count("<svg") == 3 and "stragglers=0.5" in figure and figure.count(">fedprox<") == 2
    rounds, results = (pd.read_csv(tmp_path / "c" / f"{name}.csv") for name in ("rounds", "results"))
    assert list(rounds[rounds["round"] == 3].test_accuracy) == pytest.approx(list(results.test_accuracy[:4]))
