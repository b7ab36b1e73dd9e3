"""The little that a site must remember between messages: the keys of its masks, and the match of a vertical run.

It lives in Flower's `context.state`. A site that restarts has lost it and says so, and the step starts over.
"""

import numpy as np
from flwr.app import RecordDict

from silofit_common.arrays import Ints
from silofit_common.statistics.request import FaultError
from silofit_common.wire.flower import config_record, values_in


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

    def matched_rows(self) -> Ints:
        return np.frombuffer(self.recall("matched")["rows"], np.int64)
