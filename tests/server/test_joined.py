"""Vertical runs, joint scoring and transfer."""

import hashlib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LinearRegression, RidgeCV

import silofit
from silofit_client.answers import matching as site_matching
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.seeds import generator
from silofit_common.statistics.joined import Cross, MaskedBlock, ScoreShare
from silofit_server.federation import crossing, matching
from support.tables import among, errors, make_sites, pooled, real_set, weights
from support.views import latent_views, split_by_columns
from support.wiring import Wiring

VERTICAL = {"mode": "vertical", "id_column": "id"}


@pytest.fixture
def parties():
    table = pd.concat(make_sites(4).values(), ignore_index=True)
    return split_by_columns(table, {"bank": ["age", "y"], "shop": ["dose"], "telco": ["ward"]})


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", among("randhie", "fair", "california", "cps1988"))
@pytest.mark.thorough
def test_vertical_over_grpc_equals_the_joined_table(name, count):
    table, target = pd.concat(real_set(name).sites.values(), ignore_index=True), real_set(name).target
    parties, joined = split_by_columns(table, {f"party{n}": list(table.columns[n::count]) for n in range(count)})
    terms, y = pooled({"all": joined}, target)
    model, oracle = silofit.fit(parties, target, runtime="grpc", **VERTICAL), sm.OLS(y, sm.add_constant(terms)).fit()
    np.testing.assert_allclose(weights(model, terms), oracle.params, rtol=1e-6)
    np.testing.assert_allclose(errors(model, terms), oracle.bse, rtol=1e-6)


@pytest.mark.parametrize(
    "job",
    [
        {"l1": 0.4, "l2": 0.1},
        {"missing": "mean"},
        {"no_intercept": True},
        {"l2": 1, "scaling": "robust"},
        {"features": "dose,ward"},
    ],
)
def test_vertical_equals_exact_on_the_joined_table(parties, job, monkeypatch):
    for module in (matching, site_matching):
        monkeypatch.setattr(module, "HASHES_PER_CHUNK", 100)
    monkeypatch.setattr(crossing, "CHUNK_BYTES", 1000)
    parties, _ = parties
    parties["shop"].iloc[:30, 1] = np.nan
    joined = parties["bank"].merge(parties["shop"]).merge(parties["telco"])
    model, expected = (
        silofit.fit(parties, "y", **VERTICAL, **job),
        silofit.fit(joined, "y", strategy="exact", id_column="id", **job),
    )
    assert model.coefficients == pytest.approx(expected.coefficients, rel=1e-6)
    assert model.owners["dose"] == "shop"
    assert silofit.fit(parties, "y", **VERTICAL, **job).coefficients == model.coefficients
    scores = pd.Series(model.predict(list(parties.values())), parties["bank"].id)
    np.testing.assert_allclose(scores[joined.id], expected.predict(joined), atol=1e-6)
    assert scores.drop(joined.id).isna().all()


def test_vertical_cross_validation_equals_the_joined_tables(parties, monkeypatch):
    parties, joined = parties
    model = silofit.fit(parties, "y", cv=4, **VERTICAL)
    monkeypatch.setattr("silofit_client.rows.selected.generator", lambda seed, what, label: generator(seed, what, ""))
    np.testing.assert_allclose(
        model.validation.path, silofit.fit(joined, "y", strategy="exact", cv=4).validation.path, rtol=1e-6
    )


def test_vertical_held_out_error_is_that_of_a_fit_to_the_other_rows(parties):
    parties, _ = parties
    joined = parties["bank"].merge(parties["shop"]).merge(parties["telco"])
    model = (wiring := Wiring(parties)).fit(test_fraction=0.25, **VERTICAL)
    bank = wiring.sites["bank"]._at_hand.rows
    held_out = joined.id.isin(parties["bank"].id.iloc[bank.train if bank.selection.is_held_out else bank.test])
    errors_there = (
        smf.ols("y ~ age + dose + ward", joined[~held_out]).fit().predict(joined[held_out]) - joined.y[held_out]
    )
    assert model.test_metrics.rmse == pytest.approx(np.sqrt(np.mean(errors_there**2)), rel=1e-6)
    assert f"On {held_out.sum()} held-out rows: RMSE" in silofit.Model(model).summary()

    telco = parties["telco"]
    telco.loc[telco.id == joined.id[held_out].iloc[0], "ward"] = "south"
    again = Wiring(parties).fit(test_fraction=0.25, **VERTICAL)
    assert again.test_metrics is None and "level that training lacks" in " ".join(again.notes)
    assert again.coefficients == pytest.approx(model.coefficients, rel=1e-6)
    with pytest.raises(InputError, match="rare level among the held-out rows"):
        Wiring(parties, Policy()).fit(test_fraction=0.25, **VERTICAL)


def test_a_column_that_two_parties_both_hold_is_named_as_dependent(parties):
    parties, _ = parties
    parties["shop"] = parties["shop"].merge(parties["bank"].assign(months=12 * parties["bank"].age)[["id", "months"]])
    assert "months follows from the terms before it" in Wiring(parties).fit(**VERTICAL).notes[-1]


def test_nothing_that_anybody_receives_holds_an_id_a_value_or_anything_correlated(parties, monkeypatch):
    monkeypatch.setattr(crossing, "CHUNK_BYTES", 4000)
    parties, joined = parties
    wiring = Wiring(parties, Policy(require_secure=True))
    model = wiring.fit(**VERTICAL)
    terms, y = pooled({"all": joined})
    secrets = terms.assign(y=y, residual=y - silofit.Model(model).predict(joined))
    heard = wiring.received() + b"".join(piece for each in wiring.log for part in each.asked.values() for piece in part)
    for one in parties["shop"].id[:100]:
        plain = [hashlib.new(name, one.encode()).digest()[:8] for name in ("md5", "sha1", "sha256", "blake2b")]
        assert not any(
            each in heard for each in (one.encode(), hashlib.blake2b(one.encode(), digest_size=16).digest(), *plain)
        )
    assert not any(value.tobytes() in heard for value in secrets[["age", "dose", "y", "residual"]].to_numpy().ravel())

    blocks = {}
    for each in (each for each in wiring.log if each.route == Cross.route):
        request = Cross.unpack(each.asked["request"])
        width = request.widths[each.site]
        blocks.setdefault((each.site, request.marks), []).append(
            np.frombuffer(MaskedBlock.unpack(each.answered["clear"]).block, np.int64).reshape(width, -1)
        )
    seen = np.vstack([np.hstack(each) for each in blocks.values()])
    views = np.vstack([seen, *(seen - np.roll(seen, shift, axis=0) for shift in (1, 2))]).astype(float)
    assert np.abs(np.corrcoef(views, secrets.T)[: len(views), len(views) :]).max() < 6 / len(joined) ** 0.5
    # All that a party is sent is too short to hold a column.
    assert max(
        len(piece) for each in wiring.log if each.route != "query.finish" for piece in each.asked["request"]
    ) < 4 * len(joined)
    again = Wiring(parties)
    again.fit(**VERTICAL)
    first, second = (
        next(e.answered["clear"][1] for e in run.log if e.route == "query.hashes") for run in (wiring, again)
    )
    assert first[:16] not in second


def test_ids_are_text_and_bad_ids_are_clear_errors(parties, tmp_path):
    (tmp_path / "a.csv").write_text("id,y\n007,1\n008,2\n009,4\n")
    (tmp_path / "b.csv").write_text("id,x\n7,1\n8,2\n9,3\n")
    with pytest.raises(InputError, match=r"overlap is empty.*007 is not 7"):
        silofit.fit([tmp_path / "a.csv", tmp_path / "b.csv"], "y", **VERTICAL)
    parties, joined = parties
    twice = Wiring(parties | {"shop": pd.concat([parties["shop"], parties["shop"][:1]])})
    with pytest.raises(InputError, match="'shop': column 'id' has duplicate ids"):
        twice.fit(**VERTICAL)
    assert parties["shop"].id.iloc[0] in twice.complaints[0] and b"person-" not in twice.received()
    with pytest.raises(InputError, match=r"'shop': refused, by min_rows.*overlap is too small"):
        Wiring(parties, policies={"shop": Policy(min_rows=len(joined) + 1)}).fit(**VERTICAL)
    with pytest.raises(InputError, match="'age' is at bank, shop"):
        Wiring(parties | {"shop": parties["shop"].assign(age=1.0)}).fit(**VERTICAL)


def test_the_policy_applies_to_the_matched_rows(parties):
    parties, _ = parties
    telco, shared = (
        parties["telco"],
        parties["telco"].id.isin(parties["bank"].id) & parties["telco"].id.isin(parties["shop"].id),
    )
    telco.loc[[*telco.index[~shared][:9], telco.index[shared][0]], "ward"] = "south"
    with pytest.raises(InputError, match="'ward' has a rare level in the overlap"):
        Wiring(parties, Policy()).fit(**VERTICAL)


@pytest.mark.parametrize("route", ["query.agree", "query.hashes", "query.match", "query.means", "query.cross"])
def test_a_party_that_restarts_makes_the_run_start_over_with_the_same_result(parties, route):
    pending = [route]

    def meddle(site, message, answer):
        if site == "shop" and message.metadata.message_type in pending:
            pending.clear()
            wiring.restart(site)
        return answer(message)

    wiring = Wiring(parties[0], meddle=meddle)
    assert wiring.fit(**VERTICAL).coefficients == Wiring(parties[0]).fit(**VERTICAL).coefficients
    assert "Starting over" in wiring.heard


def test_joint_scores_reach_the_label_holder_alone_and_only_if_all_allow(parties, tmp_path):
    parties, joined = parties
    model = silofit.fit(parties, "y", **VERTICAL)
    parties["bank"] = parties["bank"].drop(columns="y")
    wiring = Wiring(parties)
    for name, site in wiring.sites.items():
        site.predictions = tmp_path / f"{name}.csv"
    wiring.connected().score(model.file)
    assert [path.name for path in tmp_path.iterdir()] == ["bank.csv"]
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "bank.csv").prediction, model.predict(list(parties.values())), atol=1e-8
    )
    share = next(
        ScoreShare.unpack(e.answered["clear"]).share for e in wiring.log if (e.site, e.route) == ("shop", "query.score")
    )
    assert abs(np.corrcoef(np.frombuffer(share, np.int64), joined.dose)[0, 1]) < 6 / len(joined) ** 0.5
    unwilling = Wiring(parties, policies={"telco": Policy()})
    with pytest.raises(InputError, match="'telco': refused, by allow_scoring"):
        unwilling.connected().score(model.file)


def test_one_applicant_is_scored_under_the_default_guards(parties, tmp_path):
    parties, _ = parties
    model = silofit.fit(parties, "y", **VERTICAL)
    parties["bank"] = parties["bank"][
        parties["bank"].id.isin(parties["shop"].id) & parties["bank"].id.isin(parties["telco"].id)
    ][:1].drop(columns="y")
    wiring = Wiring(parties, Policy(allow_scoring=True))
    wiring.sites["bank"].predictions = tmp_path / "one.csv"
    wiring.connected().score(model.file)
    [score] = pd.read_csv(tmp_path / "one.csv").prediction
    assert score == pytest.approx(model.predict(list(parties.values()))[0], abs=1e-8)


def test_the_label_holder_turns_the_scores_of_a_yes_or_no_target_into_probabilities(parties, tmp_path, cli):
    parties, _ = parties
    bank = parties["bank"] = parties["bank"].assign(y=lambda rows: 1 * (rows.y > rows.y.quantile(0.8)))
    model = silofit.fit(parties, "y", out=tmp_path, **VERTICAL)
    assert any("It is no probability" in note for note in model.notes)
    with pytest.warns(UserWarning):
        scores = bank[["id"]].assign(prediction=model.predict(list(parties.values())))
    scores[::-1].to_csv(tmp_path / "scores.csv", index=False)
    bank.to_csv(tmp_path / "bank.csv", index=False)
    status, _, said = cli(
        "calibrate", tmp_path, tmp_path / "scores.csv", tmp_path / "bank.csv", "--out", tmp_path / "p.csv"
    )
    assert status == 0 and scores.prediction.min() < 0, said
    scores.assign(id=scores.id.astype(str) + "x").to_csv(others := tmp_path / "others.csv", index=False)
    assert "has a score in" in cli("calibrate", tmp_path, others, tmp_path / "bank.csv", "--out", tmp_path / "q.csv")[2]
    known = scores.prediction.notna()
    expected = sm.Logit(bank.y[known], sm.add_constant(scores.prediction[known])).fit(disp=0).predict()
    found = pd.read_csv(tmp_path / "p.csv").probability[::-1].to_numpy()
    np.testing.assert_allclose(found[known], expected, atol=1e-7)
    assert np.isnan(found[~known]).all()


def transfer_errors(seed, related):
    source, learner, test = latent_views(seed, related)
    model = silofit.fit({"source": source, "learner": learner}, "y", mode="transfer", id_column="id")
    columns, own = list(model.coefficients), learner.dropna()
    assert set(columns) == set(learner.columns) - {"id", "y"}
    ridge = RidgeCV(np.logspace(-3, 5, 33)).fit(own[columns], own.y).predict(test[columns])
    unlimited = LinearRegression().fit(test[columns], test.y).predict(test[columns])
    return [np.mean((each - test.y) ** 2) for each in (model.predict(test), ridge, unlimited)]


@pytest.mark.thorough
def test_transfer_closes_most_of_the_gap_to_unlimited_labels():
    ours, ridge, unlimited = np.mean([transfer_errors(seed, related=True) for seed in range(20)], axis=0)
    assert (ridge - ours) / (ridge - unlimited) >= 0.7


def test_an_unrelated_source_does_little_harm():
    ours, ridge, _ = np.mean([transfer_errors(seed, related=False) for seed in range(20)], axis=0)
    assert ours <= 1.1 * ridge


def test_transfer_works_with_no_own_labels_under_the_default_policy():
    source, learner, test = latent_views(0, related=True)
    wiring = Wiring({"source": source, "learner": learner.drop(columns="y")}, Policy())
    model = silofit.Model(wiring.fit(mode="transfer", id_column="id", source="source"))
    assert np.mean((model.predict(test) - test.y) ** 2) < 0.5 * test.y.var()
    assert "no labels" in model.notes[0]


@pytest.mark.parametrize("seed", range(6))
def test_the_lasso_stays_sane_when_two_parties_hold_the_same_column(parties, seed):
    parties, joined = parties
    parties["shop"] = parties["shop"].merge(parties["bank"].assign(years=parties["bank"].age)[["id", "years"]])
    model, expected = (
        silofit.fit(parties, "y", l1=0.01, seed=seed, **VERTICAL),
        silofit.fit(joined, "y", strategy="exact", l1=0.01),
    )
    assert model.coefficients["age"] + model.coefficients["years"] == pytest.approx(expected.coefficients["age"])


def test_the_policy_counts_the_terms_of_the_whole_model_and_the_rows_outside_an_overlap(parties):
    parties, joined = parties
    with pytest.raises(InputError, match=r"'shop': refused, by min_rows_per_term.*4 terms"):
        Wiring(parties, policies={"shop": Policy(min_rows_per_term=len(joined) / 3)}).fit(**VERTICAL)
    bank = parties["bank"]
    with pytest.raises(InputError, match="outside the overlap"):
        Wiring({"bank": bank, "shop": bank[1:][["id"]].assign(z=bank.age**2)}, Policy()).fit(
            mode="transfer", id_column="id", source="bank"
        )
