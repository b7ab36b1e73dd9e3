"""Tests of what a model assumes of each term, such as that its ratio is the same at all times."""

from silofit_common.figures import number, p_value
from silofit_common.results.estimates import JointTest
from silofit_common.results.record import Section
from silofit_common.text_table import TextTable

ALL_TERMS = "(all)"


class ScoreTests(Section):
    terms: dict[str, JointTest]  # the last is of all of them
    heading: str
    caption: str

    def tables(self) -> list[TextTable]:
        lines = [
            [term, number(each.statistic, 4), f"{each.df[0]}", p_value(each.p)] for term, each in self.terms.items()
        ]
        return [TextTable([self.heading, "χ²", "df", "p"], lines, self.caption)] if lines else []

    @property
    def p_of_all(self) -> str:
        return p_value(list(self.terms.values())[-1].p) if self.terms else ""
