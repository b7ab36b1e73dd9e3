"""A round costs what its picked sites cost, and the defaults are right however few those are."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import silofit
from benchmarks import accuracy
from silofit.compare import generate
from silofit.compare.shifts import parse_shifts
from silofit_common.statistics.training import Measure, Train
from support.processes import history
from support.tables import make_sites, pooled, weights, with_ones
from support.wiring import Killed, Wiring, dying_after, lost


@pytest.mark.thorough
@pytest.mark.parametrize(("shifts", "allowed"), [([], 0.01), (["covariate:2", "concept-shift", "size"], 0.04)])
def test_ten_of_a_thousand_sites_reach_the_pooled_slopes(shifts, allowed):
    shards = generate.linear(1000, parse_shifts(shifts), rows=50_000)
    assert accuracy.distance(accuracy.of_shards(shards), fraction=0.01) <= allowed


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("conditions", "allowed"), [({"stragglers": 0.9}, 0.12), ({"availability": 0.3}, 0.05)], ids=str
)
def test_fedavg_reaches_the_pooled_slopes_though_most_sites_miss_their_turn(conditions, allowed):
    assert accuracy.distance(accuracy.generated(1, 30, seed=0), fraction=0.34, **conditions) <= allowed


def test_a_site_that_is_not_picked_is_asked_once_in_a_cycle():
    wiring = Wiring(make_sites(10, rows=20))
    wiring.fit(fraction=0.1, rounds=30)
    asked = Counter(each.route for each in wiring.log if each.site == "site3")
    assert (asked[Train.route], asked[Measure.route]) == (3, 4)


@pytest.mark.parametrize("job", [{}, {"loss": "huber"}, {"strategy": "fedprox", "lr": 0.001, "l2": 0.1}], ids=str)
@pytest.mark.parametrize("features", [2, 60])
def test_after_the_first_round_a_sites_traffic_is_about_the_models_size(job, features):
    wiring = Wiring(generate.synthetic(1, 1, sites=4, features=features).named)
    wiring.fit(rounds=6, fraction=0.5, **job)
    rounds = [each.size for each in wiring.log if each.site == "site-1" and each.route == Train.route]
    assert len(rounds) == 3 and max(rounds[1:]) <= 3 * 8 * (features + 1) + 1000


@pytest.mark.parametrize("secure", ["off", "on"])
def test_a_site_that_has_lost_the_plan_gets_it_again(sites, secure):
    def restarting(site, message, answer):
        if site == "site1" and message.metadata.message_type == Train.route and not restarts.pop():
            wiring.restart(site)
        return answer(message)

    restarts = [True] * 20 + [False, True]
    wiring, job = Wiring(sites, meddle=restarting), {"rounds": 4, "secure": secure}
    assert wiring.fit(**job).coefficients == Wiring(sites).fit(**job).coefficients
    assert sum(b"forgot" in each.answered.get("fault", [b""])[0] for each in wiring.log) == 1


def test_rounds_between_evaluations_have_the_loss_of_their_own_sites(sites):
    model, before = (silofit.fit(sites, "y", fraction=0, rounds=rounds, lr=0.01) for rounds in (10, 2))
    rounds = model.history
    assert list(rounds["round"][rounds.loss.notna()]) == [4, 8, 10] and set(rounds.sites.map(len)) == {1}
    terms, target = pooled(sites)
    errors = pd.Series(with_ones(terms) @ weights(before, terms) - target)
    of_sites = errors.groupby(np.repeat(list(sites), [len(each) for each in sites.values()]))
    assert rounds.train_loss[2] == pytest.approx(np.mean(of_sites.get_group(rounds.sites[2][0]) ** 2))


@pytest.mark.parametrize("job", [{"loss": "huber", "fraction": 0.5}, {"loss": "huber"}], ids=str)
def test_how_often_it_is_evaluated_changes_no_bit(sites, job):
    usual, seldom = (silofit.fit(sites, "y", rounds=9, evaluate_every=each, **job) for each in (None, 4))
    assert usual.coefficients == seldom.coefficients
    assert list(seldom.history.dropna(subset="loss")["round"]) == [4, 8, 9]


def test_the_history_has_the_held_out_error_and_is_found_beside_a_stored_model(sites, tmp_path):
    model = silofit.fit(sites, "y", rounds=4, test_fraction=0.25, out=tmp_path)
    assert model.history.test_rmse.iloc[-1] == pytest.approx(model.test_metrics.rmse)
    pd.testing.assert_frame_equal(silofit.load(tmp_path).history, model.history)
    model.save(tmp_path / "copy.json")
    with pytest.raises(silofit.InputError, match="no history"):
        silofit.load(tmp_path / "copy.json").history  # noqa: B018


def test_a_site_is_there_as_often_as_its_availability_says():
    model = silofit.fit(make_sites(10, rows=20), "y", availability=0.3, rounds=100, local_epochs=1)
    assert 0.26 < model.history.sites.map(len).mean() / 10 < 0.35
    assert all(15 < site.rounds < 45 for site in model.sites.values())


def test_a_site_that_misses_its_turn_gets_another_and_a_resumed_run_knows_that(tmp_path, monkeypatch):
    monkeypatch.setattr("silofit_server.session.store.CHECKPOINT_SECONDS", 0)
    sites, job = make_sites(8, rows=20), {"fraction": 0.5, "rounds": 12, "stragglers": 0.75}
    whole = Wiring(sites).fit(**job)
    assert {site.rounds for site in whole.sites.values()} <= {0, 1, 2, 3} and whole.rounds == 12
    with pytest.raises(Killed):
        Wiring(sites, meddle=dying_after(84)).fit(out=tmp_path, **job)
    assert 0 < len(history(tmp_path)) < 11
    assert Wiring(sites).fit(out=tmp_path, resume=True, **job).coefficients == whole.coefficients


def test_a_site_that_never_answers_is_not_picked_more_often_for_that():
    def never(site, message, answer):
        asked[site] += message.metadata.message_type == Train.route
        return lost(message) if site == "site0" and message.metadata.message_type == Train.route else answer(message)

    asked = Counter()
    Wiring(make_sites(12, rows=20), meddle=never).fit(fraction=0.25, rounds=40)
    assert asked["site0"] <= 2.5 * asked["site1"]
