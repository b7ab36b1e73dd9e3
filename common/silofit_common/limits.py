"""Limits that both sides enforce before they spend memory. docs/deploy.md states them for users."""

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_TERMS = 1000
MAX_LEVELS = 200
MAX_SITES = 2000
MAX_COLUMNS = 10_000
MAX_IDS = 5_000_000
MAX_FOLDS = 20
MAX_EPOCHS = 100_000
MAX_NAME_BYTES = 64  # a site's name is its certificate's common name
MAX_LABEL_CHARS = 300  # a column's name, or a level

# The size of a column's largest value. Inside this range its sum of squares fits the masking ring at full precision.
SMALLEST_MAGNITUDE = 1e-22
LARGEST_MAGNITUDE = 1e30
