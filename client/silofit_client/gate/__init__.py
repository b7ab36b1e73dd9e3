"""All that decides what leaves a site. To review it, read in this order:

    gate.py       the path of every answer
    policy.py     the site's settings
    approval.py   whether the custodian approved what is asked
    rules.py      whether the rows behind an answer have passed the guards
    review.py     the guards' verdict on a study, from
        size.py       the size rule, on the groups of people in sets.py
        leverage.py   the leverage rule, on the vectors in vectors.py
        history.py    the earlier entries that bear on it
        changes.py    the size rule again, on what has changed since an earlier export
    screening.py  the steps by which other sites' rows may hide this site's, with pooled_leverage.py
    weights.py    the rule on weights that depend on a fit
    ledger.py     what the site remembers

The guards know no statistic by name. They judge its footprint: the rows and weights behind its sums.
"""
