"""The one way out of a site. Every answer goes approval → policy → sum → mask → audit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from silofit_client.answers.answer import ANSWERS, FOOTPRINTS, Answer
from silofit_client.answers.footprint import Footprint
from silofit_client.gate.approval import Approval, ApprovedSpending, Custodian
from silofit_client.gate.audit import Leaving, answered, record, subject
from silofit_client.gate.budget import Budget
from silofit_client.gate.guards import Guards
from silofit_client.gate.ledger import Ledger
from silofit_client.gate.masking import Masker, check_group_size, check_reopening, check_unmasked, use_once
from silofit_client.gate.policy import Policy
from silofit_client.gate.private import PrivateRules
from silofit_client.gate.steps import OWN_REQUESTS, ScreeningSteps
from silofit_client.keys import offer_key
from silofit_client.rules.inputs import CannotJudgeError
from silofit_client.site import Site
from silofit_client.uses.products import ProductsUse
from silofit_common.console import Say, say
from silofit_common.crypto.ring import NARROW, ring_of
from silofit_common.errors import InputError, can_pass
from silofit_common.limits import MAX_LANES, MAX_MESSAGE_BYTES
from silofit_common.packet import Packet
from silofit_common.statistics.masking import Group
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import Fault, FaultError, Request, Says, clear_fields, refusal
from silofit_common.statistics.screening import Screen
from silofit_common.statistics.standing import AskForExport
from silofit_common.statistics.survey import FINGERPRINT, ROUGHNESS, Opening
from silofit_common.wire import PROTOCOL
from silofit_common.wire.envelope import size_of
from silofit_common.wire.flower import Parts

_FOR_NOW = "it cannot reach its table or write to its folder for now"


@dataclass(kw_only=True)
class Gate:
    site: Site
    policy: Policy
    audit: Path | None = None
    account: str = ""  # its name in a ledger that it shares with other sites
    custodian: Custodian | None = None  # it approves studies. With one, approval is required whatever the policy says
    kit: Path | None = None  # it names the one ledger that may go with it
    is_office: bool = False  # it takes a standing server's proposals and reports, while another gate answers the runs
    complain: Say = say  # takes the details of a fault, which stay at the site

    def __post_init__(self) -> None:
        if self.custodian is None and self.policy.require_approval:
            self.custodian = Custodian()
        self.site.identity = self.policy.identity
        evidence = self.audit if self.policy.guards else None
        self.ledger = Ledger(self.policy.ledger, self.site.name, bool(self.account), evidence, self.kit)
        self.guards = Guards(self.site, self.policy, self.ledger)
        self.steps = ScreeningSteps(self.guards, lambda: self.custodian, lambda text: self.complain(text))
        self.private = PrivateRules(self.site, self.policy, Budget(self.ledger, self.policy, self.account))
        self._told_unmasked = False
        self._last_polled: Parts = {}
        self._approval: Approval | None = None  # of the study that the last request belonged to

    def _read(self, asked: Parts) -> Parts:
        """Return the message's parts, with whatever it only names."""
        if asked.get("protocol") != [str(PROTOCOL).encode()]:
            text = f"it speaks protocol {PROTOCOL} and the server another. Install one version on both"
            raise FaultError("input", text)
        self.site.memory.lane = asked.get("lane", [b"\0"])[0][0] % (MAX_LANES + 1)
        return self.site.memory.with_standing_pieces(asked) if "standing" in asked else asked

    def answer(self, kind: type[Request], asked: Parts) -> Parts:
        """Return the parts of the answer to a message, or of a fault, and record it.

        No error leaves as it is, not even one from reading the request.
        """
        route = kind.route
        request = group = selection = None
        try:
            asked = self._read(asked)
            request = _unpacked(kind, tuple(asked["request"]))
            group = Group.unpack(asked["group"]) if "group" in asked else None
            if request.size * (ring_of(request).slot_bytes if group else 8) > MAX_MESSAGE_BYTES:
                raise FaultError("input", "the answer would be over the message limit")
            rows = None
            with np.errstate(all="ignore"):
                if type(request) in OWN_REQUESTS:
                    parts, shows_own = self._answer_for_itself(request, group, asked), True
                else:
                    footprints = [self.guards.footprint_of(part) for part in request.parts]
                    footprint = footprints[0]
                    selection = request.about.selection if request.about else footprint.counted or footprint.reads
                    parts, shows_own = self._answer(request, footprints, group, asked)
                    rows = self.site.rows(footprint.summed.selection) if request.size and footprint.summed else None
            is_news = not request.is_a_poll or parts != self._last_polled
            if request.is_a_poll:
                self._last_polled = parts
            if self.audit and is_news:
                leaving = self._leaving(request, shows_own, "digest" in parts)
                entry = subject(request, selection, group, rows) | answered(leaving, "masked" in parts)
                record(self.audit, route, entry | self._about(request, parts), size_of(parts))
        except Exception as error:
            fault = self._fault_for(error)
            parts = {"fault": fault.pack()}
            if self.audit:
                entry = subject(request, selection, group, None) | self._place_in_the_study() if request else {}
                with suppress(FaultError):  # a fault holds no data, and may be that the log cannot be written
                    record(self.audit, route, entry | {"kind": fault.kind, "sent": fault.text}, size_of(parts))
        return parts

    def _about(self, request: Request, parts: Parts) -> dict[str, object]:
        """Return, for the audit log, the study behind an answer and any fingerprint or verdict that it holds."""
        about = self._place_in_the_study()
        if "digest" in parts:
            about["fingerprint"] = parts["digest"][0].decode()
        if "rough" in parts:
            about["rough"] = True
        if type(request) in OWN_REQUESTS and request.clear and "clear" in parts:
            about |= request.clear.unpack(parts["clear"]).in_the_log()
        return about

    def _place_in_the_study(self) -> dict[str, object]:
        approval = self._approval
        known = {
            "study": approval and approval.study,
            "exact": approval and approval.exact,
            "lane": self.site.memory.lane,
            "office": self.is_office,
        }
        return {name: value for name, value in known.items() if value}

    def leaving(self, request: Request) -> Leaving:
        """Return what the answer to this request would hold."""
        sums_rows = bool(request.size and type(request) in FOOTPRINTS and self.guards.footprint_of(request).summed)
        return self._leaving(request, True, sums_rows)

    def _leaving(self, request: Request, shows_own: bool, has_fingerprint: bool) -> Leaving:
        clear = [says for says in clear_fields(request.clear).values() if self._may_leave(says, shows_own)]
        if has_fingerprint:
            uses = (use for part in request.parts for use in self.guards.footprint_of(part).uses)
            may_be_rough = self.policy.guards and any(isinstance(use, ProductsUse) for use in uses)
            clear += [FINGERPRINT, *[ROUGHNESS] * may_be_rough]
        return Leaving(request.summed, list(dict.fromkeys(clear)))

    def _may_leave(self, field: Says, shows_own: bool) -> bool:
        if field.unguarded:
            return not self.policy.guards and self.policy.share_summaries
        return not field.summary or (shows_own and self.policy.share_summaries)

    def _answer(
        self, request: Request, footprints: list[Footprint], group: Group | None, asked: Parts
    ) -> tuple[Parts, bool]:
        """Return the answer, and whether it holds figures for this site alone."""
        footprint = footprints[0]
        if len(request.parts) > 1 and any(isinstance(each, Noisy) for each in request.parts):
            raise refusal("sums", "a sum with noise has an exchange of its own")
        spending = self._check_approval(request.parts, footprints)
        if self._approval and group:
            self._approval.check_company(group.members, is_the_roster=False)
        self.private.check(request.parts[0], footprint, spending)
        masker = self._masker(request, asked["request"], group) if group else None
        if not group:
            self._allow_unmasked(request, footprint)

        shows_own = True
        if isinstance(request, Noisy):
            members = sorted(set(group.members)) if group else []
            answers = [self.private.release(request, members, _run_of(asked), spending)]
        elif self.guards.has_no_rows(
            request, footprint
        ):  # it stays in the sums, so that they keep the roster that was screened
            zeros = request.split(np.zeros(request.size))
            answers = [Answer(zeros, request.clear() if request.clear else None)]
        else:
            admitted = self.guards.admit(request.parts, footprints, group)
            shows_own = self.guards.shows_own_figures(request, footprint)
            for mask in filter(None, (each.one_time_mask for each in footprints)):
                use_once(self.site, *mask)
            answers = [ANSWERS[type(part)](self.site, part) for part in admitted]

        parts = self._packed(request, answers, masker, asked, shows_own)
        digest = answers[0].digest
        if footprint.summed and (request.size or not footprint.summed.selection.id_column):
            digest = self.site.rows(footprint.summed.selection).digest
        if any(each.is_rough for each in answers):
            parts["rough"] = [b""]
        if digest:
            parts["digest"] = [digest.encode()]
        return parts, shows_own

    def _answer_for_itself(self, request: Request, group: Group | None, asked: Parts) -> Parts:
        """Answer a step of the approval or the screening. They release no statistic, and their sums are masked."""
        if isinstance(request, AskForExport) and not self.is_office:  # it reads the table anew, under any approval
            raise refusal("approval", "a run cannot ask which export the site has")
        if request.size and not group:
            raise refusal("masks", "the sums of a screening must be masked")
        masker = self._masker(request, asked["request"], group) if group else None
        footprints = [self.guards.footprint_of(each) for each in request.concerns]
        self._check_approval(request.concerns, footprints)
        for each, footprint in zip(request.concerns, footprints, strict=True):
            self.private.check(each, footprint)
        if self._approval and request.concerns and isinstance(request, Screen):
            self._approval.check_company(request.roster, is_the_roster=not request.adds)
        answer = OWN_REQUESTS[type(request)](self.steps, request)
        return self._packed(request, [answer], masker, asked, shows_own=True)

    def _check_approval(self, requests: Sequence[Request], footprints: Sequence[Footprint]) -> ApprovedSpending | None:
        """Refuse what is not approved, and return what the approved study may spend on noise."""
        spending = None
        for request, footprint in zip(requests, footprints, strict=True):
            if self.custodian and not footprint.is_plumbing:
                self._approval = approval = self.custodian.approval_for(request, footprint)
                self.guards.allows_exact = bool(approval.exact)
                spending = approval.spending
        return spending

    def _packed(
        self, request: Request, answers: list[Answer], masker: Masker | None, asked: Parts, shows_own: bool
    ) -> Parts:
        parts: Parts = {}
        if request.size:
            sums = _checked_sums(request, answers)
            parts = {"masked": masker.mask(sums).pack()} if masker else {"sums": [sums]}
        if request.clear:
            parts["clear"] = self._as_shared(request.clear, answers[0].clear, shows_own).pack()
        if answers[0].offer_key or masker:
            parts["key"] = offer_key(self.site, _run_of(asked))
        return parts

    def _masker(self, request: Request, packed: list[bytes], group: Group) -> Masker:
        check_group_size(self.policy, len(set(group.members)))
        mark = None if request.follows_a_fit else check_reopening(self.site, self.policy, packed, group)
        return Masker(self.site, group, packed, mark, ring_of(request))

    def _allow_unmasked(self, request: Request, footprint: Footprint) -> None:
        """Refuse a sum without masks if the policy says so, and otherwise tell the site's operator once in a run."""
        if isinstance(request, Opening):
            self._told_unmasked = False
            if not request.secure:
                self._check_approved_without_masks(request, footprint)
                self._tell_unmasked(request.why_unmasked or "the server gave no reason")
        elif request.size and footprint.masks == "impossible":
            self.site.memory.recall("matched")  # so only a run that has matched ids can use this exception
            self._tell_unmasked("no other party has these columns")
        elif request.size:
            check_unmasked(self.policy)
            self._check_approved_without_masks(request, footprint)
            if footprint.masks == "needed" and self.policy.min_count > 1:
                raise refusal("masks", "this sum could show a small site's people, unless it is masked")
            self._tell_unmasked("the server gave no reason")

    def _check_approved_without_masks(self, request: Request, footprint: Footprint) -> None:
        if self._approval:
            self._approval.check_unmasked(request, footprint)

    def _tell_unmasked(self, reason: str) -> None:
        if not self._told_unmasked:
            self._told_unmasked = True
            self.site.announce(f"This site's sums are not masked, so the server sees them: {reason}.")

    def _as_shared(self, declared: type[Packet], clear: Packet | None, shows_own: bool) -> Packet:
        """Add the limits that the server must know of, and take out the figures that the policy keeps back."""
        if clear is None or type(clear) is not declared:
            raise TypeError("the clear fields are not those that the request declares")
        fields = clear_fields(declared)
        changes = {name: getattr(self.policy, name) for name, says in fields.items() if says.from_policy}
        changes |= {name: None for name, says in fields.items() if not self._may_leave(says, shows_own)}
        return clear.but(**changes) if changes else clear

    def _fault_for(self, error: Exception) -> Fault:
        """Return what the server is told about an error. Anything that might quote a row is shown only here."""
        if isinstance(error, FaultError):
            fault = error.fault
            local = error.local
        elif isinstance(error, CannotJudgeError):
            fault, local = Fault(kind="refused", text=str(error)), None
        elif isinstance(error, InputError):
            fault = Fault(kind="input", text="its table or its settings cannot be used")
            local = str(error)
        else:
            fault = Fault(kind="error", text=f"it could not answer the request ({type(error).__name__})")
            local = f"{type(error).__name__}: {str(error)[:500]}"
        if self.site.stays and can_pass(error):
            fault = Fault(kind="passing", text=f"{fault.text} for now" if isinstance(error, FaultError) else _FOR_NOW)
        if fault.kind == "refused":
            self.site.announce(f"Refused, by {fault.text}.")
        if local:
            self.complain(f"At '{self.site.name}': {local}" if fault.kind == "refused" else local)
        return fault


@lru_cache(maxsize=1)
def _unpacked(kind: type[Request], pieces: tuple[bytes, ...]) -> Request:
    """The sites of a simulation share one process, and get the same request one after another."""
    return kind.unpack(pieces)


def _checked_sums(request: Request, answers: list[Answer]) -> bytes:
    vector = request.flatten({name: each for answer in answers for name, each in answer.sums.items()})
    if not (np.abs(vector) < ring_of(request).largest).all():
        raise FaultError("diverged", "its result is not finite, or is too large to add up")
    if request.is_narrow:
        vector = NARROW.held(vector)
    return vector.astype("<f8", copy=False).tobytes()


def _run_of(asked: Parts) -> bytes:
    return asked.get("run", [b""])[0]
