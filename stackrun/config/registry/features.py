"""The feature kinds. Each is a module in `stackrun.features`."""

# The modules that encode a model's columns, in the order of their output columns.
_BASIC_MODULES = ("numbers", "categories", "text", "pairs", "calendar")

# The kinds of `derive: all`, and the module that implements each.
DERIVED_FEATURES = {
    "means": "means",
    "counts": "means",
    "crosses": "means",
    "differences": "means",
    "lists": "lists",
    "calendar": "calendar",
    "shape": "text",
    "linear": "linear",
}

# The kinds of `derive: generated`.
GENERATED_FEATURES = {"arithmetic": "arithmetic", "subsets": "subsets", "aggregates": "aggregates"}

FEATURE_KINDS = DERIVED_FEATURES | GENERATED_FEATURES
FEATURE_SHORTHANDS = {"all": tuple(DERIVED_FEATURES), "generated": tuple(GENERATED_FEATURES)}
FEATURE_MODULES = tuple(dict.fromkeys([*_BASIC_MODULES, *FEATURE_KINDS.values()]))
