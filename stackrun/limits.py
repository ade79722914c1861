"""The maximum sizes of input. docs/data.md states them."""

CONFIG_BYTES = 1_000_000
CONFIG_DEPTH = 30
CONFIG_VALUES = 100_000  # after aliases are expanded
LINE_CHARACTERS = 16_000_000
COLUMNS = 20_000
CLASSES = 1_000
FOLDS = 1_000  # count x repeats
TRIALS = 1_000
REQUEST_BYTES = 10_000_000  # of the body of a request to `serve`
ENCODED_BYTES = 8 * 2**30  # one model's features in one fit
