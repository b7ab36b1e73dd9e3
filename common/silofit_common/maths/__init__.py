"""Numerical methods that know nothing of sites, requests or tables."""
