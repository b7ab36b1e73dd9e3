"""Opening what earlier releases stored. No other code knows an earlier format.

Each function takes what was stored, as plain data, and gives what this release would have stored. tests/formats holds
samples of every format.
"""
