"""Our sites under Flower's own strategies and mods."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

import silofit
from silofit.flower import federation
from silofit_common.errors import InputError
from support.tables import ROOT, make_sites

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
    with pytest.raises(InputError, match="secure"), inline(secure="on"):
        pass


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
