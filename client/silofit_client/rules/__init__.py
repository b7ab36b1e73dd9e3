"""The guards' rules. They are pure functions of arrays: they read no table, no policy file and no ledger.

    inputs.py           what every rule is given: the policy's limits, and a stream of people
    size.py             every group that is counted or summed holds nobody, or enough people
    names.py            which levels of a category may be named
    leverage.py         no mixture of sums may set one person apart. It also words that refusal
    pooled_leverage.py  the same, where other sites' rows may hide the person
    weights.py          no person may hold nearly all of the weights that a fit gives
    suppression.py      the counts and cells that an answer hides, where the study is not refused
    spans.py            the spans of time in which a survival curve gives its people

A refusal opens with the name of its rule, and holds no count or value from the data:

    min_rows, min_rows_per_term, min_level_rows     size.py, or weights.py if it speaks of weights or residuals
    max_levels, max_level_length, max_level_share   names.py
    level names                                     names.py
    leverage                                        leverage.py, or weights.py if it speaks of weights or residuals
    blur                                            size.py, for a group that is too small for secret weights

The gate makes the other refusals, which need no look at single people: `approval`, `masks`, the policy's other keys,
and `ledger` for what would have to be blurred and cannot be. `gate/history.py` says what must be blurred.

The groups and the vectors that these rules judge come from `silofit_client.uses`, where each kind of analysis has one
file. So a new group that must not be small, or a new thing that is summed, goes there and needs no new rule. A new
rule is a function here, from a stream and the limits to a reason. `gate/screening.py` calls those that can be judged
before any sum, and `gate/guards.py` those that depend on a request's coefficients.
"""
