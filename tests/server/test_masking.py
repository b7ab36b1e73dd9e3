"""Secure aggregation, judged by everything that the server receives."""

import itertools

import numpy as np
import pytest
from flwr.app import Message
from scipy.stats import chisquare

import silofit
from silofit.deploy.authority import Authority, new_site_key
from silofit_client.gate.policy import Policy
from silofit_common.crypto.keys import derive, key_share, new_pair
from silofit_common.crypto.kit import Kit
from silofit_common.crypto.ring import WIDE
from silofit_common.errors import InputError, RunError
from silofit_common.spec.job import make_job
from silofit_common.statistics.masking import Group, KeyShare, Masked, Seeds, Unmask
from silofit_common.statistics.request import Fault
from silofit_common.wire.envelope import parts_of
from silofit_common.wire.flower import content
from silofit_server.federation.mask_decision import reason_not_to_mask
from support.tables import make_sites
from support.wiring import Wiring, lost

JOB = {"strategy": "fedsvrg", "loss": "huber", "scaling": "minmax", "rounds": 5}


def true_payloads(sites):
    clear = Wiring(sites)
    clear.fit(secure="off", **JOB)
    return [each.answered["sums"][0] for each in clear.log if "sums" in each.answered]


def without_self_masks(wiring):
    """Each answer with all that the server is given taken off it: (nonce, site) -> the element and its size."""
    seeds = {
        (Unmask.unpack(each.asked["request"]).nonce, each.site): Seeds.unpack(each.answered["clear"]).seeds[each.site]
        for each in wiring.log
        if each.route == Unmask.route
    }
    opened = {}
    for each in (each for each in wiring.log if "masked" in each.answered):
        vector, which = (
            Masked.unpack(each.answered["masked"]).vector,
            (Group.unpack(each.asked["group"]).nonce, each.site),
        )
        size = len(vector) // WIDE.slot_bytes - 1
        self_mask = 0 if Group.unpack(each.asked["group"]).is_final else WIDE.mask(derive(seeds[which], "self"), size)
        opened[which] = int.from_bytes(vector) - self_mask, size
    return opened


def looks_uniform(data):
    return chisquare(np.bincount(np.frombuffer(data, np.uint8), minlength=256)).pvalue > 1e-9


def inspect(wiring, truths):
    received = wiring.received()
    for truth in truths:
        assert not any(value.tobytes() in received for value in np.frombuffer(truth) if value % 1), (
            "a true value is on the wire"
        )
    opened = without_self_masks(wiring)
    for site in wiring.sites:
        assert looks_uniform(b"".join(WIDE.to_bytes(*each) for (_, name), each in opened.items() if name == site))
    masks = [
        WIDE.to_bytes(element - WIDE.encode(np.frombuffer(t)), size)
        for (element, size), t in zip(opened.values(), truths, strict=True)
    ]
    blocks = [mask[start : start + 16] for mask in masks for start in range(0, len(mask), 16)]
    assert len(set(blocks)) == len(blocks), "a mask is used twice"
    for count in range(1, len(wiring.sites) + 1):
        for subset in itertools.combinations(wiring.sites, count):
            nonces = dict.fromkeys(nonce for nonce, _ in opened)
            sums = [WIDE.to_bytes(sum(opened[n, site][0] for site in subset), opened[n, subset[0]][1]) for n in nonces]
            assert looks_uniform(b"".join(sums)) == (count < len(wiring.sites))


def test_the_server_receives_only_noise_and_totals(sites):
    masked = Wiring(sites)
    masked.fit(secure="on", **JOB)
    inspect(masked, true_payloads(sites))
    salts = [KeyShare.unpack(each.answered["key"]).salt for each in masked.log if "key" in each.answered]
    assert len(set(salts)) == len(salts)


def test_the_same_inspection_fails_without_masking(sites):
    clear = Wiring(sites)
    clear.fit(secure="off", **JOB)
    with pytest.raises(AssertionError, match="a true value is on the wire"):
        inspect(clear, true_payloads(sites))


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedsgd", "fedsvrg", "exact"])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_masking_loses_nothing_at_extreme_scales(sites, strategy, unit):
    sites = {
        name: table.assign(age=table.age * unit, dose=table.dose / unit, y=table.y * unit)
        for name, table in sites.items()
    }
    masked, clear = (silofit.fit(sites, "y", strategy=strategy, rounds=3, secure=each) for each in ("on", "off"))
    assert (masked.intercept, masked.coefficients, masked.metrics) == (
        clear.intercept,
        clear.coefficients,
        clear.metrics,
    )


def dying(victims, route, after_answering, then=None):
    """The victims die at the first `route` of round 1, and stay dead."""
    state = {"training": False, "dead": set()}

    def meddle(site, message, answer):
        kind = message.metadata.message_type
        state["training"] |= kind == "train.local"
        if (
            state["training"]
            and site not in state["dead"]
            and ((site in victims and kind == route) or (site, kind) == then)
        ):
            state["dead"].add(site)
            if after_answering:
                answer(message)
        return lost(message) if site in state["dead"] else answer(message)

    return meddle


@pytest.mark.parametrize("after_answering", [False, True])
@pytest.mark.parametrize("count", [4, 20])
@pytest.mark.parametrize(("route", "included"), [("train.local", False), ("query.unmask", True)])
def test_a_site_killed_at_any_step_leaves_the_right_total(route, included, after_answering, count):
    sites = make_sites(count, rows=20)
    model = Wiring(sites, meddle=dying({"site1"}, route, after_answering)).fit(secure="on", rounds=1)
    expected = Wiring(sites, meddle=dying(set() if included else {"site1"}, "train.local", False)).fit(rounds=1)
    assert (model.coefficients, model.sites["site1"].rounds) == (expected.coefficients, int(included))


def test_a_sum_that_is_half_open_is_never_repeated_by_a_smaller_group():
    meddle = dying({"site1", "site2"}, "query.unmask", False, ("site3", "query.recover"))
    wiring = Wiring(make_sites(5, rows=20), meddle=meddle)
    with pytest.raises(RunError, match="'site1', 'site2'"):
        wiring.fit(secure="on", rounds=1, min_sites=2)
    assert {len(Group.unpack(each.asked["group"]).members) for each in wiring.log if "group" in each.asked} == {5}


def test_an_answer_that_comes_late_stays_under_its_self_mask(sites):
    wiring = Wiring(sites, meddle=dying({"site1"}, "train.local", after_answering=True))
    wiring.fit(secure="on", rounds=1)
    [late] = [
        Group.unpack(each.asked["group"]) for each in wiring.log if (each.site, each.route) == ("site1", "train.local")
    ]
    assert not any(
        late.nonce in each.asked["request"] for each in wiring.log if each.route in ("query.unmask", "query.recover")
    )
    retry = next(Group.unpack(e.asked["group"]) for e in reversed(wiring.log) if e.route == "train.local")
    assert not {key.salt for key in late.keys.values()} & {key.salt for key in retry.keys.values()}


def test_a_sum_that_needs_every_site_takes_one_exchange_and_is_never_repeated_by_other_sites(sites):
    def meddle(site, message, answer):
        reply = answer(message)
        if site == "site0" and message.metadata.message_type == "query.gram":
            group = Group.unpack((parts := parts_of(message))["group"])
            keys = group.keys | {site: KeyShare.unpack(parts_of(reply)["key"])}
            fewer = group.but(members=group.members[:-1], keys=keys).pack()
            again = answer(Message(metadata=message.metadata, content=content(parts | {"group": fewer})))
            faults.append(Fault.unpack(parts_of(again)["fault"]).text)
        return reply

    faults = []
    wiring = Wiring(sites, Policy(), meddle=meddle)
    assert wiring.fit(strategy="exact").secure
    assert Unmask.route not in {each.route for each in wiring.log}
    [fault] = faults
    assert "already opened over another group" in fault


def test_a_masked_and_guarded_logistic_model_takes_ten_exchanges_beside_its_newton_steps(sites):
    wiring = Wiring({name: rows.assign(y=rows.y > rows.y.median()) for name, rows in sites.items()}, Policy())
    assert wiring.fit(strategy="exact", family="binomial", features="age,dose").secure
    routes = [each.route for each in wiring.log if each.site == "site0"]
    assert len(routes) - routes.count("query.expand") == 10


@pytest.mark.parametrize("dies_again", [False, True])
def test_a_restarted_site_gets_a_new_key_and_rejoins_the_same_sum(sites, dies_again):
    events = ["train.local", *["query.new_key"] * dies_again]

    def meddle(site, message, answer):
        if site == "site1" and events[:1] == [message.metadata.message_type]:
            wiring.restart(site)
            if events.pop(0) == "query.new_key":
                return lost(message)
        return answer(message)

    wiring = Wiring(sites, meddle=meddle)
    assert (
        wiring.fit(secure="on", rounds=2, min_sites=4, wait=30).coefficients == Wiring(sites).fit(rounds=2).coefficients
    )
    assert not events


def test_a_site_uses_a_key_once(sites):
    def meddle(site, message, answer):
        first = answer(message)
        if "group" in parts_of(message):
            replays.append(list(parts_of(answer(message))))
        return first

    replays = []
    Wiring(sites, meddle=meddle).fit(secure="on", rounds=1)
    assert replays == [["fault"]] * len(replays) != []


def test_a_server_that_repeats_all_that_it_can_gets_new_masks_and_cannot_open_them(sites):
    wiring = Wiring(sites)

    def meddle(site, message, answer):
        first = answer(message)
        if site == "site0" and message.metadata.message_type == "train.local" and not masks:
            group, reply = Group.unpack((parts := parts_of(message))["group"]), first
            for _ in range(2):  # the same nonce, request and neighbours' salts
                keys = group.keys | {site: KeyShare.unpack(parts_of(reply)["key"])}
                again = content(parts | {"group": group.but(keys=keys).pack()})
                reply = answer(Message(metadata=message.metadata, content=again))
                vector, kept = Masked.unpack(parts_of(reply)["masked"]).vector, wiring.sites[site].memory.recall("sum")
                size = len(vector) // WIDE.slot_bytes - 1
                masks.append(
                    WIDE.to_bytes(int.from_bytes(vector) - WIDE.mask(derive(kept["seed"], "self"), size), size)
                )
        return first

    masks, wiring.meddle = [], meddle
    wiring.fit(secure="on", rounds=1)
    assert looks_uniform((int.from_bytes(masks[0]) ^ int.from_bytes(masks[1])).to_bytes(len(masks[0])))
    unmasked = [e.answered for e in wiring.log if (e.site, e.route) == ("site0", Unmask.route)]
    assert sum("fault" in each for each in unmasked) == 1  # the neighbours' shares are for the salt that it has spent


def test_below_the_smallest_group_the_run_waits_and_fails_by_name_without_unmasking(sites):
    wiring = Wiring(sites, Policy(min_group=3), meddle=dying({"site1", "site2"}, "train.local", False))
    with pytest.raises(RunError, match="'site1', 'site2'"):
        wiring.fit(secure="on", rounds=2, min_sites=2)
    assert not any("sums" in each.answered for each in wiring.log)


@pytest.mark.parametrize("forger", [None, "site3", "stranger", "site2"])
def test_a_key_share_that_is_swapped_or_signed_for_another_run_is_refused(sites, tmp_path, forger):
    def kit(authority, name):
        authority.issue(folder := authority.root / name, name, new_site_key(folder).public_key(), 1)
        return Kit.load(folder, "site")

    authority = Authority(tmp_path / "ours")
    kits = {name: kit(authority, name) for name in sites}
    signer = (kits | {"stranger": kit(Authority(tmp_path / "theirs"), "site2")}).get(forger)

    def meddle(site, message, answer):
        if site == "site0" and "group" in (parts := parts_of(message)):
            group, forged = (
                Group.unpack(parts["group"]),
                key_share(new_pair()[1], b"old" if forger == "site2" else parts["run"][0], signer),
            )
            forged = forged if signer else group.keys["site2"].but(public=forged.public)
            parts["group"] = group.but(keys=group.keys | {"site2": forged}).pack()
            message = Message(metadata=message.metadata, content=content(parts))
        return answer(message)

    assert Wiring(sites, kits=kits).fit(secure="on", rounds=1).secure
    with pytest.raises(InputError, match=r"'site0': refused.*'site2' is not signed"):
        Wiring(sites, kits=kits, meddle=meddle).fit(secure="on", rounds=1)


@pytest.mark.parametrize(
    ("job", "count", "inline", "reason"),
    [
        ({}, 3, False, None),
        ({"fraction": 0.5}, 6, False, None),
        ({"secure": "on"}, 2, True, None),
        ({}, 2, False, None),
        ({"fraction": 0.25}, 4, False, "only 1 site"),
        ({"min_sites": 1}, 4, False, "only 1 site"),
        ({}, 9, True, "nobody to hide from"),
        ({"secure": "off"}, 9, False, "--secure is off"),
    ],
)
def test_auto_masks_when_every_sum_has_two_sites(job, count, inline, reason):
    found = reason_not_to_mask(make_job(target="y", **job).analysis, count, inline)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    "change",
    [
        lambda asked: {"survivors": asked.survivors[:-1]},
        lambda asked: {"sealed": {}},
        lambda asked: {"sealed": dict.fromkeys(asked.sealed, bytes(45))},
    ],
)
def test_a_seed_is_given_up_only_with_proof_that_all_have_answered(sites, change):
    def meddle(site, message, answer):
        if site == "site0" and message.metadata.message_type == Unmask.route:
            asked = Unmask.unpack((parts := parts_of(message))["request"])
            message = Message(
                metadata=message.metadata, content=content(parts | {"request": asked.but(**change(asked)).pack()})
            )
        return answer(message)

    wiring = Wiring(sites, meddle=meddle)
    wiring.fit(secure="on", rounds=1)  # the neighbours, who did get proof, rebuild its seed
    assert {tuple(e.answered) for e in wiring.log if (e.site, e.route) == ("site0", Unmask.route)} == {("fault",)}
