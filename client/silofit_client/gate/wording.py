"""The reason for a refusal by the leverage rule. It names columns and analyses, and no value."""

from collections.abc import Sequence

import numpy as np

from silofit_client.answers.uses import Use
from silofit_client.gate.matrix import Slot
from silofit_common.arrays import Floats
from silofit_common.design.selection import ROW_WEIGHTS
from silofit_common.names import joined_by_and
from silofit_common.statistics.screening import Reason

MOST_NAMED = 6
TINY_SITE = (
    "This site has few people, so the cause may also be an earlier study without it, whose sums could be subtracted. "
    "Then it cannot join on those columns until it has more"
)


def leverage_reason(slots: Sequence[Slot], shares: Floats) -> Reason:
    """`shares` says how much each vector counts in the mixture that singles a person out."""
    involved = [slot for slot, share in zip(slots, shares, strict=True) if not share < 0.2 * np.nanmax(shares)]
    new = [entry for slot in involved for entry in slot.entries if entry.is_new]
    return Reason(
        analyses=tuple(dict.fromkeys(entry.analysis for entry in new)),
        text=_words(involved, [entry.use for entry in new if entry.use]),
    )


def _words(involved: Sequence[Slot], new: Sequence[Use]) -> str:
    variables = list(dict.fromkeys(name for slot in involved for name in slot.variables))
    columns = joined_by_and(f"'{name}'" for name in variables[:MOST_NAMED]) if variables else "these sums"
    has_earlier = any(not any(entry.is_new for entry in slot.entries) for slot in involved)
    sizes = {entry.trace.size for slot in involved for entry in slot.entries if entry.trace}
    rows_differ = len({slot.rows_name.partition(" ")[0] for slot in involved}) > 1 and len(sizes) != 1

    weights = next(filter(None, (each.selection.propensity_weights for each in new)), None)
    if weights and (ROW_WEIGHTS in variables or (has_earlier and not rows_differ)):  # the earlier one made the weights
        return _of_propensity_weights(weights.text, [name for name in variables if name != ROW_WEIGHTS])
    if rows_differ and any(use.selection.id_column for use in new):
        return (
            "leverage: so few rows lie outside the overlap, or are held out, that one would show. "
            "Serve only the shared rows"
        )
    if rows_differ and has_earlier:
        return (
            "ledger: these rows differ from those of an earlier analysis by so few people that comparing the two would "
            "show one. Use the same filter, missing codes and complete rows as before"
        )
    if rows_differ:
        return (
            "leverage: the rows of these analyses differ by so few people that comparing them would show one. Set "
            "same_rows = true, and use one filter for the whole study, which also leaves out any row where a term is "
            "undefined, as log(0) is. If one model imputes a column, let no other drop the rows that lack it"
        )
    if all(slot.is_gap for slot in involved):
        return (
            f"leverage: the one person whose {columns} would be filled in would show. Leave out the rows that lack it"
        )
    if any(use.curves for use in new):
        return (
            f"leverage: a piece of the curve of {columns} rests on one person. Use fewer knots, or move them inward. "
            "For a polynomial, use a lower degree"
        )
    if has_earlier:
        return (
            f"ledger: beside an earlier analysis, {columns} would show one person. Keep the earlier coding, weights "
            "and sites"
        )
    if not variables:
        return "leverage: the figures that would be seen for single sites would show one person. Leave those out"
    if len(variables) == 1:
        return (
            f"leverage: one person stands out in {columns}, so its sums would show that person. If the value is an "
            "error, have it mended. Otherwise take a logarithm, merge levels, or limit its range for the whole study"
        )
    return (
        f"leverage: a combination of {columns} sets one person apart, so the sums would show that person. Leave one "
        "of them out, or merge levels"
    )


def _of_propensity_weights(estimand: str, variables: Sequence[str]) -> str:
    if estimand != "overlap":
        return (
            "leverage: one person's propensity weight is so large that the weighted sums would show that person. Use "
            'estimand = "overlap", whose weights are at most 1, or leave out those who hardly ever get one treatment'
        )
    columns = joined_by_and(f"'{name}'" for name in variables[:MOST_NAMED]) if variables else "the treatment"
    return (
        f"leverage: one person's propensity weight, together with {columns}, would show that person. Merge a level "
        "in which few are treated, or leave that variable out"
    )
