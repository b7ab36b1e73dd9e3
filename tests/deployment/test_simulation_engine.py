"""`flwr run` on Flower's own simulation engine."""

from importlib.util import find_spec

import pytest

import silofit
from silofit.compare.generate import synthetic
from support.isolation import can_isolate, run_on_loopback_alone
from support.tables import ROOT


@pytest.mark.slow
def test_each_node_makes_its_shard_and_the_model_is_that_of_fit(tmp_path):
    if not (find_spec("ray") and can_isolate()):
        pytest.skip("it needs Ray, and the right to make network namespaces")
    config = f"num-server-rounds=3 fraction-train=0.6 features=4 out='{tmp_path / 'out'}'"
    command = ["flwr", "run", ROOT / "silofit" / "flower_app", "--stream", "--run-config", config]
    said = run_on_loopback_alone([*command, "--federation-config", "num-supernodes=5"], tmp_path / "flwr")
    assert "FedProx on" in said and "Secure aggregation was on" in said, said
    job = {"strategy": "fedprox", "rounds": 3, "fraction": 0.6}
    direct = silofit.fit(synthetic(1, 1, sites=5, features=4).named, "y", **job)
    assert silofit.load(tmp_path / "out").coefficients == pytest.approx(direct.coefficients, rel=1e-9)
