"""A multinomial logistic regression, as R's nnet::multinom: each class against the reference one."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from silofit_common.arrays import Floats
from silofit_common.design.plan import INTERCEPT
from silofit_common.figures import number
from silofit_common.likelihoods.multinomial import log_chances
from silofit_common.results.estimates import JointTest
from silofit_common.results.model import ModelFile
from silofit_common.results.record import Section, Sentences


def in_class(level: str, term: str) -> str:
    """Return a coefficient's name, as R's vcov has it."""
    return f"{level}:{term}"


class MultinomialModel(ModelFile):
    """Its `coefficients` are named CLASS:TERM. `intercept` is the reference class's, which is 0."""

    kind: str = "multinomial"

    class_intercepts: dict[str, float]
    deviance: float
    aic: float | None = None
    accuracy: float  # the share of the rows whose own class is the likeliest
    test_accuracy: float | None = None
    test_rows: int | None = None

    @property
    def coefficient_names(self) -> list[str]:
        return [in_class(level, term) for level in self.class_intercepts for term in self.terms]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.target not in self.derived or self.outcome_levels[1:] != tuple(self.class_intercepts):
            raise ValueError("its intercepts do not fit its levels")
        return self

    @property
    def outcome_levels(self) -> tuple[str, ...]:
        return self.derived[self.target].labels

    @property
    def places(self) -> dict[str, tuple[str, str]]:
        """The class and the term of each of the `values`."""
        terms = [*[INTERCEPT] * self.has_intercept, *self.terms]
        return {in_class(level, term): (level, term) for level in self.class_intercepts for term in terms}

    @property
    def values(self) -> dict[str, float]:
        return {
            name: self.class_intercepts[level] if term == INTERCEPT else self.coefficients[name]
            for name, (level, term) in self.places.items()
        }

    @property
    def sds_by_coefficient(self) -> dict[str, float]:
        return {in_class(level, name): term.sd for level in self.class_intercepts for name, term in self.terms.items()}

    def coefficients_of(self, terms: Iterable[str]) -> list[str]:
        return [in_class(level, term) for term in terms for level in self.class_intercepts]

    @property
    def terms_without_reference(self) -> list[str]:
        return []

    def probabilities(self, design: Floats) -> Floats:
        """Return each level's chance, in a column."""
        slopes = np.reshape(list(self.coefficients.values()), (len(self.class_intercepts), -1))
        intercepts = np.array(list(self.class_intercepts.values()))
        return np.asarray(np.exp(log_chances(slopes @ design.T + intercepts[:, None])).T)

    @property
    def non_linearity(self) -> dict[str, JointTest]:
        return {}

    def comparisons(self) -> dict[str, ModelFile]:
        """Return each class against the reference as a model of its own, for the tables of a paper."""
        shared = {name: getattr(self, name) for name in ModelFile.model_fields}
        found = {}
        for level, intercept in self.class_intercepts.items():
            own = {term: name for name, (of, term) in self.places.items() if of == level}
            errors = self.standard_errors and {term: self.standard_errors[name] for term, name in own.items()}
            label = f"{self.labels.get(self.target, self.target)} = {level}, against {self.outcome_levels[0]}"
            changes: dict[str, Any] = {
                "intercept": intercept,
                "coefficients": {term: self.coefficients[own[term]] for term in self.terms},
                "standard_errors": errors,
                "covariance": None,
                "tests": {},
                "labels": self.labels | {self.target: label},
            }
            found[level] = ModelFile.model_construct(**shared | changes)
        return found

    @property
    def _accuracy_in_words(self) -> str:
        about = "about " * bool(self.guarded)  # the guards count in groups of a few people
        held_out = ""
        if self.test_accuracy is not None:
            held_out = f", and for {about}{self.test_accuracy:.1%} of {self.test_rows:,} held-out rows"
        return f"The likeliest class is the right one for {about}{self.accuracy:.1%} of the rows{held_out}."

    @property
    def sections(self) -> list[Section]:
        figures = ", ".join(f"{name} {value}" for name, value in self.paper_figures().items())
        return [Sentences(lines=[*self.explanations(), f"{figures}.", self._accuracy_in_words]), *super().sections]

    def paper_figures(self) -> dict[str, str]:
        return {"Deviance": number(self.deviance, 7)} | ({"AIC": number(self.aic, 7)} if self.aic else {})

    def explanations(self) -> list[str]:
        return [f"The odds are those of a class against the reference class, {self.target} = {self.outcome_levels[0]}."]
