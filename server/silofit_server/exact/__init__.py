"""The exact strategy: the pooled answer, from sums over every site."""
