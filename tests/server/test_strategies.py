import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import ElasticNet
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import silofit
from silofit_common.errors import DivergenceError, InputError
from silofit_common.statistics.training import Train
from support import oracles
from support.processes import history
from support.tables import make_sites, pooled, weights, with_ones
from support.wiring import Wiring

ITERATIVE = ["fedavg", "fedprox", "fedsgd", "fedsvrg"]


@pytest.mark.parametrize(("mu", "expected"), [(0, 4), (2, 2), (6, 1)])
@pytest.mark.parametrize("backend", ["numpy", "numba", "torch"])
def test_fedprox_on_one_row_has_its_closed_form(mu, expected, backend):
    job = {"strategy": "fedprox", "mu": mu, "no_intercept": True, "scaling": "none", "rounds": 1, "local_epochs": 200}
    model = silofit.fit(pd.DataFrame({"x": [1], "y": [4]}), "y", backend=backend, lr=0.1, **job)
    assert model.coefficients["x"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("job", "l1", "l2"),
    [({"strategy": "fedsgd"}, 0, 0), ({"strategy": "fedsgd"}, 0.4, 0.1), ({"local_epochs": 1, "batch_size": 0}, 0, 0)],
)
def test_full_batch_rounds_are_pooled_gradient_descent(sites, job, l1, l2):
    terms, target = pooled(sites)
    numeric = np.array(["=" not in name for name in terms.columns])
    centre, scale = terms.mean() * numeric, np.where(numeric, terms.std(ddof=0), 1)
    z, w = with_ones((terms - centre) / scale), np.array([target.mean(), 0, 0, 0, 0])
    for _ in range(30):
        w = w - 0.1 * 2 * z.T @ (z @ w - target) / len(z)
        w[1:] = np.sign(w[1:]) * np.maximum(np.abs(w[1:]) - 0.1 * l1, 0) / (1 + 2 * 0.1 * l2)
    model = silofit.fit(sites, "y", rounds=30, lr=0.1, l1=l1, l2=l2, **job)
    np.testing.assert_allclose(
        weights(model, terms), [w[0] - w[1:] / scale @ centre, *w[1:] / scale], rtol=0, atol=1e-10
    )


def test_fedprox_without_mu_is_fedavg(sites):
    ours, theirs = (
        silofit.fit(sites, "y", strategy=each, mu=0, rounds=8, fraction=0.5) for each in ("fedprox", "fedavg")
    )
    assert ours.coefficients == theirs.coefficients


def test_huber_recovers_a_line_through_gross_outliers_and_mse_does_not():
    random = np.random.default_rng(0)
    x = random.uniform(0, 2, 1000)
    table = pd.DataFrame(
        {"x": x, "y": 4 + 3 * x + random.normal(0, 0.5, 1000) + 50 * (random.random(1000) < 0.1), "site": x > 1}
    )
    huber, mse = (silofit.fit(table, "y", site_column="site", loss=loss) for loss in ("huber", "mse"))
    assert abs(huber.intercept - 4) < 0.25 and abs(huber.coefficients["x"] - 3) < 0.15
    assert abs(mse.intercept + mse.coefficients["x"] - 7) > 4


@pytest.mark.parametrize("strategy", ITERATIVE)
@pytest.mark.parametrize("fraction", [1, 0.75])
def test_the_order_of_sites_and_replies_does_not_change_a_bit(sites, strategy, fraction):
    job = {"strategy": strategy, "fraction": fraction, "rounds": 6, "loss": "huber"}
    model = Wiring(sites).fit(**job)
    assert model.coefficients == Wiring(dict(reversed(sites.items())), reverse=True).fit(**job).coefficients
    if (strategy, fraction) != ("fedsgd", 1):
        assert model.coefficients != Wiring(sites).fit(seed=1, **job).coefficients


@pytest.mark.parametrize("strategy", ITERATIVE)
@pytest.mark.parametrize("loss", ["mse", "huber", "mae"])
def test_units_and_offsets_do_not_change_the_answer(sites, strategy, loss):
    moved = {name: table.assign(age=table.age * 1e6 + 1e9, y=table.y * 1e3 - 5e4) for name, table in sites.items()}
    plain, other = (silofit.fit(each, "y", strategy=strategy, loss=loss, rounds=5) for each in (sites, moved))
    np.testing.assert_allclose(other.predict(moved["site0"]), plain.predict(sites["site0"]) * 1e3 - 5e4, rtol=1e-9)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.2), (0.5, 0.1)])
def test_fedsvrg_reaches_the_penalised_optimum(sites, l1, l2):
    terms, target = pooled(sites)
    z, scale = oracles.scaled(terms)
    oracle = ElasticNet(l1 / 2 + l2, l1_ratio=l1 / 2 / (l1 / 2 + l2) or 1e-12, tol=1e-12, max_iter=10**5).fit(z, target)
    model = silofit.fit(sites, "y", strategy="fedsvrg", l1=l1, l2=l2)
    np.testing.assert_allclose(weights(model, terms)[1:], oracle.coef_ / scale, atol=1e-7)


@pytest.mark.parametrize("loss", ["mse", "huber", "mae"])
@pytest.mark.parametrize("strategy", ITERATIVE)
def test_a_huge_step_is_reported_as_divergence_and_saves_no_model(sites, tmp_path, loss, strategy):
    with pytest.raises(DivergenceError, match="diverged"):
        silofit.fit(sites, "y", lr=1e4, loss=loss, strategy=strategy, rounds=10, out=tmp_path)
    assert not (tmp_path / "model.json").exists()
    assert silofit.fit(sites, "y", rounds=1, out=tmp_path).rounds == 1


@pytest.mark.parametrize("strategy", [*ITERATIVE, "exact"])
def test_a_huge_ridge_shrinks_the_slopes_and_leaves_the_intercept_free(sites, strategy):
    model, target = silofit.fit(sites, "y", l2=1e12, strategy=strategy), pooled(sites)[1]
    assert np.abs(list(model.coefficients.values())).max() < 1e-9
    if strategy in ("fedavg", "fedprox"):  # these drift toward the sites that take more steps
        assert np.mean((target - model.intercept) ** 2) <= 1.02 * target.var(ddof=0)
    else:
        assert model.intercept == pytest.approx(target.mean(), rel=1e-9)


def test_history_has_each_rounds_sites_and_the_pooled_loss_after_it(sites, tmp_path):
    terms, target = pooled(sites)
    for fraction in (1, 0.5):
        model = silofit.fit(sites, "y", rounds=5, fraction=fraction, evaluate_every=3, out=tmp_path, overwrite=True)
        entries, shorter = history(tmp_path), silofit.fit(sites, "y", rounds=3, fraction=fraction)
        assert [(entry["round"], len(entry["sites"])) for entry in entries] == [(n, 4 * fraction) for n in range(1, 6)]
        assert entries[2]["loss"] == pytest.approx(np.mean((with_ones(terms) @ weights(shorter, terms) - target) ** 2))
        assert all(
            site.rounds == sum(name in entry["sites"] for entry in entries) for name, site in model.sites.items()
        )


def test_pooled_and_site_metrics_equal_scikit_learns(sites):
    model = silofit.fit(sites, "y", rounds=5)
    for metrics, table in ((model.metrics, pd.concat(sites.values())), (model.sites["site2"].metrics, sites["site2"])):
        expected = [
            score(table.y, model.predict(table)) for score in (root_mean_squared_error, mean_absolute_error, r2_score)
        ]
        assert [metrics.rmse, metrics.mae, metrics.r2] == pytest.approx(expected)
    residuals = pd.concat(sites.values()).y - model.predict(list(sites.values()))
    assert model.residuals.counts == np.histogram(residuals, [-np.inf, *model.residuals.edges, np.inf])[0].tolist()


def test_held_out_rows_are_scored_and_not_trained_on(sites):
    model, table = silofit.fit(sites, "y", strategy="exact", test_fraction=0.25), pd.concat(sites.values())
    train, test = model.metrics, model.test_metrics
    assert (model.sites["site0"].rows, model.sites["site0"].test_metrics.rows) == (90, 30)
    assert train.rows * train.rmse**2 + test.rows * test.rmse**2 == pytest.approx(
        ((table.y - model.predict(table)) ** 2).sum()
    )
    assert model.df_resid == train.rows - 5


def test_early_stops(sites, tmp_path):
    silofit.fit(sites, "y", rounds=12, out=tmp_path)
    losses = [entry["loss"] for entry in history(tmp_path)]
    assert silofit.fit(sites, "y", target_loss=losses[3] * (1 + 1e-12)).rounds == 4
    model = silofit.fit(sites, "y", patience=3, fraction=0.5, out=tmp_path, overwrite=True)
    losses = [entry["loss"] for entry in history(tmp_path)]
    assert model.rounds == len(losses) == np.argmin(losses) + 4 < 100


def test_adaptive_mu_rises_with_the_loss_and_drops_after_five_falls(sites, tmp_path):
    seen = set()
    for fraction in (1, 0.5):
        silofit.fit(
            sites, "y", strategy="fedprox", mu="adaptive", fraction=fraction, rounds=30, out=tmp_path, overwrite=True
        )
        entries, falls = history(tmp_path), 1
        for before, now, following in zip(entries, entries[1:], entries[2:], strict=False):
            falls = falls + 1 if now["loss"] < before["loss"] else 0
            change = 0.1 if not falls else -min(0.1, now["mu"]) if falls % 5 == 0 else 0
            assert following["mu"] == pytest.approx(now["mu"] + change)
            seen.add(np.sign(change))
    assert seen == {-1, 0, 1}


def test_training_can_start_from_a_model_a_table_or_at_random(sites, tmp_path):
    exact = silofit.fit(sites, "y", strategy="exact", reference="ward=west", out=tmp_path)
    pd.concat(sites.values()).to_csv(tmp_path / "seed.csv", index=False)
    idle = {"rounds": 1, "lr": 1e-14}
    for init, strategy in (
        (tmp_path / "model.json", "fedavg"),
        (tmp_path / "model.json", "fedsvrg"),
        (tmp_path / "seed.csv", "fedavg"),
    ):
        started = silofit.fit(sites, "y", init=str(init), strategy=strategy, **idle)
        np.testing.assert_allclose(started.predict(sites["site0"]), exact.predict(sites["site0"]), atol=1e-3)
    one, same, other = (silofit.fit(sites, "y", init="random", seed=seed, **idle).coefficients for seed in (1, 1, 2))
    assert one == same and abs(one["age"] - other["age"]) > 1e-3
    with pytest.raises(InputError, match="--init predicts 'y'"):
        silofit.fit(sites, "age", init=str(tmp_path / "model.json"))


@pytest.mark.parametrize(("job", "backend"), [({}, "numpy"), ({"batch_size": 1, "rounds": 400}, "numba")])
def test_auto_takes_the_compiled_kernel_only_for_long_jobs(job, backend):
    wiring = Wiring(make_sites(2))
    wiring.fit(target_loss=1e9, **job)
    assert {Train.unpack(each.asked["request"]).backend for each in wiring.log if each.route == Train.route} == {
        backend
    }


@pytest.mark.parametrize("rows", [32, 33, 65])
@pytest.mark.parametrize("penalty", [{"l2": 1}, {"l1": 3.5}])
def test_a_short_last_batch_does_not_strengthen_the_penalty(rows, penalty):
    random = np.random.default_rng(0)
    tables = [pd.DataFrame({"x": x, "y": 3 * x + random.normal(size=rows)}) for x in random.normal(size=(3, rows))]
    local, best = (silofit.fit(tables, "y", strategy=each, **penalty).coefficients["x"] for each in ("fedavg", "exact"))
    assert local == pytest.approx(best, rel=0.03)


def test_a_failed_overwrite_keeps_the_old_model_but_not_under_its_name(sites, tmp_path):
    old = silofit.fit(sites, "y", rounds=1, out=tmp_path)
    with pytest.raises(DivergenceError):
        silofit.fit(sites, "y", lr=1e4, out=tmp_path, overwrite=True)
    assert not (tmp_path / "model.json").exists()
    assert silofit.load(tmp_path / "model.previous.json").coefficients == old.coefficients
