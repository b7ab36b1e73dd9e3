"""Training by rounds reaches the pooled coefficients, says how near it came, and follows the papers' updates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import silofit
from benchmarks import accuracy
from silofit.compare.generate import synthetic
from silofit_common.errors import InputError
from silofit_common.seeds import generator
from support import oracles
from support.processes import history
from support.tables import REAL_SETS, make_sites, pooled, real_set, weights, with_ones
from support.wiring import Killed, Wiring, dying_after


def distance(ours, best, terms):
    return np.linalg.norm((ours - best)[1:] * terms.std()) / np.linalg.norm(best[1:] * terms.std())


@pytest.mark.parametrize("name", REAL_SETS)
@pytest.mark.parametrize(
    ("job", "allowed"),
    [
        *(({"strategy": each}, 0.002) for each in ("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi")),
        *(({"strategy": each, "fraction": 0.34}, 0.015) for each in ("fedavg", "fedprox")),
        ({"loss": "huber"}, 0.002),
        ({"loss": "huber", "fraction": 0.34}, 0.015),
        ({"strategy": "scaffold"}, 0.001),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_the_defaults_reach_the_pooled_slopes(name, job, allowed):
    data = real_set(name)
    (terms, target), model = data.pooled(), data.fit(backend="numba", **job)
    best = oracles.huber(terms, target, model.delta) if model.delta else oracles.least_squares(terms, target)
    assert distance(weights(model, terms), best, terms) <= allowed


@pytest.mark.parametrize(
    ("job", "allowed"),
    [({}, 0.005), ({"strategy": "fedprox", "loss": "huber", "fraction": 0.34}, 0.02), ({"fraction": 0.1}, 0.05)],
    ids=str,
)
@pytest.mark.thorough
def test_the_defaults_reach_the_pooled_slopes_on_the_fedprox_papers_data(job, allowed):
    assert accuracy.distance(accuracy.generated(1, 30, seed=1), **job) <= allowed


@pytest.fixture(scope="module")
def far_apart():
    """Each site has its own model, and its own means."""
    return {f"s{n}": pd.DataFrame(each) for n, each in enumerate(synthetic(1, 1, 0, sites=8, features=10).tables)}


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_family_reaches_the_pooled_fit_where_the_sites_risks_differ_widely(far_apart, family):
    random, sites = np.random.default_rng(0), {}
    for name, table in far_apart.items():
        eta = 0.6 * table.x1 - 0.4 * table.x2 + 0.3 * table.x3 - 1
        sites[name] = table.assign(
            y=random.poisson(np.exp(eta)) if family == "poisson" else 1 * (random.logistic(eta) > 0)
        )
    (terms, target), model = pooled(sites), silofit.fit(sites, "y", family=family, backend="numba")
    best = sm.GLM(target, with_ones(terms), getattr(sm.families, family.title())()).fit().params
    assert distance(weights(model, terms), np.asarray(best), terms) <= 0.01


def test_a_lasso_by_rounds_has_the_zeros_of_the_exact_one(far_apart):
    model, best = (silofit.fit(far_apart, "y", l1=2.0, strategy=each).coefficients for each in ("fedavg", "exact"))
    assert 0 in best.values() and [name for name in model if not model[name]] == [
        name for name in best if not best[name]
    ]


@pytest.mark.parametrize(
    ("job", "advice", "following_it"),
    [
        ({"aggregate": "median"}, "leave that option out", {}),
        ({"lr": 0.001}, "--lr auto", {}),
        ({"rounds": 3, "fraction": 0.25}, "more --rounds", {"fraction": 0.25}),
    ],
)
def test_a_run_that_ends_far_away_says_so_first_and_its_advice_works(far_apart, job, advice, following_it, tmp_path):
    first_line = silofit.fit(far_apart, "y", backend="numba", out=tmp_path, **job).summary().splitlines()[0]
    assert "far from the pooled fit" in first_line and advice in first_line
    assert "far from the pooled fit" in (tmp_path / "report.html").read_text().split("</h1>")[1].split("</p>")[0]
    assert "far from the pooled" not in silofit.fit(far_apart, "y", backend="numba", **following_it).summary()


def test_sites_that_all_differ_get_one_warning_and_no_advice_to_take_a_median(far_apart, capfd):
    silofit.fit(far_apart, "y", rounds=2, verbose=True)
    said = capfd.readouterr().err
    assert said.count("far from the other") == 1 and "--aggregate" not in said


@pytest.mark.parametrize(
    ("job", "strategy"),
    [
        ({"formula": "y ~ age"}, "exact"),
        ({"formula": "y ~ age", "rounds": 100}, "fedavg"),
        ({"formula": "y ~ age", "strategy": "fedprox"}, "fedprox"),
        ({"target": "y"}, "fedavg"),
    ],
)
def test_a_formula_is_fitted_exactly_unless_the_job_speaks_of_rounds(sites, job, strategy):
    model = silofit.fit(sites, **job)
    assert model.job["strategy"] == strategy and (model.standard_errors is not None) == (strategy == "exact")


def test_a_study_without_a_strategy_has_intervals(sites, tmp_path):
    (study := tmp_path / "study.toml").write_text('[[analysis]]\nname = "crude"\ntarget = "y"')
    assert silofit.run_study(sites, study)["crude"].standard_errors["age"] > 0


def test_a_formula_that_was_being_trained_by_rounds_resumes_without_naming_its_strategy(sites, tmp_path):
    with pytest.raises(Killed):
        Wiring(sites, meddle=dying_after(80)).fit(target=None, formula="y ~ age", strategy="fedavg", out=tmp_path)
    resumed = silofit.fit(sites, formula="y ~ age", out=tmp_path, resume=True)
    assert resumed.coefficients == silofit.fit(sites, formula="y ~ age", strategy="fedavg").coefficients


@pytest.mark.parametrize("job", [{"loss": "huber", "fraction": 0.5}, {"l1": 0.1}], ids=str)
def test_a_killed_paced_run_resumes_to_the_same_bits(sites, job, tmp_path, monkeypatch):
    monkeypatch.setattr("silofit_server.session.store.CHECKPOINT_SECONDS", 0)
    with pytest.raises(Killed):
        Wiring(sites, meddle=dying_after(75)).fit(rounds=20, out=tmp_path, **job)
    resumed = (wiring := Wiring(sites)).fit(rounds=20, out=tmp_path, resume=True, **job)
    assert "Resuming after round" in wiring.heard
    assert resumed.coefficients == Wiring(sites).fit(rounds=20, **job).coefficients


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("job", [{"loss": "huber", "fraction": 0.5}, {"strategy": "scaffold", "l2": 0.1}])
def test_every_backend_takes_the_same_paced_steps(sites, backend, job):
    ours, theirs = (silofit.fit(sites, "y", rounds=4, backend=each, **job).coefficients for each in (backend, "numpy"))
    assert ours == pytest.approx(theirs, rel=1e-9)


@pytest.mark.parametrize(
    "job", [{"rounds": 3}, {"lr": 0.002}, {"strategy": "fedsgd", "rounds": 9}, {"l1": 0.3}, {"l2": 0.3}]
)
def test_the_summary_says_how_far_the_optimum_is(sites, job):
    model, (terms, _) = silofit.fit(sites, "y", secure="on", **job), pooled(sites)
    best = silofit.fit(sites, "y", strategy="exact", l1=job.get("l1"), l2=job.get("l2"))
    assert model.optimum_distance == pytest.approx(
        distance(weights(model, terms), weights(best, terms), terms), rel=1e-4
    )
    assert "from the optimum" in model.summary() and (model.optimum_distance < 0.03 or not {"l1", "l2"} & job.keys())


def test_a_deck_deals_every_site_once_before_any_repeats(tmp_path):
    silofit.fit(make_sites(7, rows=20), "y", fraction=0.45, rounds=14, out=tmp_path)
    hands = [entry["sites"] for entry in history(tmp_path)]
    assert {len(set(hand)) for hand in hands} == {3}
    for done in range(1, 15):
        counts = pd.Series(0, make_sites(7, rows=1)).add(pd.Series(np.ravel(hands[:done])).value_counts(), fill_value=0)
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize("strategy", ["fedavgm", "fedadam", "fedyogi", "scaffold"])
def test_three_rounds_follow_the_papers_update(sites, strategy, tmp_path):
    options = {"server_lr": 0.7} | ({} if strategy == "scaffold" else {"momentum": 0.9})
    job = {"features": "age,dose", "lr": 0.05, "local_epochs": 2, "batch_size": 40, "fraction": 0.75, "secure": "on"}
    model = silofit.fit(sites, "y", strategy=strategy, rounds=3, out=tmp_path, **job, **options)
    whole = pd.concat(sites.values())[["age", "dose", "y"]]
    mean, sd = whole.mean(), whole.std(ddof=0)
    data = {
        name: (with_ones(((t[list(whole)] - mean) / sd)[["age", "dose"]]), (t.y - mean.y).to_numpy())
        for name, t in sites.items()
    }
    x, m, c = np.zeros((3, 3))
    v, own = np.full(3, 1e-3**2), dict.fromkeys(sites, np.zeros(3))

    def gradient(z, y, w):
        return 2 * z.T @ (z @ w - y) / len(y)

    for number, entry in enumerate(history(tmp_path), 1):
        moves, rows, change = [], [], np.zeros(3)
        for name in entry["sites"]:
            (z, y), w, random = data[name], x.copy(), generator(0, "train", name, number)
            for _ in range(2):
                for batch in np.split(random.permutation(len(y)), range(40, len(y), 40)):
                    w -= 0.05 * len(batch) / 40 * (gradient(z[batch], y[batch], w) - own[name] + c)
            if strategy == "scaffold":
                change += len(y) / len(whole) * (gradient(z, y, x) - own[name])
                own[name] = gradient(z, y, x)
            moves.append(w - x), rows.append(len(y))
        delta, c = np.average(moves, axis=0, weights=rows), c + change
        if strategy in ("fedavgm", "scaffold"):
            m = 0.9 * m * (strategy == "fedavgm") + delta
            x = x + 0.7 * m
        else:
            m = 0.9 * m + 0.1 * delta
            v = 0.99 * v + 0.01 * delta**2 if strategy == "fedadam" else v - 0.01 * delta**2 * np.sign(v - delta**2)
            x = x + 0.7 * m / (np.sqrt(v) + 1e-3)
    np.testing.assert_allclose(list(model.coefficients.values()), x[1:] / sd[:2], rtol=1e-10)


def test_scaffold_gives_the_same_bits_when_sites_keep_restarting(sites):
    def restarting(site, message, answer):
        if message.metadata.message_type == "train.local" and site == "site1":
            wiring.restart(site)
        return answer(message)

    wiring, job = Wiring(sites, meddle=restarting), {"strategy": "scaffold", "rounds": 6, "fraction": 0.5}
    assert wiring.fit(**job).coefficients == Wiring(sites).fit(**job).coefficients


@pytest.mark.parametrize("aggregate", ["median", "trimmed-mean"])
@pytest.mark.parametrize("name", [name for name in REAL_SETS if name in ("anes96", "randhie", "california", "cps1988")])
def test_a_resistant_aggregate_survives_one_wild_site_in_seven(name, aggregate):
    data = real_set(name)
    table, (terms, target) = pd.concat(data.sites.values()).dropna().sample(frac=1, random_state=0), data.pooled()
    sites = {f"s{n}": table[n::7] for n in range(7)}
    sites["s3"] = sites["s3"].assign(**{data.target: -1000.0 * sites["s3"][data.target]})
    model = silofit.fit(sites, data.target, aggregate=aggregate, backend="numba")
    ours, best = (
        np.mean((with_ones(terms) @ w - target) ** 2)
        for w in (weights(model, terms), oracles.least_squares(terms, target))
    )
    assert ours <= 1.05 * best and "shows the server each site's update" in model.summary()
    assert any(
        "at 's3', the error is over" in note
        for note in silofit.fit(sites, data.target, backend="numba", rounds=20).notes
    )


@pytest.mark.parametrize("job", [{"secure": "on"}, {"strategy": "exact"}, {"strategy": "scaffold"}, {"fraction": 0.5}])
def test_a_resistant_aggregate_is_refused_by_name_where_it_cannot_work(sites, job):
    with pytest.raises(InputError, match="--aggregate median"):
        silofit.fit(sites, "y", aggregate="median", **job)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"aggregate": "median", "strategy": "fedsgd"}, "wild values can still spoil"),
        ({"aggregate": "median", "loss": "mae"}, "wild values can still spoil"),
        ({"l1": 0.5, "lr": 0.01}, "near the lasso's zeros"),
    ],
)
def test_what_a_strategy_cannot_reach_is_said(sites, job, words):
    assert words in " ".join(silofit.fit(sites, "y", rounds=2, **job).notes)


def test_scaffold_with_few_sites_in_a_round_does_not_stall():
    table = pd.concat(make_sites(4).values()).sort_values("age")
    sites = {f"s{n}": table.iloc[rows] for n, rows in enumerate(np.array_split(np.arange(len(table)), 10))}
    terms, target = pooled(sites)
    model = silofit.fit(sites, "y", strategy="scaffold", fraction=0.1)
    assert distance(weights(model, terms), oracles.least_squares(terms, target), terms) <= 0.05
