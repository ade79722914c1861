"""Reduce an xgboost model, by reading the arrays of its model format."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from stackrun.core.tree_arrays import Trees, tabulate_members
from stackrun.learners.xgboost.form import LinearBooster
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.model.trees import TreeEnsemble

_INVERSE_LINKS = {  # by objective; any other has the identity
    **dict.fromkeys(("binary:logistic", "reg:logistic"), "sigmoid"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "softmax"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "exp"),
    "binary:hinge": "binary_hinge",
    "reg:squaredlog1perror": "expm1",
}
# By inverse link: the function that converts `base_score` to a margin, if it is not one.
_LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sigmoid": lambda probabilities: -np.log(1 / probabilities.clip(1e-6, 1 - 1e-6) - 1),
    "exp": np.log,
    "expm1": np.log1p,
}
# In UBJSON, a typed array is `[$`, a type, `#L` and its length.
_ARRAY_HEADER = re.compile(rb"\[\$([dDlLUi])#L(\0\0\0.{5})", re.DOTALL)
_UBJSON_DTYPES = {b"d": ">f4", b"D": ">f8", b"l": ">i4", b"L": ">i8", b"U": "u1", b"i": "i1"}


def reduce_estimator(model: Model) -> Form | str:
    estimator, booster = model.estimator, model.estimator.get_booster()
    if callable(estimator.objective):
        return "a custom objective"
    config = json.loads(booster.save_config())["learner"]
    inverse_link = _INVERSE_LINKS.get(config["objective"]["name"], "identity")
    output_count = max(int(config["learner_model_param"]["num_class"]), 1)
    base_score = np.resize(np.float32(json.loads(config["learner_model_param"]["base_score"])), output_count)
    intercept = _LINKS.get(inverse_link, np.copy)(base_score)
    inverse_link = "binary_sigmoid" if model.class_count and inverse_link == "sigmoid" else inverse_link
    missing_value = np.float32(np.nan if estimator.missing is None else estimator.missing)
    if config["gradient_booster"]["name"] == "gblinear":  # `coef_` permutes the weights of several classes
        weights = _read_json_array(booster, "weights").reshape(-1, output_count).astype(float)
        margins = estimator.predict(np.full((1, booster.num_features()), np.nan), output_margin=True)
        return LinearBooster(weights[:-1], margins.ravel().astype(float), inverse_link, float(missing_value))
    round_count = model.predict_options.get("iteration_range", (0, 0))[1] or booster.num_boosted_rounds()
    return TreeEnsemble(
        _read_trees(booster, round_count, output_count),
        intercept,
        inverse_link,
        missing_bounds=None if np.isnan(missing_value) else np.full((2, booster.num_features()), missing_value),
        sparse_zeros_are_missing=True,
        tie_direction=1,
        splits_at_exact_values=model.encoder.dtype != "float64",  # rounding float64 hides its last digits
        is_histogram_booster=True,
    )


def _read_json_array(booster: Any, key: str) -> np.ndarray:
    match = re.search(rf'"{key}":(\[.*?\])', booster.save_raw("json").decode())
    return np.array(json.loads(match[1]) if match else [], np.float32)


class _TreeArrays:
    """The typed arrays of a model in UBJSON, by key and tree. Writing and parsing JSON takes ten times as long."""

    def __init__(self, document: bytes) -> None:
        self._parts: dict[bytes, list[bytes]] = defaultdict(list)
        self._dtypes, position = {}, 0
        while header := _ARRAY_HEADER.search(document, position):
            # A key follows its length, a big-endian integer of 8 bytes.
            key = document[position : header.start()].rpartition(b"\0")[2][1:]
            self._dtypes[key] = dtype = _UBJSON_DTYPES[header[1]]
            position = header.end() + int.from_bytes(header[2]) * int(dtype[-1])
            self._parts[key].append(document[header.end() : position])

    def count_trees(self) -> int:
        return len(self._parts[b"left_children"])

    def read(self, key: str, tree_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated arrays of the trees, and each one's length. Both are empty if `key` is absent."""
        all_parts, dtype = self._parts[key.encode()], np.dtype(self._dtypes.get(key.encode(), float))
        parts = [all_parts[index] for index in tree_indices] if all_parts else []
        lengths = np.fromiter(map(len, parts), int) // dtype.itemsize
        return np.frombuffer(b"".join(parts), dtype).astype(dtype.newbyteorder("=")), lengths


def _read_trees(booster: Any, round_count: int, output_count: int) -> Trees:
    document = bytes(booster.save_raw("ubj"))
    arrays = _TreeArrays(document)
    trees_per_round = 1 if b"leaf_weights[" in document else output_count  # those are the vectors in the leaves
    # Within a round, xgboost puts the parallel trees of one class together.
    order = np.arange(arrays.count_trees()).reshape(booster.num_boosted_rounds(), trees_per_round, -1)
    tree_indices = order[:round_count].transpose(0, 2, 1).ravel().tolist()
    left, node_counts = arrays.read("left_children", tree_indices)
    keys = "right_children", "split_indices", "split_conditions", "default_left", "split_type"
    right, columns, conditions, default_left, split_types = (arrays.read(key, tree_indices)[0] for key in keys)
    values = conditions[:, None]
    vectors, vector_lengths = arrays.read("leaf_weights", tree_indices)
    if len(vectors):  # the right child of a leaf is the index of its vector
        first_vectors = np.repeat(np.cumsum(vector_lengths) - vector_lengths, node_counts) // output_count
        values = vectors.reshape(-1, output_count)[first_vectors + right * (left < 0)]
    if b"weight_drop" in document and len(tree_weights := _read_json_array(booster, "weight_drop")):
        values = values * np.repeat(tree_weights[tree_indices], node_counts)[:, None]
    thresholds = np.nextafter(conditions, np.float32(-np.inf))  # a value equal to a condition goes right
    trees = Trees.from_nodes(node_counts, left, right, columns, thresholds, default_left, values, trees_per_round)
    if not len(splits := np.flatnonzero(split_types[left > 0])):
        return trees
    members, set_sizes = (arrays.read(key, tree_indices)[0] for key in ("categories", "categories_sizes"))
    category_values, is_member = tabulate_members(
        np.repeat(np.arange(len(set_sizes)), set_sizes), members, len(set_sizes)
    )
    is_attached = left[split_types > 0] > 0  # pruning can turn a categorical split into a leaf
    return trees.with_categories(splits, category_values, is_member[is_attached], False)
