import json

import numpy as np
import pytest
from flwr.app import Message

from silofit_client.gate.policy import Policy
from silofit_common.design.outcome import NumericOutcome
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.design.terms import Number
from silofit_common.errors import InputError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.residuals import Absolute, Squared
from silofit_common.statistics.fitting import Expand, Gram
from silofit_common.statistics.request import Fault
from silofit_common.statistics.training import Measure
from silofit_common.wire import flower
from silofit_common.wire.envelope import parts_of, request_parts
from silofit_common.wire.flower import content
from support.wiring import Wiring


def rare_ward(table):
    return table.assign(ward=["secret", *table.ward[1:]])


@pytest.mark.parametrize(
    ("rules", "change", "job", "named"),
    [
        ({}, lambda table: table[:9], {"features": "age"}, "min_rows = 10"),
        ({}, rare_ward, {}, "min_level_rows = 3: column 'ward'"),
        ({}, lambda table: table.assign(dose=[2] + [1] * (len(table) - 1)), {}, "min_level_rows = 3: 'dose'"),
        ({"min_rows_per_term": 40}, None, {}, "min_rows_per_term = 40"),
        ({}, lambda table: table[:40], {"strategy": "exact", "cv": 5}, "min_rows.*fold"),
        ({"deny_columns": ["AGE"]}, None, {}, "deny_columns: column 'age'"),
        ({"allow_columns": ["age", "y"]}, None, {}, "allow_columns: column 'dose'"),
        ({"require_secure": True}, None, {}, "require_secure"),
        ({"min_group": 5}, None, {"secure": "on"}, "min_group = 5"),
        ({"share_summaries": False}, None, {"strategy": "exact", "site_effects": True}, "share_summaries"),
        *(
            ({}, None, {"loss": "mae", "strategy": each}, "allow_full_batch_mae")
            for each in ("exact", "fedsgd", "fedsvrg")
        ),
        *(({}, None, {"loss": "mae", "batch_size": each}, "allow_full_batch_mae") for each in (0, 10**6)),
    ],
)
def test_a_refusal_names_the_site_and_the_rule_before_any_sum_is_sent(sites, rules, change, job, named):
    sites["site1"] = change(sites["site1"]) if change else sites["site1"]
    wiring = Wiring(sites, policies={"site1": Policy(**rules)})
    with pytest.raises(InputError, match=f"'site1': refused, by {named}"):
        wiring.fit(**{"secure": "off"} | job)
    assert not wiring.sent_sums()
    assert b"secret" not in wiring.received()


@pytest.mark.parametrize("strategy", ["exact", "fedsvrg"])
def test_a_tiny_delta_counts_as_mae_before_any_sum(sites, strategy):
    wiring = Wiring(sites, Policy())
    with pytest.raises(InputError, match="acts as MAE"):
        wiring.fit(strategy=strategy, loss="huber", delta=1e-5)
    assert wiring.routes() == {"query.propose", "query.hello", "query.screen", "query.finish"}


def test_the_default_policy_allows_ordinary_jobs(sites):
    for job in ({"rounds": 2}, {"strategy": "exact", "loss": "huber"}, {"strategy": "exact", "cv": 3}):
        assert len(Wiring(sites, Policy()).fit(**job).sites) == 4


def test_a_run_can_go_on_without_the_sites_that_refuse(sites):
    rest = {name: table for name, table in sites.items() if name != "site1"}
    model = Wiring(sites | {"site1": rare_ward(sites["site1"])}, Policy()).fit(
        strategy="exact", skip_refusing_sites=True
    )
    assert model.coefficients == Wiring(rest).fit(strategy="exact").coefficients
    assert "without site1" in model.notes[0]


def test_summaries_stay_at_a_site_that_does_not_share_them(sites):
    model = Wiring(sites, policies={"site2": Policy(share_summaries=False)}).fit(rounds=1)
    assert (model.sites["site2"].metrics, model.sites["site2"].means) == (None, None)
    assert model.sites["site1"].means["age"] == pytest.approx(sites["site1"].age.mean())
    assert model.metrics.rows == sum(map(len, sites.values()))


def fault_for(wiring, route, parts):
    [reply] = wiring.grid.send_and_receive([Message(content(parts), flower.node_id("site0"), route)])
    assert list(parts_of(reply)) == ["fault"]
    return Fault.unpack(parts_of(reply)["fault"])


PLAN = Plan.unscaled(Selection(outcome=NumericOutcome(name="y"), features=("age",)), (Number(column="age"),), {})


@pytest.mark.parametrize(
    ("rules", "asked"),
    [
        ({}, Measure(plan=PLAN, coefficients=np.zeros(2), loss=Absolute(), gradient=True)),
        ({}, Expand(plan=PLAN, parameters=np.zeros(2), likelihood=SumOfLosses(loss=Absolute(smoothing=1)))),
        ({}, Gram(plan=PLAN, folds=20)),
        ({"require_secure": True}, Gram(plan=PLAN)),
        ({"deny_columns": ["y"]}, Gram(plan=PLAN)),
    ],
)
def test_a_server_that_skips_the_survey_meets_the_same_rules(sites, rules, asked):
    assert fault_for(Wiring(sites, Policy(**rules)), asked.route, request_parts(asked)).kind == "refused"


@pytest.mark.parametrize(
    "tamper",
    [
        lambda head, blobs: head.update(path="/etc/passwd"),
        lambda head, blobs: head.update(loss={"kind": "os:system"}),
        lambda head, blobs: head["coefficients"].update(shape=[10**9, 10**9]),
        lambda head, blobs: head["coefficients"].update(blob=7),
        lambda head, blobs: blobs.__setitem__(1, np.array([1.0, np.nan]).tobytes()),
        lambda head, blobs: blobs.__setitem__(0, blobs[0].replace(b'"scale":[1.0]', b'"scale":[0.0]')),
    ],
)
def test_a_site_checks_what_the_server_sends(sites, tamper):
    parts = request_parts(Measure(plan=PLAN, coefficients=np.zeros(2), loss=Squared()))
    head, blobs = json.loads(parts["request"][0]), parts["request"][1:]
    tamper(head, blobs)
    assert (
        fault_for(Wiring(sites), Measure.route, parts | {"request": [json.dumps(head).encode(), *blobs]}).kind
        == "error"
    )


def test_another_protocol_is_refused_by_name(sites):
    parts = request_parts(Gram(plan=PLAN)) | {"protocol": [b"1"]}
    assert "protocol" in fault_for(Wiring(sites), Gram.route, parts).text


def test_the_audit_log_has_each_request_and_the_kind_and_size_of_its_answer(sites, tmp_path):
    wiring = Wiring(sites)
    wiring.gates["site0"].audit = tmp_path / "audit.jsonl"
    wiring.fit(rounds=2, secure="on")
    entries = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    exchanges = [each for each in wiring.log if each.site == "site0"]
    assert [entry["request"] for entry in entries] == [each.route for each in exchanges]
    assert [entry["bytes"] for entry in entries] == [
        sum(len(b"".join(part)) for part in e.answered.values()) for e in exchanges
    ]
    assert {entry["kind"] for entry in entries} == {"clear fields", "masked sums", "masked sums and clear fields"}


def test_a_misspelt_rule_is_an_error(tmp_path):
    (path := tmp_path / "policy.toml").write_text("min_row = 50")
    with pytest.raises(InputError, match="Did you mean 'min_rows'"):
        Policy.load(path)


def test_a_site_refuses_by_default_and_a_stored_policy_that_only_warned_refuses_too(sites, tmp_path, capfd):
    (tmp_path / "policy.toml").write_text('disclosure = "warn"')
    stored = Policy.load(tmp_path / "policy.toml")
    assert stored.disclosure == "refuse" and "warn" in capfd.readouterr().err
    sites["site1"].loc[5, "y"] = 250_000
    for policy in (Policy(), stored):
        with pytest.raises(InputError, match="refused, by leverage: one person stands out in 'y'"):
            Wiring(sites, policy).fit(strategy="exact")
