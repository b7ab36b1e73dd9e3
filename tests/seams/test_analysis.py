"""The contract of an Analysis: what it declares, what `check` lists and what the audit log shows are the same."""

import json

import pytest

from silofit.deploy.trial import TrialScreening
from silofit_client.gate.policy import Policy
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.spec.job import make_job
from silofit_common.spec.study import Study
from silofit_server.analyses.scoring import Scoring
from silofit_server.rounds import BUILT_IN
from support import recorded
from support.wiring import SCREENING, Killed, Wiring, dying_after

PLUMBING = {f"query.{name}" for name in ("finish", "unmask", "new_key", "agree", "match")} | SCREENING
JOINED = {"id_column": "id"}
JOBS = [
    *({"strategy": name, "rounds": 2} for name in BUILT_IN),
    {"loss": "huber", "scaling": "robust", "rounds": 2, "lr": 0.01},
    {"strategy": "fedsvrg", "l1": 0.1, "rounds": 2},
    *({"strategy": "exact", "loss": loss} for loss in ("mse", "huber", "mae")),
    {"strategy": "exact", "loss": "huber", "delta": 2.0, "l2": 0.1},
    {"strategy": "exact", "errors": "hc1", "site_effects": True},
    {"strategy": "exact", "cv": 3, "scaling": "minmax"},
    {"strategy": "exact", "loss": "quantile", "cluster": "site"},
    {"strategy": "exact", "target": None, "formula": "y ~ ns(age, 2) + poly(dose, 2)"},
    *(
        {"strategy": each, "target": None, "formula": "I(y > dose * -1.5 + 20) ~ age", "family": "binomial"}
        for each in ("exact", "fedavg")
    ),
    {"strategy": "exact", "target": None, "formula": "y ~ age + (1 | site)"},
    {"strategy": "exact", "by_site": True},
    {"target": None, "formula": "Surv(age, y > dose * -1.5 + 20) ~ dose", "errors": "hc1"},
    {"target": None, "formula": "Surv(age, y > dose * -1.5 + 20) ~ dose", "family": "flexible"},
    {"target": None, "formula": "Surv(age, y > dose * -1.5 + 20) ~ dose", "cv": 2, "test_fraction": 0.3},
    {"target": None, "formula": "Surv(age, y > dose * -1.5 + 20) ~ dose", "family": "flexible", "site_effects": True},
    {"target": None, "curves": "Surv(age, y > dose * -1.5 + 20) ~ ward"},
    {"target": None, "formula": "factor(ward, levels=c('e', 'n', 'w')) ~ age", "family": "ordinal"},
    {"target": None, "describe": "age,ward", "by": "site"},
    {"epsilon": 1, "rounds": 2, "features": "age", "bounds": ["age=0:99", "y=-99:99"]},
    JOINED | {"mode": "vertical"},
    JOINED | {"mode": "vertical", "cv": 2},
    JOINED | {"mode": "transfer", "source": "source"},
]


def entries_of(path):
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    return [each for each in entries if each["request"] not in PLUMBING and each["kind"] != "doubt"]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: " ".join(map(str, job.values())))
@pytest.mark.parametrize("shares", [True, False])
def test_check_lists_just_what_the_audit_log_of_the_run_shows(job, shares, tmp_path):
    tables = {"vertical": recorded.parties, "transfer": recorded.pupils}.get(job.get("mode"), recorded.wards)()
    policy = Policy(allow_full_batch_mae=True, share_summaries=shares or "site_effects" in job or "by_site" in job)
    wiring = Wiring(tables, policy)
    for name, gate in wiring.gates.items():
        gate.audit = tmp_path / name
    wiring.fit(secure="on", **job)
    for name, table in list(tables.items())[:2]:
        shown = TrialScreening(Site(name=name, source=Source(table)), policy).study(Study.of(wiring.store.job))[0]
        logged = {words for each in entries_of(tmp_path / name) for words in (*each["masked"], *each["clear"])}
        assert {line[4:] for line in shown.splitlines() if line.startswith("  - ")} == logged


def assert_each_fingerprint_is_logged(wiring, name, route):
    answers = [each for each in wiring.log if each.site == name and "digest" in each.answered]
    sent = [(each.route, each.answered["digest"][0].decode()) for each in answers]
    logged = [each for each in entries_of(wiring.gates[name].audit) if "fingerprint" in each]
    assert route in dict(sent)
    assert [(each["request"], each["fingerprint"]) for each in logged] == sent
    assert all("a fingerprint of the data" in each["clear"] for each in logged)


def test_the_audit_log_shows_the_fingerprint_that_a_resumed_run_asks_for(sites, tmp_path):
    wiring = Wiring(sites, meddle=dying_after(40))
    wiring.gates["site0"].audit = tmp_path / "audit"
    with pytest.raises(Killed):
        wiring.fit(rounds=20, out=tmp_path / "out")
    wiring.meddle = None
    wiring.fit(rounds=20, out=tmp_path / "out", resume=True)
    assert_each_fingerprint_is_logged(wiring, "site0", "query.verify")


def test_the_audit_log_shows_the_fingerprint_that_goes_with_a_masked_block(tmp_path):
    wiring = Wiring(recorded.parties())
    wiring.gates["bank"].audit = tmp_path / "audit"
    wiring.fit(mode="vertical", **JOINED)
    assert_each_fingerprint_is_logged(wiring, "bank", "query.cross")


def test_the_hc1_matrix_the_own_slopes_and_clear_means_are_named(sites, tmp_path):
    wiring = Wiring(sites, Policy())
    wiring.gates["site0"].audit = tmp_path / "audit"
    wiring.fit(strategy="exact", errors="hc1", site_effects=True, secure="on")
    last = entries_of(tmp_path / "audit")[-1]
    assert last["kind"] == "masked sums and clear fields" and "the site's own column means" in last["clear"]
    assert "HC1" in " ".join(last["masked"]) and "own slopes" in " ".join(last["masked"])


def test_scoring_asks_just_what_it_declares(tmp_path):
    model, wiring = Wiring(recorded.parties()).fit(mode="vertical", **JOINED), Wiring(recorded.parties())
    wiring.sites["bank"].predictions = tmp_path / "scores.csv"
    wiring.connected().score(model)
    plan = Scoring(model).outline(wiring.sites["bank"]._at_hand.selection)
    assert {each.route for each in Scoring(model).asks(plan)} == wiring.routes() - PLUMBING


@pytest.mark.parametrize(
    ("job", "note"),
    [
        (
            {"strategy": "exact", "init": "random", "lr": 0.1, "patience": 3},
            "--patience, --lr and --init have no effect",
        ),
        (JOINED | {"mode": "vertical", "strategy": "fedavg", "rounds": 100}, "--strategy and --rounds have no effect"),
        (JOINED | {"mode": "vertical", "secure": "off"}, "--secure has no effect"),
        ({"rounds": 1, "delta": 2}, "--delta has no effect without --loss huber."),
        ({"rounds": 1, "mu": 0}, "--mu has no effect without --strategy fedprox."),
        ({"rounds": 1, "strategy": "fedsgd", "batch_size": 0}, "--batch-size has no effect with --strategy fedsgd."),
        ({"strategy": "exact", "scaling": "robust"}, "--scaling has no effect"),
    ],
)
def test_an_option_without_effect_gets_a_note_and_the_job_still_runs(job, note):
    wiring = Wiring(recorded.parties() if "mode" in job else recorded.wards())
    assert wiring.fit(**job).notes[0].startswith(note) and note in wiring.heard


@pytest.mark.parametrize("job", JOBS)
def test_options_that_are_read_get_no_note(job):
    assert not make_job(**{"target": "y"} | job).notes
