"""An approval binds all that can change what leaves: the roster, the masks, a stored model, and the waiving of blur."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import tomli_w

from client.test_blur import LINEAR, hospitals
from silofit.deploy.custodian import RecordedApprovals
from silofit.study_files import read_study
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError
from silofit_common.statistics.performance import Predicted
from silofit_common.statistics.request import Fault
from silofit_common.statistics.survey import Means
from silofit_common.wire.envelope import request_parts
from silofit_server.study.folders import StudyFolder
from silofit_server.study.screening import UnapprovedError
from support.audits import audit_entries
from support.wiring import Wiring


class Custodians:
    """Sites that keep their approvals, ledgers and audit logs in folders, and are restarted for each run."""

    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        self.file = folder / "study.toml"
        for name in "abc":
            (folder / name).mkdir()
            self.policy(name).touch()

    def policy(self, name):
        return self.folder / name / "policy.toml"

    def write(self, *analyses):
        listed = [{"name": f"a{place}"} | each for place, each in enumerate(analyses)]
        self.file.write_text(tomli_w.dumps({"analysis": listed}))

    def approve(self, *options, sites="abc"):
        """Return the last site's sheet."""
        for name in sites:
            status, sheet, said = self.cli("approve", self.file, "--policy", self.policy(name), "--yes", *options)
            assert status == 0, said
        return sheet

    def run(self, tables, out=None):
        self.last = wiring = Wiring(tables, policies={name: Policy.load(self.policy(name)) for name in tables})
        for name, gate in wiring.gates.items():
            custodian = RecordedApprovals(self.folder / name, gate.site, gate.policy, "")
            wiring.gates[name] = replace(gate, custodian=custodian, audit=self.folder / name / "audit.jsonl")
        with closing(StudyFolder(out, read_study(self.file))) as folder:
            outcome = folder.run(wiring.connected(wait=1e-9), lambda job: None)
        assert not outcome.failures
        return list(outcome.results.values())

    def waits(self, tables):
        with pytest.raises(UnapprovedError):
            self.run(tables)
        assert not self.last.sent_sums()
        return self.cli("approve", self.file, "--policy", self.policy("a"))[1]


@pytest.fixture
def custodians(tmp_path, cli):
    return Custodians(tmp_path, cli)


def test_a_corrected_export_is_blurred_unless_the_custodian_gives_a_reason(custodians, cli):
    tables = hospitals(150, 120, 100)
    wrong = tables | {"a": tables["a"].assign(age=lambda rows: rows.age + (rows.index == 7))}
    custodians.write(LINEAR)
    custodians.approve()
    assert not custodians.run(wrong)[0].blurred

    sheet = custodians.waits(tables)
    assert "This site would blur it, since the table has changed since 'a0' of 20" in sheet
    assert "with 0 draws so far" in sheet
    custodians.approve(sites="a")
    assert custodians.run(tables)[0].blurred

    sheet = custodians.approve("--exact", "final analysis", sites="a")
    assert "Reason: final analysis" in sheet
    assert "the exact values of anybody" in sheet
    assert "Here, the table has changed" in sheet
    [model] = custodians.run(tables)
    assert not model.blurred
    assert model.coefficients == pytest.approx(Wiring(tables).fit(target=None, **LINEAR).coefficients)
    log = [json.loads(line) for line in (custodians.folder / "a" / "audit.jsonl").read_text().splitlines()]
    assert [each.get("exact") for each in log if each["request"] == "query.gram"] == [None, None, "final analysis"]
    audit = " ".join(audit_entries(cli("audit", "--policy", custodians.policy("a"))[1]))
    assert "for exact answers: final analysis" in audit
    assert "blurred masked sums" in audit

    custodians.write({"formula": "bmi ~ age"})
    assert "with 1 draw so far" in custodians.waits(tables)
    custodians.approve()
    assert custodians.run(tables)[0].blurred


def test_exact_answers_lift_the_floor_of_a_blur_and_not_the_rules_themselves(custodians):
    tables = hospitals(150, 120, 100)
    for table in tables.values():
        table.loc[20:23, "ward"] = "icu"
    custodians.write(LINEAR, {"formula": "cost ~ ward", "where": "number != 7"})
    custodians.approve()
    with pytest.raises(InputError, match="approve --exact REASON"):
        custodians.run(tables)
    custodians.approve("--exact", "the committee agreed")
    assert not any(each.blurred for each in custodians.run(tables))
    tables["a"].loc[7, "bmi"] = 1e5
    custodians.write({"formula": "bmi ~ age"})
    custodians.approve("--exact", "the committee agreed")
    with pytest.raises(InputError, match="one person stands out in 'bmi'"):
        custodians.run(tables)


@pytest.mark.parametrize("options", [("--exact", " "), ("--exact", "why", "--deny", "no")])
def test_exact_needs_a_reason_and_an_approval(custodians, cli, options):
    custodians.write(LINEAR)
    status, _, said = cli("approve", custodians.file, "--policy", custodians.policy("a"), *options)
    assert status == 2
    assert "needs a reason" in said


def test_an_approval_holds_for_one_roster_and_for_masked_sums(custodians):
    tables = hospitals(150, 120, 100)
    custodians.write(LINEAR)
    assert "The sums of a0 are masked." in custodians.approve()
    assert "would now run at this site alone" in (sheet := custodians.waits({"a": tables["a"]}))
    assert "The sums of a0 are not masked, so the server sees this site's own." in sheet
    custodians.waits(tables)
    assert "holds for the sites a, b, c, and for no others" in custodians.approve()
    assert custodians.run(tables)[0].secure

    asked = Means.unpack(next(each for each in custodians.last.log if each.route == Means.route).asked["request"])
    fault = Fault.unpack(custodians.last.gates["a"].answer(Means, request_parts(asked))["fault"])
    assert "approved with masked sums" in fault.text
    assert "It was approved for the sites a, b, c." in custodians.waits({name: tables[name] for name in "ab"})


def test_a_study_given_to_the_client_does_not_run_there_alone_unless_it_says_so(custodians):
    def run(analysis):
        custodians.write(analysis)
        wiring = Wiring(hospitals(150), Policy())
        wiring.approve_only(read_study(custodians.file))
        return wiring.fit(target=None, **analysis)

    with pytest.raises(InputError, match='have it approved with secure = "off"'):
        run(LINEAR)
    assert run(LINEAR | {"secure": "off"}).rows == 150


def test_check_does_not_promise_masks_to_a_job_that_samples_the_sites(cli, custodians):
    hospitals(150)["a"].to_csv(table := custodians.folder / "a.csv", index=False)
    job = ("check", table, "--policy", custodians.policy("a"), "--target", "cost", "--fraction", 0.1)
    assert "not masked, since masks need 20 sites" in cli(*job)[1]
    assert "What would leave as sums, masked" in cli(*job, "--sites", 30)[1]


def test_an_approval_holds_for_the_coefficients_of_the_model_that_it_validates(custodians):
    tables = hospitals(150, 120, 100)
    model = Wiring(hospitals(200, seed=9)).fit(target=None, formula="died ~ age + hiv", family="binomial")
    model.save(custodians.folder / "model.json")
    custodians.write({"validate": "model.json"})
    assert f"age {model.coefficients['age']:.4g}" in custodians.approve()
    assert custodians.run(tables)[0].rows == 370

    sent = next(each for each in custodians.last.log if each.route == Predicted.route).asked["request"]
    steeper = Predicted.unpack(sent).but(coefficients=np.array([-6.0, 0.1, 0.0]))
    fault = Fault.unpack(custodians.last.gates["a"].answer(Predicted, request_parts(steeper))["fault"])
    assert "no part of a study" in fault.text

    model.coefficients["age"] *= 2
    model.save(custodians.folder / "model.json")
    assert "A model that it validates is not the one that was approved." in custodians.waits(tables)
    custodians.approve()
    assert custodians.run(tables)[0].rows == 370
