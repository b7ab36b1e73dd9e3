"""The one way out of a site. Every answer goes policy → sum → mask → audit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silofit_client.answers.answer import ANSWERS, Answer
from silofit_client.answers.footprint import Footprint
from silofit_client.gate.approval import Approval
from silofit_client.gate.audit import Leaving, answered, record, subject
from silofit_client.gate.budget import Budget
from silofit_client.gate.groups import check_group_size, check_reopening, check_unmasked
from silofit_client.gate.masking import Masker
from silofit_client.gate.policy import Policy
from silofit_client.gate.private import PrivateRules
from silofit_client.gate.rules import Rules
from silofit_client.keys import offer_key
from silofit_client.site import Site
from silofit_common.console import Say, say
from silofit_common.crypto.ring import NARROW, ring_of
from silofit_common.errors import InputError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.packet import Packet
from silofit_common.statistics.masking import Group
from silofit_common.statistics.request import Fault, FaultError, Request, clear_fields, refusal
from silofit_common.statistics.survey import FINGERPRINT
from silofit_common.wire import PROTOCOL
from silofit_common.wire.envelope import size_of
from silofit_common.wire.flower import Parts


@dataclass(kw_only=True)
class Gate:
    site: Site
    policy: Policy
    audit: Path | None = None
    account: str = ""  # its name in a ledger that it shares with other sites
    approval: Approval | None = None  # if the site serves only an approved study
    complain: Say = say  # takes the details of a fault, which stay at the site

    def __post_init__(self) -> None:
        self.site.min_count = self.policy.min_count
        self.rules = Rules(self.site, self.policy)
        self.ledger = self.rules.history.ledger
        self.private = PrivateRules(self.site, self.policy, Budget(self.ledger, self.policy, self.account))
        self._told_unmasked = False

    def answer(self, kind: type[Request], asked: Parts) -> Parts:
        """The parts of the answer to a message, or of a fault."""

        def unpacked() -> tuple[Request, Parts]:
            if asked.get("protocol") != [str(PROTOCOL).encode()]:
                text = f"it speaks protocol {PROTOCOL} and the server another. Install one version on both"
                raise FaultError("input", text)
            return kind.unpack(asked["request"]), asked

        return self.release(kind.route, unpacked)

    def release(self, route: str, unpacked: Callable[[], tuple[Request, Parts]]) -> Parts:
        """No error leaves as it is, not even one from reading the request, and nothing leaves unrecorded."""
        request = group = selection = None
        try:
            request, asked = unpacked()
            group = Group.unpack(asked["group"]) if "group" in asked else None
            footprints = [self.rules.footprint_of(part) for part in request.parts]
            footprint = footprints[0]
            selection = request.about.selection if request.about else footprint.counted or footprint.reads
            parts = self._answer(request, footprints, group, asked)
            if self.audit:
                rows = self.site.rows(footprint.summed.selection) if request.size and footprint.summed else None
                entry = subject(request, selection, group, rows) | answered(self.leaving(request), "masked" in parts)
                record(self.audit, route, entry, size_of(parts))
        except Exception as error:
            fault = self._fault_for(error)
            parts = {"fault": fault.pack()}
            if self.audit:
                entry = subject(request, selection, group, None) if request else {}
                with suppress(FaultError):  # a fault holds no data, and may be that the log cannot be written
                    record(self.audit, route, entry | {"kind": fault.kind, "sent": fault.text}, size_of(parts))
        return parts

    def leaving(self, request: Request) -> Leaving:
        """What the answer to this request holds."""
        clear = [
            says for says in clear_fields(request.clear).values() if self.policy.share_summaries or not says.summary
        ]
        if request.size and self.rules.footprint_of(request).summed:
            clear.append(FINGERPRINT)
        return Leaving(request.summed, list(dict.fromkeys(clear)))

    def _answer(self, request: Request, footprints: list[Footprint], group: Group | None, asked: Parts) -> Parts:
        footprint = footprints[0]
        run = asked.get("run", [b""])[0]
        if request.size * (ring_of(request).slot_bytes if group else 8) > MAX_MESSAGE_BYTES:
            raise FaultError("input", "the answer would be over the message limit")
        if any(each.noisy for each in footprints[1:]):
            raise refusal("sums", "a sum with noise has an exchange of its own")
        if self.approval:
            for part, its_footprint in zip(request.parts, footprints, strict=True):
                self.approval.check(part, its_footprint)
        allowance = self.approval.allowance if self.approval else None
        self.private.check(footprint, allowance)
        masker = self._masker(request, asked["request"], group) if group else None
        if not group:
            self._allow_unmasked(request, footprint)

        with np.errstate(all="ignore"):
            if footprint.noisy:
                members = len(set(group.members)) if group else 1
                answers = [self.private.release(footprint.noisy, members, run, allowance)]
            else:
                admitted = list(map(self.rules.admit, request.parts, footprints))
                answers = [ANSWERS[type(part)](self.site, part) for part in admitted]

        parts: Parts = {}
        if request.size:
            sums = _checked_sums(request, answers)
            parts = {"masked": masker.mask(sums).pack()} if masker else {"sums": [sums]}
        if request.clear:
            parts["clear"] = self._as_shared(request.clear, answers[0].clear).pack()
        digest = answers[0].digest
        if footprint.summed and (request.size or not footprint.summed.selection.id_column):
            digest = self.site.rows(footprint.summed.selection).digest
        if digest:
            parts["digest"] = [digest.encode()]
        if answers[0].offer_key or masker:
            parts["key"] = offer_key(self.site, run)
        return parts

    def _masker(self, request: Request, packed: list[bytes], group: Group) -> Masker:
        check_group_size(self.policy, len(set(group.members)))
        mark = None if request.follows_a_fit else check_reopening(self.site, self.policy, packed, group)
        return Masker(self.site, group, packed, mark, ring_of(request))

    def _allow_unmasked(self, request: Request, footprint: Footprint) -> None:
        """Refuse a sum without masks if the policy says so, and otherwise tell the site's operator once in a run."""
        if footprint.opening:
            self._told_unmasked = False
            if not footprint.opening.secure:
                self._tell_unmasked(footprint.opening.why_unmasked or "the server gave no reason")
        elif request.size and footprint.unmaskable:
            self.site.memory.recall("matched")  # so only a run that has matched ids can use this exception
            self._tell_unmasked("no other party has these columns")
        elif request.size:
            check_unmasked(self.policy)
            self._tell_unmasked("the server gave no reason")

    def _tell_unmasked(self, reason: str) -> None:
        if not self._told_unmasked:
            self._told_unmasked = True
            self.site.announce(f"This site's sums are not masked, so the server sees them: {reason}.")

    def _as_shared(self, declared: type[Packet], clear: Packet | None) -> Packet:
        """With the limits that the server must know of, and without the figures that the policy keeps back."""
        if clear is None or type(clear) is not declared:
            raise TypeError("the clear fields are not those that the request declares")
        fields = clear_fields(declared)
        changes = {name: getattr(self.policy, name) for name, says in fields.items() if says.from_policy}
        if not self.policy.share_summaries:
            changes |= {name: None for name, says in fields.items() if says.summary}
        return clear.but(**changes) if changes else clear

    def _fault_for(self, error: Exception) -> Fault:
        """What the server is told about an error. Anything that might quote a row is shown only here."""
        if isinstance(error, FaultError):
            fault = error.fault
            local = error.local
        elif isinstance(error, InputError):
            fault = Fault(kind="input", text="its table or its settings cannot be used")
            local = str(error)
        else:
            fault = Fault(kind="error", text=f"it could not answer the request ({type(error).__name__})")
            local = f"{type(error).__name__}: {str(error)[:500]}"
        if fault.kind == "refused":
            self.site.announce(f"Refused, by {fault.text}.")
        if local:
            self.complain(f"At '{self.site.name}': {local}" if fault.kind == "refused" else local)
        return fault


def _checked_sums(request: Request, answers: list[Answer]) -> bytes:
    vector = request.flatten({name: each for answer in answers for name, each in answer.sums.items()})
    if not (np.abs(vector) < ring_of(request).largest).all():
        raise FaultError("diverged", "its result is not finite, or is too large to add up")
    if request.is_narrow:
        vector = NARROW.held(vector)
    return vector.astype("<f8", copy=False).tobytes()
