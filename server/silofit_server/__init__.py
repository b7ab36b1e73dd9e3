"""The coordinator: it surveys the sites, runs a strategy on their sums, and writes the model."""

import silofit_common  # noqa: F401  (switches off Flower's telemetry before Flower is imported)
