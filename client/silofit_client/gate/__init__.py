"""The one way out of a site. It applies the policy and `silofit_client.rules` to every request.

    gate.py       the path of every answer
    policy.py     the site's settings
    approval.py   whether the custodian approved what is asked
    guards.py     whether the rows behind an answer have passed, and the rules that follow a fit
    screening.py  the verdict on new uses of the rows, with vectors.py for the leverage rule
    exports.py    the earlier answers that bear on it, and whether the table has changed too little since
    pooling.py    the doubts that other sites' rows may lift, and steps.py the messages for that
    masking.py    the masks, and which sums must have them
    private.py    noise, and budget.py what it has cost
    ledger.py     what the site remembers, and audit.py what it has sent

The gate knows no statistic by name. It judges its footprint: the rows and weights behind its sums.
"""
