"""Exact fits: the answer of the pooled rows, from sums over every site."""
