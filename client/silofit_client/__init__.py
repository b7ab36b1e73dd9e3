"""A site: it reads its own table, enforces its own policy, and answers with sums."""

import silofit_common  # noqa: F401  (switches off Flower's telemetry before Flower is imported)
