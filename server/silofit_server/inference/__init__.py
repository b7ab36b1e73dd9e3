"""Standard errors and tests, from totals alone."""
