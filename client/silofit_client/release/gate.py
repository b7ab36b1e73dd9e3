"""The one way out of a site. Every answer goes policy → sum → mask → audit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silofit_client.answers import ANSWERS, Answer
from silofit_client.keys import offer_key
from silofit_client.release.approval import Allowance, Permit, check_approved
from silofit_client.release.audit import Leaving, answered, record, subject
from silofit_client.release.budget import Budget
from silofit_client.release.masking import Masker
from silofit_client.release.policy import Policy
from silofit_client.release.private import PrivateRules
from silofit_client.release.rules import Rules
from silofit_client.site import Site
from silofit_common.console import Say, say
from silofit_common.crypto.ring import NARROW, ring_of
from silofit_common.errors import InputError
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.packet import Packet
from silofit_common.protocol import PROTOCOL
from silofit_common.protocol.envelope import size_of
from silofit_common.protocol.flower import Parts
from silofit_common.protocol.masking import Group
from silofit_common.protocol.noisy import Noisy
from silofit_common.protocol.request import Fault, FaultError, PlanRequest, Request, clear_fields
from silofit_common.protocol.survey import FINGERPRINT, ColumnNames, Columns, Finish, Hello, PrivateHello, Verify


@dataclass(kw_only=True)
class Gate:
    site: Site
    policy: Policy
    audit: Path | None = None
    account: str = ""  # its name in a ledger that it shares with other sites
    permits: Sequence[Permit] | None = None  # if the site serves only an approved study
    complain: Say = say  # takes the details of a fault, which stay at the site
    announce: Say = say  # takes what the server's console shows too

    def __post_init__(self) -> None:
        self.rules, self._told_unmasked = Rules(self.site, self.policy), False
        self.private = PrivateRules(self.rules, Budget(self.rules.ledger, self.policy, self.account))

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
        request, group = None, None
        try:
            request, asked = unpacked()
            group = Group.unpack(asked["group"]) if "group" in asked else None
            parts = self._parts(request, group, asked)
            warned = self._warn()
            if isinstance(request, Finish) and request.analysis:
                self.announce(
                    f"Analysis '{request.analysis}' "
                    + (f"failed. {request.message}" if request.status else "has finished.")
                )
            if self.audit:
                rows = (
                    self.site.rows(request.plan.selection)
                    if request.size and isinstance(request, PlanRequest) and not isinstance(request, Noisy)
                    else None
                )
                entry = subject(request, group, rows) | answered(self.leaving(request), "masked" in parts, warned)
                record(self.audit, route, entry, size_of(parts))
        except Exception as error:
            fault = self._fault_for(error)
            parts = {"fault": fault.pack()}
            with suppress(FaultError):  # a fault holds no data, and may be that the log cannot be written
                if self.audit:
                    entry = subject(request, group, None) if request else {}
                    record(self.audit, route, entry | {"kind": fault.kind, "sent": fault.text}, size_of(parts))
        return parts

    def _warn(self) -> list[str]:
        risks, self.rules.warnings = list(dict.fromkeys(self.rules.warnings)), []
        for risk in risks:
            self.site.tell(f"a person could be singled out ({risk.rule}): {risk.reason}. {risk.local}", "Warning: at")
        return [f"{risk.rule}: {risk.reason}" for risk in risks]

    def _say_if_unmasked(self, request: Request) -> None:
        if isinstance(request, Hello | PrivateHello | Verify):
            self._told_unmasked, why = not request.secure, request.why_unmasked
            if request.secure:
                return
        elif not request.size or self._told_unmasked:
            return
        else:
            self._told_unmasked = True
            why = "no other party has these columns" if self.rules.is_own_block(request) else ""
        self.announce(
            f"This site's sums are not masked, so the server sees them: {why or 'the server gave no reason'}."
        )

    def leaving(self, request: Request) -> Leaving:
        """What the answer to this request holds."""
        clear = [
            says for says in clear_fields(request.clear).values() if self.policy.share_summaries or not says.summary
        ]
        return Leaving(
            request.summed,
            list(dict.fromkeys([*clear, *[FINGERPRINT] * bool(request.size and not isinstance(request, Noisy))])),
        )

    def _parts(self, request: Request, group: Group | None, asked: Parts) -> Parts:
        site, run = self.site, asked.get("run", [b""])[0]
        if request.size * (ring_of(request).slot_bytes if group else 8) > MAX_MESSAGE_BYTES:
            raise FaultError("input", "the answer would be over the message limit")
        for part in request.parts if self.permits is not None else ():
            check_approved(part, self.permits or ())
        allowed = None if self.permits is None else Allowance.of(self.permits)
        self.private.check(request, allowed)
        self.rules.check_group(request, group)
        if group:
            masker = Masker(
                site,
                group,
                asked["request"],
                self.rules.check_reopening(request, asked["request"], group),
                ring_of(request),
            )
        else:
            masker = None
            self._say_if_unmasked(request)
        with np.errstate(all="ignore"):
            if isinstance(request, Noisy):
                members = len(set(group.members)) if group else 1
                answer, others = self.private.release(request, members, run, allowed), []
            else:
                admitted = [self.rules.admit(part) for part in request.parts]
                answer, *others = (ANSWERS[type(part)](site, part) for part in admitted)
        parts: Parts = {}
        if request.size:
            sums = _checked_sums(request, [answer, *others])
            parts = {"masked": masker.mask(sums).pack()} if masker else {"sums": [sums]}
        if request.clear:
            parts["clear"] = self._as_shared(request.clear, answer.clear).pack()
        digest = answer.digest
        if (
            isinstance(request, PlanRequest)
            and not isinstance(request, Noisy)
            and (request.size or not request.plan.selection.id_column)
        ):
            digest = site.rows(request.plan.selection).digest
        if digest:
            parts["digest"] = [digest.encode()]
        if answer.offer_key or masker:
            parts["key"] = offer_key(site, run)
        return parts

    def _as_shared(self, declared: type[Packet], clear: Packet | None) -> Packet:
        if clear is None or type(clear) is not declared:
            raise TypeError("the clear fields are not those that the request declares")
        if isinstance(clear, Columns):
            return clear.but(min_group=self.policy.min_group, min_rows_per_term=self.policy.min_rows_per_term)
        if isinstance(clear, ColumnNames):
            return clear.but(min_group=self.policy.min_group, min_honest_sites=self.policy.min_honest_sites)
        summaries = [name for name, says in clear_fields(declared).items() if says.summary]
        return clear if self.policy.share_summaries or not summaries else clear.but(**dict.fromkeys(summaries))

    def _fault_for(self, error: Exception) -> Fault:
        """What the server is told about an error. Anything that might quote a row is shown only here."""
        if isinstance(error, FaultError):
            fault, local = error.fault, error.local
        elif isinstance(error, InputError):
            fault, local = Fault(kind="input", text="its table or its settings cannot be used"), str(error)
        else:
            fault = Fault(kind="error", text=f"it could not answer the request ({type(error).__name__})")
            local = f"{type(error).__name__}: {str(error)[:500]}"
        if fault.kind == "refused":
            self.announce(f"Refused, by {fault.text}.")
        if local:
            self.complain(f"At '{self.site.name}': {local}" if fault.kind == "refused" else local)
        return fault


def _checked_sums(request: Request, answers: list[Answer]) -> bytes:
    vector = request.flatten({name: each for answer in answers for name, each in answer.sums.items()})
    if not (np.abs(vector) < ring_of(request).largest).all():
        raise FaultError("diverged", "its result is not finite, or is too large to add up")
    vector = NARROW.held(vector) if request.is_narrow else vector
    return vector.astype("<f8", copy=False).tobytes()
