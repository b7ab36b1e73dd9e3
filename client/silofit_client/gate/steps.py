"""A site's answers in the approval and the screening of a study. This file alone in the gate knows requests by name.

First each site judges the study on its own rows. If some site has doubts, the sites share a secret that the server
lacks, and find out under masks whether their rows together hide the people in doubt.
"""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.gate.approval import Custodian
from silofit_client.gate.guards import Guards
from silofit_client.gate.ledger import OpenLedger
from silofit_client.gate.pooling import PooledScreening
from silofit_client.gate.screening import MOST_DETAILS
from silofit_client.keys import agree_with
from silofit_client.rules.inputs import Name
from silofit_client.rules.pooled_leverage import Share
from silofit_client.rules.size import CountedGroup, IfSmall
from silofit_client.rules.suppression import tag_of
from silofit_common.console import Say
from silofit_common.crypto.keys import derive, seal, unseal
from silofit_common.maths.triangles import upper
from silofit_common.statistics.request import FaultError, Request
from silofit_common.statistics.screening import (
    POWER,
    ApprovalState,
    CountDoubted,
    Doubt,
    Doubts,
    Envelopes,
    JudgeCounts,
    JudgeLeverage,
    ListVectors,
    MakeSecret,
    MarkRows,
    Matrices,
    Matrix,
    NameDoubts,
    NameLargeGroups,
    Propose,
    RowMarks,
    Screen,
    SumMatrices,
    Verdict,
    Weigh,
)
from silofit_common.statistics.standing import AskForExport, AskForMark, Mark

MOST_REASONS = 20


class ScreeningSteps:
    def __init__(self, guards: Guards, custodian: Callable[[], Custodian | None], complain: Say) -> None:
        self._complain = complain
        self._guards = guards
        self._custodian = custodian
        self._announced: set[str] = set()  # a study may be screened again, with more figures kept back
        self._site = guards.site
        self._state: PooledScreening | None = None
        self._shares: dict[bytes, Share] = {}  # by the tag of a scope
        self._salt = os.urandom(32)

    def propose(self, request: Propose) -> Answer:
        if not request.continues:
            self._site.refresh()
        self._guards.forget()
        self._announced = set()
        if not self._site.stays:
            self._site.proposed.add(request.id)
        custodian = self._custodian()
        decision = custodian.decide(request) if custodian else ApprovalState(state="approved")
        if request.id and decision.state == "approved":
            decision = decision.but(**self._site.export().model_dump())
        is_of_use = decision.state == "approved" and len(request.analyses) > 1
        return Answer(clear=decision.but(has_room=is_of_use and self._site.has_room_for_lanes))

    def mark(self, request: AskForMark) -> Answer:
        custodian = self._custodian()
        state = repr((custodian and custodian.stamp(), self._site.source.stamp)).encode()
        return Answer(clear=Mark(mark=derive(self._salt, "mark", state).hex()[:16]))

    def export(self, request: AskForExport) -> Answer:
        self._site.refresh()
        return Answer(clear=self._site.export())

    def screen(self, request: Screen) -> Answer:
        self._guards.forget()
        self._shares = {}
        self._site.memory.keep(
            "screening", {"request": _joined(request.pack()), "exact": b"yes" * self._guards.allows_exact}
        )
        # The passes over the rows are made beside a copy, so that the sites of a local run do not wait for each other.
        with self._guards.ledger.copied() as copy:
            judged_beside = copy.state()
            state, verdict = self._screened(request, copy)
        with self._guards.ledger.opened() as ledger:
            if ledger.state() != judged_beside:
                state, verdict = self._screened(request, ledger)
            elif not request.adds:
                ledger.drop_unreleased()
            if state.at_home and not verdict.reasons and not verdict.has_doubts:
                state.at_home.enter(ledger)
        return Answer(clear=self._told(verdict), offer_key=True)

    def _screened(self, request: Screen, ledger: OpenLedger) -> tuple[PooledScreening, Verdict]:
        if not request.adds:
            ledger.drop_unreleased()
        state = self._state = PooledScreening(self._guards, request, ledger)
        reasons = state.final_reasons()
        if state.at_home is None:
            return state, Verdict(reasons=tuple(reasons), digests=state.digests)
        if remembered := ledger.refusal_of(state.question):  # or repeats could be averaged, to undo the distortion
            reasons += Verdict.model_validate_json(remembered).reasons
        has_doubts = not reasons and bool(state.doubts() or state.at_home.doubtful)
        return state, Verdict(
            reasons=tuple(reasons), digests=state.digests, has_doubts=has_doubts, shows_own=state.shows_own
        )

    def mark_rows(self, request: MarkRows) -> Answer:
        return Answer(clear=RowMarks(marks=self._resumed().marks()))

    def make_secret(self, request: MakeSecret) -> Answer:
        site = self._site
        secret = os.urandom(32)
        self._keep(secret=secret)
        agreed = agree_with(site, request.keys, [name for name in request.keys if name != site.name])
        sealed = {peer: seal(derive(each, "screening"), secret) for peer, each in agreed.items()}
        return Answer(clear=Envelopes(sealed=sealed), offer_key=True)

    def name_large_groups(self, request: NameLargeGroups) -> Answer:
        site = self._site
        state = self._resumed()
        first = min(state.request.roster)
        if site.name != first:
            self._keep(
                secret=unseal(derive(agree_with(site, request.keys, [first])[first], "screening"), request.sealed)
            )
        self._keep(relying=json.dumps(request.relying).encode())
        groups = (each for each in state.groups_that_hide().values() if each.of.if_small != IfSmall.TALLY)
        return _listed(self._doubt(each) for each in groups if each.count >= max(each.of.need, 1))

    def name_doubts(self, request: NameDoubts) -> Answer:
        doubts = {self._doubt(group) for _, group in self._resumed().doubts().values()}
        return _listed(doubts - set(request.large_enough))

    def count_doubted(self, request: CountDoubted) -> Answer:
        groups = {self._tag(name): group for name, group in self._resumed().groups_that_hide().items()}
        own = [
            groups[each.group].share_of(each.need) if each.group in groups else (0.0, 0.0) for each in request.doubts
        ]
        return Answer({"shares": [(share, removable**POWER) for share, removable in own]})

    def judge_counts(self, request: JudgeCounts) -> Answer:
        self._keep(counts=_joined(request.pack()))
        state = self._resumed()
        if state.at_home is None:
            return Answer(clear=Verdict())
        large_enough = set(request.large_enough)
        reasons = [
            state.at_home.reason_for(entry, group)
            for entry, group in state.doubts().values()
            if group.refuses
            and self._doubt(group) not in large_enough
            and not self._is_rare_too(group, large_enough, state)
        ]
        reasons += state.at_home.reasons_about(json.loads(self._kept("relying")))
        columns = tuple(map(self._tag, state.at_home.doubtful))
        self._keep(refused=b"yes" if reasons else b"")
        return self._concluded(
            state, Verdict(reasons=tuple(dict.fromkeys(reasons)), doubted_columns=columns), not columns
        )

    def _is_rare_too(self, group: CountedGroup, large_enough: set[Doubt], state: PooledScreening) -> bool:
        """Return whether it is the name of a level that is too small, which needs no second reason."""
        level = state.doubts().get(group.of.name[:-1]) if group.of.names_a_level else None
        return level is not None and self._doubt(level[1]) not in large_enough

    def list_vectors(self, request: ListVectors) -> Answer:
        sizes = {column: own.sizes for column in request.columns if (own := self._share(column))}
        listed = (Matrix(column=column, vectors=tuple(own), sizes=tuple(own.values())) for column, own in sizes.items())
        return Answer(clear=Matrices(matrices=tuple(listed)))

    def sum_matrices(self, request: SumMatrices) -> Answer:
        sums = {}
        for place, agreed in enumerate(request.matrices):
            gram = np.zeros((len(agreed.vectors),) * 2)
            if own := self._share(agreed.column):
                gram = own.gram(agreed.by_vector, request.whiteners(place))
            sums[str(place)] = upper(gram)
        return Answer(sums)

    def judge_leverage(self, request: JudgeLeverage) -> Answer:
        state = self._resumed()
        if state.at_home is None:
            return Answer(clear=Verdict())
        tested = {each.column: place for place, each in enumerate(request.matrices)}
        reasons = []
        for scope in state.at_home.doubtful:
            place = tested[self._tag(scope)]
            share = self._share(self._tag(scope))
            assert share
            bound = request.bounds[place] if request.bounds else None
            for person in share.exposed(request.matrices[place].by_vector, request.whiteners(place), bound):
                reasons.append(state.at_home.reason_by_leverage(scope, person.shares, person.place))
        verdict = Verdict(reasons=tuple(dict.fromkeys(reasons))[:MOST_REASONS])
        if reasons:
            with self._guards.ledger.opened() as ledger:
                ledger.remember_refusal(state.question, verdict.model_dump_json())
        return self._concluded(state, verdict, bool(request.bounds))

    def weigh(self, request: Weigh) -> Answer:
        totals = [each.totals for each in self._guards.weighed_once_passed(request.concerns)]
        return Answer({"totals": totals or np.zeros((request.weightings, 3))})

    def _concluded(self, state: PooledScreening, verdict: Verdict, has_no_doubt_left: bool) -> Answer:
        """Record the study in the ledger if no doubt is left. This must happen before others rely on these rows."""
        is_refused = verdict.reasons or self._kept("refused")
        if state.at_home and has_no_doubt_left and not is_refused and not state.final_reasons():
            with self._guards.ledger.opened() as ledger:
                if state.at_home.is_outdated(ledger):
                    raise FaultError("stale", "another process has used its ledger during the screening")
                state.at_home.enter(ledger, json.loads(self._kept("relying")))
        return Answer(clear=self._told(verdict, is_final=False), offer_key=True)

    def _told(self, verdict: Verdict, is_final: bool = True) -> Verdict:
        """Tell the custodian. After a refusal that is not final, the server may ask again for fewer figures."""
        at_home = self._state.at_home if self._state else None
        refusals = [reason for reason in verdict.reasons if not reason.lifted_by]
        if refusals and at_home and at_home.details:
            self._complain(f"At '{self._site.name}': " + " ".join(list(dict.fromkeys(at_home.details))[:MOST_DETAILS]))
        for reason in refusals if is_final else ():
            if reason.text not in self._announced:
                self._announced.add(reason.text)
                self._site.announce(f"Refused, by {reason.text}.")
        return verdict

    def _keep(self, **values: bytes) -> None:
        self._site.memory.keep("screening", self._site.memory.recall("screening") | values)

    def _kept(self, name: str) -> bytes:
        return self._site.memory.recall("screening").get(name, b"")

    def _tag(self, name: Name) -> bytes:
        if not (secret := self._kept("secret")):
            raise FaultError("stale", "it does not have the screening's secret")
        return tag_of(secret, name)

    def _doubt(self, counted: CountedGroup) -> Doubt:
        group = counted.of
        hides = self._tag(group.hides) if group.hides else b""
        is_tallied = group.if_small == IfSmall.TALLY
        return Doubt(group=self._tag(group.name), need=max(group.need, 1), hides=hides, is_tallied=is_tallied)

    def _resumed(self) -> PooledScreening:
        """Return the present screening. On a SuperNode each message meets a new process, which works it out again."""
        packed = self._kept("request")
        if self._state is None or _joined(self._state.request.pack()) != packed:
            self._guards.allows_exact = bool(self._kept("exact"))
            with self._guards.ledger.opened() as ledger:
                self._state = PooledScreening(self._guards, Screen.unpack(_split(packed)), ledger)
        if (counts := self._kept("counts")) and not self._state.has_counts:
            self._state.take_counts(JudgeCounts.unpack(_split(counts)), self._kept("secret"))
        return self._state

    def _share(self, tag: bytes) -> Share | None:
        """Return this site's part in the pooled test of the scope with this tag, if it has any vector there."""
        at_home = self._resumed().at_home
        if at_home is None or tag in self._shares:
            return self._shares.get(tag)
        secret = self._kept("secret")
        for scope in (each for each in dict.fromkeys(at_home.scopes()) if self._tag(each) == tag):
            matrix = at_home.matrix(scope)
            self._shares[tag] = Share(
                root=matrix.leverages.root,
                standouts=matrix.leverages.standouts,
                pooled={self._tag(name): slot.place for name, slot in matrix.slots.items() if not slot.is_own},
                own={slot.place for slot in matrix.slots.values() if slot.is_own},
                shift=lambda vector: int.from_bytes(derive(secret, "size", vector)[:4]),
                seed=int.from_bytes(derive(secret, "transform", tag)),
            )
        return self._shares.get(tag)


def _listed(groups: Iterable[Doubt]) -> Answer:
    return Answer(clear=Doubts(doubts=tuple(sorted(set(groups), key=lambda each: each.group))), offer_key=True)


OWN_REQUESTS: dict[type[Request], Callable[[ScreeningSteps, Any], Answer]] = {
    Propose: ScreeningSteps.propose,
    AskForMark: ScreeningSteps.mark,
    AskForExport: ScreeningSteps.export,
    Screen: ScreeningSteps.screen,
    MakeSecret: ScreeningSteps.make_secret,
    MarkRows: ScreeningSteps.mark_rows,
    NameLargeGroups: ScreeningSteps.name_large_groups,
    NameDoubts: ScreeningSteps.name_doubts,
    CountDoubted: ScreeningSteps.count_doubted,
    JudgeCounts: ScreeningSteps.judge_counts,
    ListVectors: ScreeningSteps.list_vectors,
    SumMatrices: ScreeningSteps.sum_matrices,
    JudgeLeverage: ScreeningSteps.judge_leverage,
    Weigh: ScreeningSteps.weigh,
}


def _joined(pieces: list[bytes]) -> bytes:
    return json.dumps([piece.hex() for piece in pieces]).encode()


def _split(joined: bytes) -> list[bytes]:
    return [bytes.fromhex(piece) for piece in json.loads(joined)]
