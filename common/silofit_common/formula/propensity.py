"""Propensity weights, as a tree that each site works out for its own rows. The weights never leave it.

The tree's parts are the treatment, the variables of the propensity model, and last its log odds of treatment. Its text
is the estimand. Each label is one term of the model, as the places of the term's variables. The log odds are 0 until
the model has been fitted. So a site approves all but them, and later checks that they keep to the approved terms.
"""

from collections.abc import Iterable, Sequence
from itertools import product

from silofit_common.formula.tree import Expr, constant

CURVED = "~"  # after the place of a variable that is a spline or a polynomial


def unfitted_weights(
    estimand: str, treatment: Expr, variables: Sequence[Expr], terms: Iterable[Iterable[tuple[Expr, bool]]]
) -> Expr:
    """Return the weights' tree before the fit. A term is its variables, each with whether it is curved."""
    labels = sorted(
        _label(f"{variables.index(tree)}{CURVED * is_curved}" for tree, is_curved in term) for term in terms
    )
    return Expr(op="propensity", text=estimand, args=(treatment, *variables, constant(0.0)), labels=tuple(labels))


def are_propensity_weights(tree: Expr | None) -> bool:
    return tree is not None and tree.op == "propensity"


def keeps_to_its_terms(weights: Expr) -> bool:
    """Return whether the log odds are a sum of the model's terms, each times a number."""
    _, *variables, log_odds = weights.args
    places = {as_it_is(tree): str(place) for place, tree in enumerate(variables)}

    def products(tree: Expr) -> set[str]:
        """Return the labels of the terms that the tree is a sum of. A constant's is empty."""
        if as_it_is(tree) in places:
            return {places[as_it_is(tree)]}
        if tree.op in ("number", "by_site"):
            return {""}
        if tree.op == "piecewise":
            return {f"{place}{CURVED}" for place in products(tree.args[0])}
        if tree.op in ("is", "factor", "negative") or (
            tree.op in ("-", "/") and tree.args[1].op == "number"
        ):  # a level, a change of sign, or scale()
            return products(tree.args[0])
        if tree.op == "+":
            return {label for each in tree.args for label in products(each)}
        if tree.op == "*" and len(tree.args) <= 6:
            parts = [products(each) for each in tree.args]
            if all(len(each) == 1 for each in parts):
                return {_label(" ".join(labels).split()) for labels in product(*parts)}
        return {"(anything else)"}

    return products(log_odds) <= {"", *weights.labels}


def at_site(tree: Expr, site: str) -> Expr:
    """Put the site's own intercept in place of the list of all. A site that is not in the list gets no value."""
    if tree.op == "by_site":
        return constant(tree.numbers[tree.labels.index(site)]) if site in tree.labels else Expr(op="NA")
    if not any(each.op == "by_site" for each in tree.walk()):
        return tree
    return tree.but(args=tuple(at_site(each, site) for each in tree.args))


def _label(places: Iterable[str]) -> str:
    return " ".join(sorted(places))


def as_it_is(tree: Expr) -> Expr:
    """Return a variable without the mark that makes it a category."""
    return tree.args[0] if tree.op == "factor" and not tree.labels else tree
