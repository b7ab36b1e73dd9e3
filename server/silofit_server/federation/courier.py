"""One round trip. Each site comes back with an answer that has been checked, or with a fault."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from flwr.app import Message

from silofit_common.arrays import Floats
from silofit_common.console import one_line
from silofit_common.crypto.ring import ring_of
from silofit_common.packet import Packet
from silofit_common.statistics.masking import Group, KeyShare, Masked
from silofit_common.statistics.request import Fault, Request, clear_fields
from silofit_common.wire import flower
from silofit_common.wire.envelope import parts_of, request_parts, size_of, with_names
from silofit_common.wire.flower import Parts, content
from silofit_server.grids.base import MALFORMED, NamedGrid

Faults = dict[str, Fault]
Traffic = dict[str, dict[str, tuple[int, int]]]  # site -> what it sent -> answers, bytes


@dataclass(frozen=True)
class Reply:
    clear: Any = None  # of the request's `clear` type
    vector: Floats | None = None
    masked: Masked | None = None


@dataclass
class Courier:
    grid: NamedGrid
    timeout: float
    exchanges: int = 0
    bytes_down: int = 0  # in all the requests
    traffic: Traffic = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # what each site's data looked like at the survey
    keys: dict[str, KeyShare] = field(default_factory=dict)  # each site's unspent key share
    run: bytes = field(default_factory=lambda: os.urandom(16))  # key shares are signed for it
    is_rough: bool = False  # some weighted products had small random errors, since somebody is rare in them
    bytes_up: int = 0  # in all the answers
    _nodes: dict[str, int] = field(default_factory=dict)
    _holders: defaultdict[bytes, set[str]] = field(default_factory=lambda: defaultdict(set))  # of each standing piece

    @property
    def _about_the_run(self) -> Parts:
        return {"run": [self.run]} | ({"lane": [bytes([self.grid.lane])]} if self.grid.lane else {})

    def present(self) -> dict[str, int]:
        """Return the node id of each site that can be reached now."""
        self._nodes = self.grid.connected()
        return self._nodes

    def exchange(
        self, requests: Mapping[str, Request], groups: Mapping[str, Group] | None = None, timeout: float | None = None
    ) -> tuple[dict[str, Reply], Faults]:
        replies, faults = self._exchange(requests, groups, timeout)
        if forgetful := [site for site, fault in faults.items() if fault.kind == "forgot"]:  # as after a restart
            for holders in self._holders.values():
                holders.difference_update(forgetful)
            more, more_faults = self._exchange({site: requests[site] for site in forgetful}, groups, timeout)
            replies |= more
            faults = {site: fault for site, fault in faults.items() if site not in forgetful} | more_faults
        return dict(sorted(replies.items())), dict(sorted(faults.items()))

    def _messages(self, requests: Mapping[str, Request], groups: Mapping[str, Group] | None) -> Iterator[Message]:
        """Yield a message for each site. One that has had the request's standing pieces gets only their names."""
        packed: dict[tuple[int, bool], tuple[Message, int]] = {}
        for site, request in requests.items():
            holders = [self._holders[piece] for piece in request.standing]
            form = id(request), all(site in each for each in holders)
            if form not in packed:
                parts = request_parts(request) | self._about_the_run
                parts = with_names(parts, request.standing, left_out=form[1]) if holders else parts
                packed[form] = Message(content(parts), 0, request.route), size_of(parts)
            for each in holders:
                each.add(site)
            [message] = flower.copies(packed[form][0], [self._nodes[site]])
            if groups:
                message.content = content(parts_of(message) | {"group": groups[site].pack()})
            self.bytes_down += packed[form][1]
            yield message

    def _exchange(
        self, requests: Mapping[str, Request], groups: Mapping[str, Group] | None, timeout: float | None
    ) -> tuple[dict[str, Reply], Faults]:
        faults = {site: Fault(kind="lost", text="it is not connected") for site in requests if site not in self._nodes}
        sites = {self._nodes[site]: site for site in requests if site in self._nodes}
        messages = list(self._messages({site: requests[site] for site in sites.values()}, groups))
        self.exchanges += 1
        replies = {}
        for message in self.grid.send_and_receive(messages, timeout=timeout or self.timeout):
            # Flower's SuperLink answers in its own name for a node that is gone.
            if (sender := sites.pop(message.metadata.src_node_id, None)) is not None:
                outcome = self._read(sender, requests[sender], message, masked=bool(groups))
                if isinstance(outcome, Fault):
                    faults[sender] = outcome
                else:
                    replies[sender] = outcome
        for site in sites.values():
            faults[site] = Fault(kind="late", text=f"it did not answer within {timeout or self.timeout:g} s")
        return replies, faults

    def _read(self, site: str, request: Request, message: Message, masked: bool) -> Reply | Fault:
        if message.has_error():
            kind: Any = "error" if message.error.code in (0, MALFORMED) else "lost"
            return Fault(kind=kind, text=one_line(message.error.reason or "it failed")[:300])
        try:
            parts = parts_of(message)
            if "fault" in parts:
                fault = Fault.unpack(parts["fault"])
                return fault.but(text=one_line(fault.text))
            if "key" in parts:
                self.keys[site] = KeyShare.unpack(parts["key"])
            if "digest" in parts and site in self.digests and parts["digest"][0] != self.digests[site].encode():
                return Fault(kind="changed", text="its data has changed since the survey")
            self.is_rough |= "rough" in parts
            self._count(site, _words(request.summed, request.clear, masked), size_of(parts))
            return _reply(request, parts, masked)
        except (ValueError, KeyError):
            return Fault(kind="error", text="its answer was malformed")

    def _count(self, site: str, sent: str, size: int) -> None:
        answers, total = self.traffic.setdefault(site, {}).get(sent, (0, 0))
        self.traffic[site][sent] = answers + 1, total + size
        self.bytes_up += size


@cache
def _words(sums: tuple[str, ...], clear: type[Packet] | None, masked: bool) -> str:
    fields = dict.fromkeys(each.text + " if its policy allows" * each.summary for each in clear_fields(clear).values())
    parts = [f"{'masked' if masked else 'not masked'}: {', '.join(sums)}"] if sums else []
    parts += [f"in the clear: {', '.join(fields)}"] if fields else []
    return "; ".join(parts) or "nothing from the data"


def _reply(request: Request, parts: Parts, masked: bool) -> Reply | Fault:
    clear = request.clear.unpack(parts["clear"]) if request.clear else None
    if not (size := request.size):
        return Reply(clear)
    hidden = Masked.unpack(parts["masked"]) if masked else None
    if len(hidden.vector if hidden else parts["sums"][0]) != (
        ring_of(request).byte_length(size) if masked else 8 * size
    ):
        return Fault(kind="error", text="its answer has the wrong shape")
    if masked:
        return Reply(clear, masked=hidden)
    vector = np.frombuffer(parts["sums"][0], "<f8")
    if not np.abs(vector).max() < ring_of(request).largest:
        return Fault(kind="diverged", text="its result is not finite")
    return Reply(clear, vector)
