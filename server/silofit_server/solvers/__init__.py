"""Solvers of the pooled problem. They work on totals, and know nothing of sites or of Flower."""
