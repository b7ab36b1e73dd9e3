"""Limits that both sides enforce before they spend memory. docs/limits.md states them for users."""

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_TERMS = 2000
MAX_LEVELS = 1000
MAX_SITES = 10_000
SMALLEST_GROUP = 2  # of the sites in a masked sum
MAX_COLUMNS = 10_000
MAX_IDS = 5_000_000
MAX_FOLDS = 20
MAX_IMPUTATIONS = 200
MAX_WEIGHTINGS = 100_000  # the sets of weights that the guards judge in one request
MAX_ANALYSES = 200
MAX_GROUPS = 40  # of a description, by a column
MAX_BASELINE_DF = 10
MAX_ORDERED_LEVELS = 50
MAX_CLASSES = 50
MAX_EXPOSURE_LEVELS = 12  # and the levels of a subgroup
MAX_CURVES = 8  # the groups of one analysis of survival curves
MAX_CURVE_TIMES = 2000  # of the grid on which their people are grouped
MAX_EXACT_TIMES = 200_000  # the different times that a site without guards gives for curves
MAX_EPOCHS = 100_000
MAX_NAME_BYTES = 64  # a site's name is its certificate's common name
MAX_LABEL_CHARS = 300  # a column's name, or a level
MAX_CELL_BYTES = 10**6  # a cell, or a row of a text file

# A compressed file may expand to this many times its size, or to the given amount if that is more.
MAX_EXPANSION = 150
ALWAYS_ALLOWED_BYTES = 64 * 2**20
ALWAYS_ALLOWED_CELLS = 20_000_000

# The size of a column's largest value. Inside this range its sum of squares fits the masking ring at full precision.
SMALLEST_MAGNITUDE = 1e-22
LARGEST_MAGNITUDE = 1e30
SMALLEST_CELL = 3  # of a pooled table, whatever the sites' own policies

MAX_SUBMISSION_BYTES = 8 * 2**20  # a study with the models that it validates
MAX_STUDY_BYTES = 256 * 2**10  # the study by itself
MAX_QUEUE = 50  # the submitted studies that have not ended
MAX_LANES = 16  # the analyses of a study that run side by side
MAX_BANDS = 40  # cuts of the follow-up
