"""Blur: each person counts in every sum with a secret weight near 1. docs/disclosure.md says when and why."""

from silofit_common.design.selection import Selection
from silofit_common.fields import Label
from silofit_common.packet import Packet

WEIGHTS_SD = 0.2
BLURRED = (
    "Each person counted with a secret random weight near 1, so the counts are estimates, and every figure is off by "
    "about a fifth of its standard error. The intervals allow for that."
)
EVENED = (
    "Random effects would show a person whose number of rows few others have. So each site leaves out the last rows of "
    "such people, down to a number that enough of its people share."
)


def variance_factor(selection: Selection) -> float:
    """Return how much more an estimate from these rows varies than the usual formula says.

    A sandwich holds the squares of the secret weights, and so needs no factor.
    """
    return 1 + WEIGHTS_SD**2 if selection.draw else 1.0


class Protection(Packet):
    """What the screening has found that an analysis needs, for the sites to answer it."""

    rows: Label = ""  # a fingerprint of all the sites' rows, if it is blurred
    redraws: int = 0  # how often the weights for those rows had to be drawn afresh
    why_blurred: tuple[str, ...] = ()
    evens_clusters: bool = False

    @property
    def is_blurred(self) -> bool:
        return bool(self.rows)

    @property
    def notes(self) -> list[str]:
        """What the analyst is told of it."""
        notes = [f"This analysis is blurred, since {' and '.join(self.why_blurred)}. {BLURRED}"] * self.is_blurred
        return notes + [EVENED] * self.evens_clusters

    def blurred(self, rows: str, why: tuple[str, ...]) -> "Protection":
        """Return it with blur, or with the next draw of the weights if it has blur already."""
        return self.but(redraws=self.redraws + 1) if self.rows else self.but(rows=rows, why_blurred=why)

    def applied_to(self, selection: Selection) -> Selection:
        return selection.but(draw=self.rows and f"{self.rows} {self.redraws}", evens_clusters=self.evens_clusters)
