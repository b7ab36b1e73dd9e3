"""A way in which an answer could single a person out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Risk:
    rule: str
    reason: str  # with the cure, for the analyst. It holds no number and no value from the data
    local: str  # the details, which stay at the site
