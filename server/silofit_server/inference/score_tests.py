"""Score tests of what a model assumes, for each term of its formula and for all."""

from collections.abc import Mapping, Sequence

from silofit_common.results.score_tests import ALL_TERMS


def names_by_term(names: Sequence[str], groups: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the slopes that belong to each term, and last all of them if there are several terms."""
    label_of = {name: label for label, group in groups.items() for name in group}
    terms: dict[str, list[str]] = {}
    for name in names:
        terms.setdefault(label_of.get(name, name), []).append(name)
    return terms | ({ALL_TERMS: list(names)} if len(terms) > 1 else {})
