"""The kinds of model that do not come from sites with the same columns."""

from typing import Self

from silofit_common.names import counted
from silofit_common.results.model import ModelFile


class JoinedModel(ModelFile):
    joined = True
    owners: dict[str, str]  # the party that has each term
    overlap: int  # the people that the parties share

    @property
    def method(self) -> str:
        return self.kind.capitalize()

    @property
    def rows_in_words(self) -> str:
        return counted(self.overlap, "shared row")

    def masking_sentence(self) -> str:
        return "Ids and cross products were masked: the server saw no id and no row."


class VerticalModel(JoinedModel):
    needs_every_party = True
    kind: str = "vertical"
    mode: str = "vertical"
    label_holder: str

    @property
    def held_by(self) -> dict[str, str]:
        return self.owners


class TransferModel(JoinedModel):
    kind: str = "transfer"
    mode: str = "transfer"
    trust: float  # how many times the source's coefficients count

    def _without_sites_own_figures(self) -> Self:
        """Also leave out the errors, which are the learner's own."""
        return super()._without_sites_own_figures().model_copy(update={"test_metrics": None})


class AdaptedModel(ModelFile):
    kind: str = "adapted"
    adapted_to: str

    @property
    def method(self) -> str:
        return "Adapted"

    def opening_sentence(self) -> str:
        return f"A shared model of {self.target} was tuned to the {self.rows_in_words} of {self.adapted_to}."
