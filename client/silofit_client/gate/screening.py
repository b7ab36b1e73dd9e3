"""A site's part in the screening of a study. This file alone in the gate knows requests by name: the screening's own.

First each site judges the study on its own rows. If some site has doubts, the sites share a secret that the server
lacks, and find out under masks whether their rows together hide the people in doubt.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.gate.approval import Custodian
from silofit_client.gate.ledger import OpenLedger
from silofit_client.gate.pooled_leverage import Share
from silofit_client.gate.review import MOST_DETAILS, Review
from silofit_client.gate.rules import Rules
from silofit_client.gate.size import NAMED, CountedGroup
from silofit_client.gate.study_review import StudyReview
from silofit_client.keys import agree_with
from silofit_client.rows.cover import Name, tag_of
from silofit_common.crypto.keys import derive, seal, unseal
from silofit_common.maths.triangles import upper
from silofit_common.names import listing
from silofit_common.statistics.request import FaultError, Request
from silofit_common.statistics.screening import (
    CountDoubted,
    Decision,
    Doubt,
    Doubts,
    Envelopes,
    Findings,
    JudgeCounts,
    JudgeLeverage,
    ListVectors,
    MakeSecret,
    Matrices,
    NameDoubts,
    Propose,
    Reason,
    Screen,
    SumMatrices,
    Weigh,
)
from silofit_common.statistics.standing import AskForMark, Mark

MOST_REASONS = 20


class Screening:
    def __init__(self, rules: Rules, custodian: Callable[[], Custodian | None]) -> None:
        self._rules = rules
        self._custodian = custodian
        self._announced: set[str] = set()  # a study may be screened again, with more figures kept back
        self._site = rules.site
        self._policy = rules.policy
        self._state: StudyReview | None = None
        self._salt = os.urandom(32)

    def propose(self, request: Propose) -> Answer:
        if not request.continues:
            self._site.refresh()
        self._rules.forget()
        self._announced = set()
        if not self._site.stays:
            self._site.proposed.add(request.id)
        custodian = self._custodian()
        decision = custodian.decide(request) if custodian else Decision(state="approved")
        is_of_use = decision.state == "approved" and len(request.analyses) > 1
        return Answer(clear=decision.but(has_room=is_of_use and self._site.has_room_for_lanes))

    def mark(self, request: AskForMark) -> Answer:
        custodian = self._custodian()
        state = repr((custodian and custodian.stamp(), self._site.source.stamp)).encode()
        return Answer(clear=Mark(mark=derive(self._salt, "mark", state).hex()[:16]))

    def screen(self, request: Screen) -> Answer:
        self._rules.forget()
        self._site.memory.keep("screening", {"request": _joined(request.pack()), "seed": os.urandom(32)})
        with self._rules.ledger.opened() as ledger:
            if not request.adds:
                ledger.drop_unreleased()
            state = self._state = StudyReview(self._rules, request, ledger)
            findings = Findings(reasons=tuple(state.reasons), digests=state.digests)
            if state.review is not None:
                findings = self._judge_at_home(state, state.review, findings, ledger)
        return Answer(clear=self._told(findings), offer_key=True)

    def _judge_at_home(self, state: StudyReview, review: Review, findings: Findings, ledger: OpenLedger) -> Findings:
        reasons = [*findings.reasons, *review.reasons_at_home(pooled_too=False)]
        if absent := review.relied_on - set(state.request.roster):
            reasons.append(
                Reason(
                    text=(
                        f"ledger: an earlier study hid people of {listing(sorted(absent))} among this site's. "
                        "The same columns without "
                        "them would show those people, so they must take part"
                    )
                )
            )
        if remembered := ledger.refusal_of(state.question):  # or repeats could be averaged, to undo the blur
            reasons += Findings.model_validate_json(remembered).reasons
        has_doubts = not reasons and bool(state.doubts() or review.doubtful)
        if not reasons and not has_doubts:
            review.enter(ledger)
        shows_own = any(entry.is_own for entry in review.new[state.wanted :])
        return findings.but(reasons=tuple(reasons), has_doubts=has_doubts, shows_own=shows_own)

    def make_secret(self, request: MakeSecret) -> Answer:
        site = self._site
        secret = os.urandom(32)
        self._keep(secret=secret)
        agreed = agree_with(site, request.keys, [name for name in request.keys if name != site.name])
        sealed = {peer: seal(derive(each, "screening"), secret) for peer, each in agreed.items()}
        return Answer(clear=Envelopes(sealed=sealed), offer_key=True)

    def name_doubts(self, request: NameDoubts) -> Answer:
        site = self._site
        state = self._resumed()
        first = min(state.request.roster)
        if site.name != first:
            self._keep(
                secret=unseal(derive(agree_with(site, request.keys, [first])[first], "screening"), request.sealed)
            )
        self._keep(relying=json.dumps(request.relying).encode())
        doubts = {self._doubt(name, group) for name, (_, group) in state.doubts().items()}
        return Answer(clear=Doubts(doubts=tuple(sorted(doubts, key=lambda each: each.group))), offer_key=True)

    def count_doubted(self, request: CountDoubted) -> Answer:
        shares = self._resumed().shares()
        by_tag = {self._tag(name): share for name, share in shares.items()}
        own = [by_tag[each.group](each.need) if each.group in by_tag else (0.0, 0.0) for each in request.doubts]
        return Answer({"shares": own})

    def judge_counts(self, request: JudgeCounts) -> Answer:
        self._keep(counts=_joined(request.pack()))
        state = self._resumed()
        if state.review is None:
            return Answer(clear=Findings())
        covered = set(request.covered)
        reasons = [
            state.review.reason_for(entry, group)
            for name, (entry, group) in state.doubts().items()
            if not (group.of.hides or group.of.is_tallied)
            and self._doubt(name, group) not in covered
            and not self._is_rare_too(name, covered, state)
        ]
        columns = tuple(self._tag(("column", column)) for column in state.review.doubtful)
        self._keep(refused=b"yes" if reasons else b"")
        return self._concluded(
            state, Findings(reasons=tuple(dict.fromkeys(reasons)), doubted_columns=columns), not columns
        )

    def _is_rare_too(self, name: Name, covered: set[Doubt], state: StudyReview) -> bool:
        """A level that is too small needs no second reason for its name."""
        level = state.doubts().get(name[:-1]) if name[-1] == NAMED else None
        return level is not None and self._doubt(name[:-1], level[1]) not in covered

    def list_vectors(self, request: ListVectors) -> Answer:
        shares = ((column, self._share(column)) for column in request.columns)
        return Answer(clear=Matrices(matrices=tuple(share.listed(column) for column, share in shares if share)))

    def sum_matrices(self, request: SumMatrices) -> Answer:
        sums = {}
        for place, agreed in enumerate(request.matrices):
            share = self._share(agreed.column)
            whiteners = [each[place] for each in (request.rough, request.exact) if each]
            gram = share.gram(agreed, whiteners, self._kept("seed")) if share else np.zeros((len(agreed.vectors),) * 2)
            sums[str(place)] = upper(gram)
        return Answer(sums)

    def judge_leverage(self, request: JudgeLeverage) -> Answer:
        state = self._resumed()
        if state.review is None:
            return Answer(clear=Findings())
        tested = {each.column: place for place, each in enumerate(request.matrices)}
        reasons = []
        for column in map(self._tag, (("column", column) for column in state.review.doubtful)):
            place = tested[column]
            share = self._share(column)
            assert share
            whiteners = [each[place] for each in (request.rough, request.exact) if each]
            for row, reason in share.exposed(
                request.matrices[place], whiteners, request.bounds[place] if request.bounds else None
            ):
                reasons.append(reason)
                state.review.details.append(f"Row {row} stands out.")
        findings = Findings(reasons=tuple(dict.fromkeys(reasons))[:MOST_REASONS])
        if reasons:
            with self._rules.ledger.opened() as ledger:
                ledger.remember_refusal(state.question, findings.model_dump_json())
        return self._concluded(state, findings, bool(request.bounds))

    def weigh(self, request: Weigh) -> Answer:
        footprints = [self._rules.footprint_of(each) for each in request.concerns]
        totals = [each.totals for each in self._rules.weighed_once_passed(footprints)]
        return Answer({"totals": totals or np.zeros((request.weightings, 3))})

    def _concluded(self, state: StudyReview, findings: Findings, has_no_doubt_left: bool) -> Answer:
        """A site enters the study before its rows serve as cover, or else once its own doubts are lifted."""
        if (
            state.review
            and has_no_doubt_left
            and not (findings.reasons or state.has_reasons() or self._kept("refused"))
        ):
            with self._rules.ledger.opened() as ledger:
                if state.review.is_outdated(ledger):
                    raise FaultError("stale", "another process has used its ledger during the screening")
                state.review.enter(ledger, json.loads(self._kept("relying")))
        return Answer(clear=self._told(findings), offer_key=True)

    def _told(self, findings: Findings) -> Findings:
        review = self._state.review if self._state else None
        if findings.reasons and review and review.details:
            self._rules.complain(
                f"At '{self._site.name}': " + " ".join(list(dict.fromkeys(review.details))[:MOST_DETAILS])
            )
        for reason in findings.reasons:
            if reason.text not in self._announced:
                self._announced.add(reason.text)
                self._site.announce(f"Refused, by {reason.text}.")
        return findings

    def _keep(self, **values: bytes) -> None:
        self._site.memory.keep("screening", self._site.memory.recall("screening") | values)

    def _kept(self, name: str) -> bytes:
        return self._site.memory.recall("screening").get(name, b"")

    def _tag(self, name: Name) -> bytes:
        if not (secret := self._kept("secret")):
            raise FaultError("stale", "it does not have the screening's secret")
        return tag_of(secret, name)

    def _doubt(self, name: Name, group: CountedGroup) -> Doubt:
        hides = self._tag(group.of.hides) if group.of.hides else b""
        return Doubt(group=self._tag(name), need=max(group.of.need, 1), hides=hides, is_tallied=group.of.is_tallied)

    def _resumed(self) -> StudyReview:
        """On a SuperNode each message meets a new process, which must work the review out again."""
        packed = self._kept("request")
        if self._state is None or _joined(self._state.request.pack()) != packed:
            with self._rules.ledger.opened() as ledger:
                self._state = StudyReview(self._rules, Screen.unpack(_split(packed)), ledger)
        if (counts := self._kept("counts")) and not self._state.has_counts:
            self._state.take_counts(JudgeCounts.unpack(_split(counts)), self._kept("secret"))
        return self._state

    def _share(self, column: bytes) -> Share | None:
        state = self._resumed()
        if state.review and column not in state.column_shares:
            for name in state.review.columns:
                if self._tag(("column", name)) == column:
                    matrix = state.review.doubtful.get(name) or state.review.matrix(name)
                    state.column_shares[column] = Share(matrix, self._kept("secret"))
        return state.column_shares.get(column)


OWN_REQUESTS: dict[type[Request], Callable[[Screening, Any], Answer]] = {
    Propose: Screening.propose,
    AskForMark: Screening.mark,
    Screen: Screening.screen,
    MakeSecret: Screening.make_secret,
    NameDoubts: Screening.name_doubts,
    CountDoubted: Screening.count_doubted,
    JudgeCounts: Screening.judge_counts,
    ListVectors: Screening.list_vectors,
    SumMatrices: Screening.sum_matrices,
    JudgeLeverage: Screening.judge_leverage,
    Weigh: Screening.weigh,
}


def _joined(pieces: list[bytes]) -> bytes:
    return json.dumps([piece.hex() for piece in pieces]).encode()


def _split(joined: bytes) -> list[bytes]:
    return [bytes.fromhex(piece) for piece in json.loads(joined)]
