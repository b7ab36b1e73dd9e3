"""Our sites under Flower's own strategies and mods."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

import silofit
from silofit.flower import federation
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.spec.strategies import FLOWERS_MEANS
from support.tables import ROOT, make_sites
from support.wiring import Wiring

SITES = make_sites(7, rows=60)
STOCK = {
    **{
        name: getattr(flower, name) for name in ("FedAvg", "FedAvgM", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum")
    },
    **{name: lambda name=name: getattr(flower, name)(eta=1.0) for name in ("FedAdagrad", "FedAdam", "FedYogi")},
    "Bulyan": lambda: flower.Bulyan(num_malicious_nodes=1),
    "FedProx": lambda: flower.FedProx(proximal_mu=0.1),
    "QFedAvg": lambda: flower.QFedAvg(client_learning_rate=0.5),
    **{
        f"DifferentialPrivacy{side}SideFixedClipping": lambda side=side: getattr(
            flower, f"DifferentialPrivacy{side}SideFixedClipping"
        )(flower.FedAvg(), 0.01, 2.0, 7)
        for side in ("Client", "Server")
    },
    **{
        f"DifferentialPrivacy{side}SideAdaptiveClipping": lambda side=side: getattr(
            flower, f"DifferentialPrivacy{side}SideAdaptiveClipping"
        )(flower.FedAvg(), 0.01, 7, 2.0)
        for side in ("Client", "Server")
    },
}


def inline(**options):
    return federation(SITES, "y", **{"runtime": "inline"} | options)


@pytest.mark.parametrize("name", sorted(set(flower.__all__) - {"Result", "Strategy"}))
@pytest.mark.thorough
def test_every_stock_strategy_trains_or_says_why_not(name):
    with inline(rounds=12) as sites:
        if name in STOCK:
            assert sites.run(STOCK[name]()).metrics.r2 > 0.5
        else:
            with pytest.raises(InputError, match="XGBoost's trees"):
                sites.run(getattr(flower, name)())


@pytest.mark.parametrize("options", [{}, {"mods": [fixedclipping_mod], "runtime": "grpc"}])
@pytest.mark.thorough
def test_client_side_clipping_clips_with_or_without_the_mod(options):
    with inline(**options) as sites:
        strategy = flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 0.0, 0.01, 7)
        result = strategy.start(sites.grid, sites.arrays, 1, train_config=sites.config, evaluate_config=sites.config)
    assert 0 < np.linalg.norm(result.arrays.to_numpy_ndarrays()[0]) <= 0.01


def test_a_mod_of_ones_own_sees_every_update():
    seen = []

    def watching(message, context, call_next):
        seen.append(reply := call_next(message, context))
        return reply

    with federation(SITES, "y", mods=[watching], rounds=2) as sites:
        sites.run(flower.FedAvg())
    assert len(seen) == 14 and all("arrays" in reply.content for reply in seen)


@pytest.mark.parametrize("shapes", [[(4,), (1,)], [(1,), (1, 4)], [(5, 1)], [(4,), ()], [(3,)]])
def test_another_layout_of_the_arrays_works_or_is_refused_plainly(shapes):
    with inline(rounds=3) as sites:
        expected = sites.run(flower.FedAvg()).coefficients
        sites.arrays = ArrayRecord([np.zeros(shape) for shape in shapes])
        if shapes[-1] in ((), (3,)):
            with pytest.raises(InputError, match=r"shape \(1,\)|has 5, the intercept included"):
                sites.run(flower.FedAvg())
        else:
            assert sites.run(flower.FedAvg()).coefficients == pytest.approx(expected)


def test_the_jobs_options_and_seed_are_honoured_and_the_rounds_recorded(tmp_path):
    silofit.fit(SITES, "y", rounds=1, out=tmp_path)
    job = {"lr": 0.02, "lr_decay": 0.3, "fraction": 0.5, "rounds": 5, "seed": 3, "l2": 0.1, "init": str(tmp_path)}
    with inline(strategy="fedprox", mu=2, **job) as sites:
        model = sites.run(flower.FedAvg())
    ours = silofit.fit(SITES, "y", strategy="fedprox", mu=2, **job)
    assert model.coefficients == pytest.approx(ours.coefficients, rel=1e-10)
    assert (model.rounds, [s.rounds for s in model.sites.values()]) == (5, [s.rounds for s in ours.sites.values()])

    def sampled(seed):
        with inline(seed=seed, rounds=4) as sites:
            return sites.run(flower.FedAvg(fraction_train=0.3)).coefficients

    assert sampled(1) == sampled(1) != sampled(2)


@pytest.mark.parametrize("name", FLOWERS_MEANS)
def test_flowers_strategies_that_take_a_mean_run_masked_under_the_default_policy(name):
    job = {"strategy": f"flwr.serverapp.strategy:{name}", "rounds": 3}
    masked = (wiring := Wiring(SITES, Policy())).fit(**job)
    assert masked.secure and not any("sums" in each.answered for each in wiring.log)
    assert masked.coefficients == pytest.approx(Wiring(SITES, Policy()).fit(secure="off", **job).coefficients, rel=1e-9)


def test_in_a_federation_a_mean_is_masked_and_a_median_is_not():
    with inline(rounds=3, secure="on") as sites:
        masked = sites.run(flower.FedAvg())
        with pytest.raises(InputError, match="FedMedian cannot go with --secure on"):
            sites.run(flower.FedMedian())
    with inline(rounds=3) as sites:
        assert masked.secure and masked.coefficients == pytest.approx(sites.run(flower.FedAvg()).coefficients)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_strategy_inherits_nothing_from_the_one_before(by_hand):
    def run(sites, strategy):
        if not by_hand:
            return sites.run(strategy).coefficients
        configs = {"train_config": sites.config, "evaluate_config": sites.config}
        return sites.model(strategy.start(sites.grid, sites.arrays, 3, **configs).arrays).coefficients

    with inline(rounds=3) as sites:
        first, held_back, last = (
            run(sites, each) for each in (flower.FedAvg(), flower.FedProx(proximal_mu=5), flower.FedAvg())
        )
    assert first == last != held_back


def test_a_strategy_that_wants_more_sites_than_there_are_does_not_wait(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("silofit_server.rounds.grid.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    with inline() as sites:
        with pytest.raises(InputError, match="would wait for 9 sites, and there are 7"):
            sites.run(flower.FedAvg(min_train_nodes=9))
        with pytest.raises(InputError, match="waits for more sites than the 7"):
            flower.FedAvg(min_train_nodes=9).start(sites.grid, sites.arrays, train_config=sites.config)


@pytest.mark.parametrize("is_built_in", [False, True])
def test_each_site_runs_the_mods_on_a_message_of_its_own(is_built_in):
    seen = []

    def halving(message, context, call_next):
        seen.append(message.content["config"]["local-epochs"])
        message.content["config"]["local-epochs"] //= 2
        return call_next(message, context)

    def run(**job):
        with inline(rounds=2, **job) as sites:
            return sites.run(sites.strategy() if is_built_in else flower.FedAvg()).coefficients

    assert run(mods=[halving], local_epochs=4, lr=0.01) == run(local_epochs=2, lr=0.01)
    assert seen == [4] * 14


def test_a_strategy_may_send_each_site_its_own_config():
    class Personal(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for place, message in enumerate(super().configure_train(server_round, arrays, config, grid)):
                message.content = RecordDict({"arrays": arrays, "config": ConfigRecord({"lr": 0.01 / (place + 1)})})
                yield message

    with inline(rounds=2) as sites:
        assert [site.rounds for site in sites.run(Personal()).sites.values()] == [2] * 7
    with inline(rounds=2, secure="on") as sites, pytest.raises(InputError, match="masks need one for all"):
        sites.run(Personal())


def test_compare_runs_a_strategy_of_ones_own_and_counts_the_costs(cli, tmp_path):
    cli("partition", "--sites", 4, "--shift", "covariate", "--out", tmp_path)
    strategies = f"fedavg,fedsvrg,{ROOT / 'examples' / 'own_strategy.py'}:Annealed"
    options = (
        "--target",
        "y",
        "--strategy",
        strategies,
        "--fraction",
        0.5,
        "--rounds",
        6,
        "--seeds",
        2,
        "--out",
        tmp_path / "c",
    )
    status, out, _ = cli("compare", *sorted(tmp_path.glob("*.csv")), *options)
    assert status == 0 and "Annealed" in out and "off the truth by" in out and " ± " in out and "kB up" in out
    results, rounds = (pd.read_csv(tmp_path / "c" / f"{name}.csv") for name in ("results", "rounds"))
    last, first = rounds[rounds["round"] == 6], results[results.kind == "federated"]
    np.testing.assert_allclose(last[["coefficient_error", "truth_error"]], first[["coefficient_error", "truth_error"]])
    spent = results.groupby("setting").bytes_up.mean()
    assert len(rounds) == 36 and spent["fedsvrg"] > spent["fedavg"] > 0 and (first.bytes_down > 0).all()
    assert (tmp_path / "c" / "coefficients.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / "c" / "coefficients.svg").read_text()
