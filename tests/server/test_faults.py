"""Faults, injected between the server and inline sites. tests/deployment has them again with real processes."""

import errno
import json
import os
import resource

import numpy as np
import pytest

from silofit_client.answers import ANSWERS
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_common.errors import InputError, RunError
from silofit_common.results.loading import load_model
from silofit_common.statistics.training import Train
from silofit_common.wire.envelope import parts_of
from silofit_common.wire.flower import content, reply
from silofit_server.session import store
from support import oracles
from support.processes import history
from support.tables import among, pooled, real_set, weights, with_ones
from support.wiring import Killed, Wiring, dying_after, lost


def round_of(message):
    return (
        json.loads(parts_of(message)["request"][0])["round"] if message.metadata.message_type == Train.route else None
    )


def absent_in_round_two(site, message, answer):
    return lost(message) if (site, round_of(message)) == ("site1", 2) else answer(message)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [(lambda sums: np.full(len(sums) // 8, np.nan).tobytes(), "not finite"), (lambda sums: sums[8:], "wrong shape")],
)
def test_a_bad_answer_is_not_averaged_in_and_its_site_is_asked_again(sites, tmp_path, spoil, why):
    def meddle(site, message, answer):
        parts = parts_of(answer(message))
        spoilt = {"sums": [spoil(parts["sums"][0])]} if (site, round_of(message)) == ("site1", 2) else {}
        return reply(content(parts | spoilt), message)

    wiring = Wiring(sites, meddle=meddle)
    model = wiring.fit(rounds=3, out=tmp_path)
    assert model.coefficients == Wiring(sites, meddle=absent_in_round_two).fit(rounds=3).coefficients
    assert "Site 'site1' is left out of round 2" in wiring.heard and why in wiring.heard
    assert ["site1" in entry["sites"] for entry in history(tmp_path)] == [True, False, True]
    assert model.sites["site1"].rounds == 2


def test_under_masking_a_site_reports_its_own_bad_answer(sites, monkeypatch):
    expected, honest = Wiring(sites, meddle=absent_in_round_two).fit(rounds=3), ANSWERS[Train]

    def broken(site, request):
        answer = honest(site, request)
        answer.sums["coefficients"][0] *= np.nan if (site.name, request.round) == ("site1", 2) else 1
        return answer

    monkeypatch.setitem(ANSWERS, Train, broken)
    wiring = Wiring(sites)
    assert wiring.fit(rounds=3, secure="on").coefficients == expected.coefficients
    assert "'site1' is left out of round 2: its result is not finite" in wiring.heard


def test_a_round_short_of_its_quorum_waits_and_then_fails_by_name(sites):
    def meddle(site, message, answer):
        return lost(message) if site < "site2" and round_of(message) == 2 else answer(message)

    with pytest.raises(RunError, match=r"round 2.*'site0', 'site1'"):
        Wiring(sites, meddle=meddle).fit(rounds=3)
    assert Wiring(sites, meddle=meddle).fit(rounds=3, min_sites=2).sites["site0"].rounds == 2


def test_other_sites_step_in_when_those_picked_cannot_make_a_quorum(sites):
    model = Wiring(sites, meddle=lambda site, m, answer: lost(m) if site == "site1" and round_of(m) else answer(m)).fit(
        rounds=10, fraction=0.5
    )
    assert (model.sites["site1"].rounds, sum(site.rounds for site in model.sites.values())) == (0, 20)


def test_exact_waits_for_a_site_that_dropped_and_never_fits_fewer(sites):
    def flaky(failures):
        def meddle(site, message, answer):
            failing = (site, message.metadata.message_type) == ("site2", "query.gram") and next(failures, False)
            return lost(message) if failing else answer(message)

        return Wiring(sites, meddle=meddle)

    assert (
        flaky(iter([True] * 3)).fit(strategy="exact", wait=30).coefficients
        == Wiring(sites).fit(strategy="exact").coefficients
    )
    with pytest.raises(RunError, match="'site2'"):
        flaky(iter(lambda: True, None)).fit(strategy="exact", min_sites=2)


@pytest.mark.parametrize("secure", ["off", "on"])
def test_a_site_that_returns_with_changed_data_is_noticed(sites, secure):
    def meddle(site, message, answer):
        if (site, round_of(message)) == ("site3", 2) and sites[site].loc[0, "y"] != 99:
            sites[site].loc[0, "y"] = 99
            wiring.restart(site)
        return answer(message)

    wiring = Wiring(sites, meddle=meddle)
    assert wiring.fit(rounds=4, secure=secure).sites["site3"].rounds == 1
    assert "its data has changed" in wiring.heard
    told = [each.asked["request"][0] for each in wiring.log if (each.site, each.route) == ("site3", "query.finish")]
    assert b"data has changed" in told[0]


@pytest.mark.parametrize("name", among("randhie", "california"))
@pytest.mark.thorough
def test_the_loss_stays_within_two_percent_when_three_in_ten_sites_keep_restarting(name):
    data = real_set(name)
    terms, target = pooled(data.sites, data.target)
    best, excess = np.mean((with_ones(terms) @ oracles.least_squares(terms, target) - target) ** 2), []
    for seed in range(5):
        random, seen = np.random.default_rng(seed), set()

        def meddle(site, message, answer, random=random, seen=seen):
            first_try = round_of(message) and (site, round_of(message)) not in seen
            seen.add((site, round_of(message)))
            return lost(message) if first_try and random.random() < 0.3 else answer(message)

        model = Wiring(data.sites, meddle=meddle).fit(target=data.target, seed=seed, backend="numba", wait=30)
        assert (
            sum(site.rounds for site in model.sites.values()) < {"california": 420, "randhie": 380}[name]
        )  # 100 for each site
        excess.append(np.mean((with_ones(terms) @ weights(model, terms) - target) ** 2) / best - 1)
    assert np.median(excess) <= 0.02


def killed_at(count, sites, out, **job):
    with pytest.raises(Killed):
        Wiring(sites, meddle=dying_after(count)).fit(out=out, **job)


@pytest.mark.parametrize(
    "job",
    [
        {"loss": "huber", "secure": "on"},
        {"strategy": "fedprox", "mu": "adaptive", "fraction": 0.5, "patience": 50},
        {"strategy": "fedsvrg", "l2": 0.1},
        *({"strategy": name, "fraction": 0.75} for name in ("fedavgm", "fedadam", "fedyogi")),
        {"strategy": "scaffold", "fraction": 0.75, "loss": "huber", "secure": "on"},
        {"aggregate": "median", "fraction": 0.75},
        {"strategy": "exact", "loss": "huber", "secure": "on"},
    ],
)
@pytest.mark.parametrize("count", [6, 23, 41, 58])
def test_a_resumed_run_writes_the_same_files(sites, tmp_path, monkeypatch, job, count):
    monkeypatch.setattr(store, "CHECKPOINT_SECONDS", 0)
    Wiring(sites).fit(out=tmp_path / "whole", rounds=8, **job)
    killed_at(count, sites, tmp_path / "cut", rounds=8, **job)
    assert not (tmp_path / "cut" / "model.json").exists()
    Wiring(sites).fit(out=tmp_path / "cut", resume=True, rounds=8, **job)
    for name in ("model.json", "history.jsonl"):
        assert (tmp_path / "cut" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_resume_refuses_another_job_other_sites_or_other_data(sites, tmp_path):
    killed_at(40, sites, tmp_path, rounds=9)
    with pytest.raises(InputError, match=r"unfinished run.*--resume"):
        Wiring(sites).fit(out=tmp_path, rounds=9)
    with pytest.raises(InputError, match="--rounds was 9 and is 10"):
        Wiring(sites).fit(out=tmp_path, resume=True, rounds=10)
    with pytest.raises(InputError, match="other sites"):
        Wiring({name.upper(): table for name, table in sites.items()}).fit(out=tmp_path, resume=True, rounds=9)
    with pytest.raises(InputError, match="'site2': its data has changed"):
        Wiring(sites | {"site2": sites["site2"][1:]}).fit(out=tmp_path, resume=True, rounds=9)
    assert Wiring(sites).fit(out=tmp_path, resume=True, rounds=9, round_timeout=5).rounds == 9


def test_a_full_disk_leaves_the_last_good_checkpoint(sites, tmp_path, monkeypatch):
    room, sync = iter(range(4)), os.fsync

    def fill_up(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(store, "CHECKPOINT_SECONDS", 0)
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(RunError, match=r"checkpoint\.json: No space left.*--resume"):
            Wiring(sites).fit(out=tmp_path, rounds=9)
    assert json.loads((tmp_path / "checkpoint.json").read_text())["training"]["round"] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint.json", "history.jsonl"]
    assert (
        Wiring(sites).fit(out=tmp_path, resume=True, rounds=9).coefficients == Wiring(sites).fit(rounds=9).coefficients
    )


@pytest.mark.parametrize("name", ["model.json", "checkpoint.json"])
def test_a_newer_format_is_refused(sites, tmp_path, name):
    Wiring(sites).fit(out=tmp_path, rounds=1)
    (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        load_model(tmp_path) and Wiring(sites).fit(out=tmp_path, resume=True, rounds=1)


def test_a_refusal_in_mid_run_keeps_the_checkpoint(sites, tmp_path):
    def meddle(site, message, answer):
        if (site, round_of(message)) == ("site0", 5):
            wiring.gates[site] = Gate(
                site=wiring.sites[site], policy=Policy(require_secure=True, require_approval=False)
            )
        return answer(message)

    wiring = Wiring(sites, meddle=meddle)
    with pytest.raises(InputError, match="require_secure"):
        wiring.fit(rounds=9, out=tmp_path)
    assert Wiring(sites).folder(rounds=9, out=tmp_path, resume=True).store("").resumed


def test_a_model_over_the_message_limit_stays_on_the_server_and_the_sites_still_finish(sites, tmp_path, monkeypatch):
    monkeypatch.setattr("silofit_server.study.run.LARGEST_FAREWELL", 1000)
    wiring, told = Wiring(sites), []
    site = wiring.sites["site0"]
    site.out, site.announce = tmp_path / "site", told.append
    model = wiring.fit(out=tmp_path / "server", strategy="exact")
    assert load_model(tmp_path / "server").coefficients == model.coefficients
    assert site.finished.status == 0 and not site.out.exists()
    assert "only the server has model.json" in wiring.heard and "only the server has model.json" in told[-1]


def test_a_folder_that_another_run_is_using_is_refused(sites, tmp_path):
    first = Wiring(sites).folder(out=tmp_path, rounds=1)
    with pytest.raises(InputError, match="is locked"):
        Wiring(sites).fit(out=tmp_path, rounds=1, resume=True)
    first.close()
    assert Wiring(sites).fit(out=tmp_path, rounds=1).rounds == 1


def test_a_torn_history_is_mended_and_the_lost_rounds_are_named(sites, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHECKPOINT_SECONDS", 0)
    killed_at(53, sites, tmp_path, rounds=9, lr=0.01)
    lines = (tmp_path / "history.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "history.jsonl").write_text("".join(lines[:3]) + lines[3][:20])
    model = Wiring(sites).fit(out=tmp_path, resume=True, rounds=9, lr=0.01)
    assert model.coefficients == Wiring(sites).fit(rounds=9, lr=0.01).coefficients
    assert "history of rounds 4 to 7 is lost" in model.notes[0]
    assert [entry["round"] for entry in history(tmp_path)] == [1, 2, 3, 8, 9]


@pytest.mark.parametrize(
    "spoil",
    [None, lambda training: training["coefficients"].pop(), lambda training: training.update(round=10, entry=None)],
)
def test_a_damaged_checkpoint_is_called_that_with_the_cure(sites, tmp_path, spoil):
    killed_at(40, sites, tmp_path, rounds=9)
    stored = json.loads((path := tmp_path / "checkpoint.json").read_text())
    if spoil:
        spoil(stored["training"])
    path.write_text(json.dumps(stored)[: None if spoil else 500])
    with pytest.raises(InputError, match=r"is damaged.*--overwrite"):
        Wiring(sites).fit(out=tmp_path, resume=True, rounds=9)


@pytest.mark.parametrize("lacks_checkpoint", [False, True])
def test_resuming_a_finished_run_with_another_job_is_refused(sites, tmp_path, lacks_checkpoint):
    Wiring(sites).fit(out=tmp_path, rounds=1)
    if lacks_checkpoint:
        (tmp_path / "checkpoint.json").unlink()
    with pytest.raises(InputError, match=r"job differs.*--rounds was 1 and is 2"):
        Wiring(sites).fit(out=tmp_path, resume=True, rounds=2)


def test_nothing_leaves_a_site_whose_audit_log_is_full_and_no_line_is_torn(sites, tmp_path):
    wiring, usual = Wiring(sites), resource.getrlimit(resource.RLIMIT_FSIZE)
    wiring.gates["site0"].audit = log = tmp_path / "audit.jsonl"
    log.write_text("{}\n" * 10**6)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 10**6 + 1000, usual[1]))
    try:
        with pytest.raises(RunError, match="'site0': it cannot write its audit log"):
            wiring.fit(strategy="exact")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    logged = [json.loads(line) for line in log.read_text().splitlines()[10**6 :]]
    sent = [each.route for each in wiring.log if each.site == "site0" and "fault" not in each.answered]
    assert sent == [each["request"] for each in logged if each["kind"] != "error"] and str(log) in wiring.complaints[0]
