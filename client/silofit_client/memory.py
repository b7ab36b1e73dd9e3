"""The little that a site must remember between messages: its masks' keys, a run's plan, and a vertical match.

It lives in Flower's `context.state`. A site that restarts has lost it and says so, and the step starts over.
"""

import numpy as np
from flwr.app import RecordDict

from silofit_common.arrays import Ints
from silofit_common.statistics.request import FaultError
from silofit_common.wire.envelope import made_whole
from silofit_common.wire.flower import Parts, config_record, values_in

MOST_STANDING = 3


class Memory:
    def __init__(self, state: RecordDict | None = None) -> None:
        self._state = RecordDict() if state is None else state
        self.lane = 0  # analyses that run side by side each have their own keys

    def _key(self, name: str) -> str:
        return f"{name} {self.lane}" if self.lane else name

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._state

    def keep(self, name: str, values: dict[str, bytes]) -> None:
        self._state[self._key(name)] = config_record(values)

    def recall(self, name: str) -> dict[str, bytes]:
        if name not in self:
            raise FaultError("stale", "it no longer holds the keys of this step")
        return values_in(self._state[self._key(name)])

    def erase(self, *names: str) -> None:
        for name in names:
            self._state.pop(self._key(name), None)

    def with_standing_pieces(self, asked: Parts) -> Parts:
        """Return a request's parts with the pieces that it only names, and keep the latest few of those."""
        kept = self.recall("standing") if "standing" in self else {}
        try:
            whole, pieces = made_whole(asked, kept)
        except KeyError:
            raise FaultError("forgot", "it no longer holds the plan") from None
        if not pieces.keys() <= kept.keys():
            older = [(name, piece) for name, piece in kept.items() if name not in pieces]
            self.keep("standing", dict([*older, *pieces.items()][-MOST_STANDING:]))
        return whole

    def matched_rows(self) -> Ints:
        return np.frombuffer(self.recall("matched")["rows"], np.int64)
