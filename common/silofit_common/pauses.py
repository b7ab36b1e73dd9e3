"""The pause before a fault that can pass is tried again."""

import time
from dataclasses import dataclass


@dataclass
class GrowingPause:
    """It doubles with each failure."""

    longest: float = 60.0
    _seconds: float = 0.5
    _until: float = 0.0

    def begin(self) -> float:
        """Count a failure, and return the seconds until the next try."""
        self._seconds = min(2 * self._seconds, self.longest)
        self._until = time.monotonic() + self._seconds
        return self._seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until
