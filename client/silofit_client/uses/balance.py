"""The rows of a table of balance. It has the sums of the treated and of the others, with and without weights."""

from collections.abc import Iterator

from silofit_client.rules.suppression import Agreement
from silofit_client.uses.model import ModelUse
from silofit_client.uses.use import Summed, UsedRows


class BalanceUse(ModelUse):
    kind = "balance"
    title = "a table of balance"

    def vectors(self, used: UsedRows, agreement: Agreement) -> Iterator[Summed]:
        """Yield each term by treatment. A weight multiplies one term here, and never a product of two."""
        treatment = str(self.selection.target)
        one = self.constant(used)
        treated = one.of(self.name_of(treatment), used.rows.columns[treatment].numbers, treatment)
        terms = self.terms(used)
        of_the_treated = [each.times(treated) for each in terms if treatment not in each.variables]
        yield Summed(self.summed, [*terms, *of_the_treated, *self.weighted(used, [one, treated])])
