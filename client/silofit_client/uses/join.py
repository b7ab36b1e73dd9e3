"""One party's rows in a vertical or transfer run: before the ids are matched, and after."""

from collections.abc import Iterator, Sequence

from silofit_client.rules.leverage import Mixture
from silofit_client.uses.model import ModelUse
from silofit_client.uses.use import Summed, UsedRows, Vector
from silofit_common.design.selection import Selection


class JoinUse(ModelUse):
    kind = "join"
    title = "a vertical or transfer run"
    can_be_blurred = False  # the parties would all have to know the weights
    may_have_fewer_columns = True  # the parties settle among themselves which each brings

    @property
    def scope(self) -> str:
        join = self.selection.join
        return " among the held-out rows" if join.held_out else " in the overlap" if join.matched else ""

    def summed_with(self, used: UsedRows, terms: Sequence[Vector]) -> Iterator[Summed]:
        """Yield each column by itself until the ids are matched, since only its mean and sd leave then."""
        [together] = super().summed_with(used, terms)
        if self.selection.is_matched:
            yield together
            return
        for column in together.columns:
            own = (each for each in together.vectors if set(self.selection.sources_of(*each.variables)) <= {column})
            yield Summed([column], list(own))

    def as_approved(self, approved: Selection) -> Selection:
        """Leave out the stage. A party's rows are used matched or not, held out or not, with the outcome or without."""
        selection = self.selection.with_join(matched=False, held_out=False)
        if selection.outcome is None:
            of_the_outcome = tuple(each for each in approved.derived if each[0] == approved.target)
            selection = selection.but(outcome=approved.outcome, derived=selection.derived + of_the_outcome)
        return selection.but(test_fraction=selection.test_fraction or approved.test_fraction)

    def advice(self, mixture: Mixture) -> str | None:
        if not mixture.rows_differ:
            return None
        return (
            "leverage: so few rows lie outside the overlap, or are held out, that one would show. "
            "Serve only the shared rows"
        )


class LabelsUse(JoinUse):
    """The rows for which the learner of a transfer has the outcome itself."""

    kind = "labels"

    def term_count(self, used: UsedRows) -> int:
        """Return 0, so that only min_rows binds them. They are few by definition, and their fit is shrunk."""
        return 0
