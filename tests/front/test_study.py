import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from silofit.compare import generate
from silofit_common.statistics.training import Train
from support import oracles
from support.processes import history
from support.tables import make_sites
from support.wiring import Wiring

X = ["x1", "x2", "x3"]


def shards(**strengths):
    strengths = {kind.replace("_", "-"): value for kind, value in strengths.items() if value}
    return [pd.DataFrame(each) for each in generate.linear(8, strengths, seed=3, rows=16_000, features=3).tables]


def between(tables, figure):
    """How far a figure differs between the sites. A small site is noisier, so each weighs by its rows."""
    figures = np.array([np.atleast_1d(figure(table)) for table in tables], dtype=float)
    return np.sqrt(np.cov(figures.T, aweights=list(map(len, tables)), ddof=0).max())


def features(table):
    return table[X].mean()


def target(table):
    return np.quantile(table.y, [0.25, 0.5, 0.75])


def y_given_x(table):
    return oracles.least_squares(table[X], table.y)


def x_given_y(table):
    return oracles.least_squares(table[["y"]], table[X]).ravel()


@pytest.mark.parametrize(
    ("kind", "moves", "stays"),
    [
        ("covariate", features, y_given_x),
        ("prior", target, x_given_y),
        ("concept_drift", x_given_y, target),
        ("concept_shift", y_given_x, features),
        ("size", len, features),
    ],
)
def test_each_shift_grows_with_its_strength_and_leaves_the_other_distribution(kind, moves, stays):
    by_strength = [shards(**{kind: strength}) for strength in (0, 0.3, 1)]
    moved = [between(tables, moves) for tables in by_strength]
    assert moved == sorted(set(moved)) and moved[2] > 5 * moved[0]
    assert between(by_strength[2], stays) < 2.5 * between(by_strength[0], stays)


def test_with_no_shift_the_sites_look_alike():
    first, *others = shards()
    assert min(ks_2samp(first[column], other[column]).pvalue for other in others for column in first) > 1e-3


def test_partitioning_neither_loses_nor_repeats_a_row(cli, tmp_path):
    table = pd.concat(make_sites().values(), ignore_index=True).assign(ref=lambda t: [f"{n:05}" for n in t.index])
    table.loc[:4, "dose"] = table.loc[3:8, "y"] = np.nan
    table.to_csv(tmp_path / "all.csv", index=False)
    command = "partition", tmp_path / "all.csv", "--target", "y", "--sites", 7, "--out", tmp_path / "s", "--overwrite"
    status, _, err = cli(*command, "--shift", "prior:3", "--shift", "covariate", "--shift", "size:2")
    parts = [pd.read_csv(path, dtype={"ref": str}) for path in (tmp_path / "s").iterdir()]
    assert (status, len(parts), err) == (0, 7, "")
    pd.testing.assert_frame_equal(pd.concat(parts).sort_values("ref", ignore_index=True), table)
    assert "alters the values of 'y'" in cli(*command, "--shift", "concept-shift")[2]
    assert "alters the values of age, dose" in cli(*command, "--shift", "concept-drift:0.5")[2]
    assert "Did you mean 'covariate'" in cli(*command, "--shift", "covariat")[2]


def test_generated_shards_follow_their_stated_coefficients(cli, tmp_path):
    assert (
        cli(
            "partition",
            "--sites",
            3,
            "--shift",
            "concept-shift",
            "--shift",
            "concept-drift",
            "--noise",
            0,
            "--out",
            tmp_path,
        )[0]
        == 0
    )
    for name, truth in json.loads((tmp_path / "truth.json").read_text())["sites"].items():
        table = pd.read_csv(tmp_path / f"{name}.csv")
        np.testing.assert_allclose(
            oracles.least_squares(table.drop(columns="y"), table.y),
            [truth["intercept"], *truth["coefficients"].values()],
        )


def test_synthetic_has_the_papers_shape():
    tables = [pd.DataFrame(each) for each in generate.synthetic(1, 1).tables]
    assert len(tables) == 30 and min(map(len, tables)) >= 50
    within = pd.concat(table - table.mean() for table in tables).var()[:-1]
    np.testing.assert_allclose(within, np.arange(1, 61) ** -1.2, rtol=0.1)
    calm = [pd.DataFrame(each) for each in generate.synthetic(0, 0).tables]
    assert between(tables, lambda t: t.iloc[:, :-1].mean().mean()) > 3 * between(
        calm, lambda t: t.iloc[:, :-1].mean().mean()
    )


@pytest.mark.parametrize(("strategy", "counted"), [("fedavg", 2), ("fedprox", 4)])
def test_fedavg_drops_stragglers_and_fedprox_keeps_their_partial_work(sites, tmp_path, strategy, counted):
    wiring = Wiring(sites)
    wiring.fit(strategy=strategy, rounds=3, out=tmp_path, stragglers=0.5)
    assert [len(entry["sites"]) for entry in history(tmp_path)] == [counted] * 3
    slow = Train.unpack(next(each for each in wiring.log if each.route == Train.route).asked["request"]).stragglers
    assert len(slow) == counted - 2 and all(1 <= epochs < 5 for epochs in slow.values())


def test_compare_runs_each_setting_beside_the_pooled_fit_and_each_site_alone(cli, sites, files, tmp_path):
    lists = "--strategy", "fedavg,fedprox,exact", "--mu", "0.01,1", "--lr", "auto,50"
    status, out, _ = cli("compare", *files, "--target", "y", *lists, "--rounds", 5, "--seeds", 2, "--out", tmp_path)
    results, whole = pd.read_csv(tmp_path / "results.csv").set_index("setting"), pd.concat(sites.values())
    assert status == 0 and "fedprox μ=0.01 η=auto" in out and "2 of 2 diverged" in out
    assert results.kind.value_counts().to_dict() == {"federated": 14, "alone": 4, "pooled": 1}
    terms = pd.get_dummies(whole.drop(columns="y"), drop_first=True, dtype=float)
    for label, rows in (("pooled", slice(None)), ("site0 alone", slice(120))):
        fitted = oracles.least_squares(terms[rows], whole.y[rows])
        assert results.rmse[label] == pytest.approx(np.mean((fitted[0] + terms @ fitted[1:] - whole.y) ** 2) ** 0.5)
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("loss.png", "error.png"))


def test_stragglers_hold_a_flower_strategy_back_too(files, cli, tmp_path):
    options = "--strategy flwr.serverapp.strategy:FedAvg --stragglers 0,0.5 --rounds 10 --seeds 1"
    assert cli("compare", *files, "--target", "y", *options.split(), "--out", tmp_path)[0] == 0
    results = pd.read_csv(tmp_path / "results.csv").query("kind == 'federated'").set_index("stragglers")
    assert results.bytes_up[0.5] < results.bytes_up[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--epsilon 1 --features age --bounds age=0:99 --bounds y=-99:99", "takes no --epsilon"),
        ("--local-epochs 1,5 --stragglers 0.5", "--local-epochs 2 or more"),
    ],
)
def test_compare_refuses_what_it_cannot_compare_fairly(files, cli, tmp_path, options, words):
    status, _, said = cli("compare", *files, "--target", "y", *options.split(), "--out", tmp_path / "compared")
    assert status == 2 and words in said
