"""Convert a CatBoost model to ONNX from its JSON export, because its ONNX export supports no categories."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from catboost import Pool

from stackrun.core.tree_arrays import Trees
from stackrun.learners.catboost.form import CatBoostModel
from stackrun.onnx import NotConvertibleError
from stackrun.onnx.matrices import BlockMatrix
from stackrun.onnx.tensors import fill_nan, hstack, look_up, take
from stackrun.onnx.trees import round_to_float32, sum_trees

Split = tuple[int, float, bool]  # the column, the border, and whether a missing value is above the border
TreeNodes = tuple[np.ndarray, np.ndarray, np.ndarray]  # each node's left child, split and values; the right is next
_HASH_MULTIPLIER = np.uint64(0x4906BA494954CB65)  # of the hash of a feature combination
_EMPTY_SLOT = 2**64 - 1  # in a hash table


def convert_scores(form: CatBoostModel, inputs: BlockMatrix) -> Any:
    """Return the raw scores of `form`."""
    # An older run did not record its category values, so every possible code is used.
    recorded = form.booster.get_metadata().get("category_values")
    category_values = np.array(json.loads(recorded) if recorded else range(-1, inputs.max_level_count), np.int64)
    export = _export_model(form, inputs.shape[1], category_values)
    features = _SplitFeatures(export, inputs.toarray(), category_values)
    scale, bias = export["scale_and_bias"]
    parts = [_read_asymmetric_tree(root, features.splits, len(bias)) for root in export.get("trees", [])]
    for tree in export.get("oblivious_trees", []):
        splits = [features.splits[split["split_index"]] for split in tree["splits"] or []]
        parts.append(_expand_oblivious_tree(splits, np.reshape(tree["leaf_values"], (2 ** len(splits), -1))))
    left, node_splits, values = map(np.concatenate, zip(*parts, strict=True))
    node_counts, (columns, borders, is_nan_above) = np.array([len(part[0]) for part in parts]), node_splits.T
    trees = Trees.from_nodes(node_counts, left, left + 1, columns, borders, is_nan_above == 0, values * scale)
    return sum_trees(hstack(features.columns), trees, np.array(bias))


def _export_model(form: CatBoostModel, column_count: int, category_values: np.ndarray) -> dict[str, Any]:
    pool = None
    if categorical_indices := form.list_categorical_indices():
        # The export includes the hash of each category value in this pool. A missing value is -1.
        codes = np.tile(category_values.astype(float)[:, None], column_count)
        pool = Pool(form.to_library_input(codes), cat_features=categorical_indices)
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        form.booster.save_model(str(path), format="json", pool=pool)
        return json.loads(path.read_bytes())


class _SplitFeatures:
    """The numbers, one-hot categories and target statistics (CTRs) as columns, and their splits in CatBoost's order."""

    def __init__(self, export: dict[str, Any], matrix: Any, category_values: np.ndarray) -> None:
        info, self.matrix = export["features_info"], round_to_float32(matrix)
        self.columns, self.width = [self.matrix], matrix.width
        self.splits: list[Split] = []
        self.float_features = {feature["feature_index"]: feature for feature in info.get("float_features", [])}
        for feature in self.float_features.values():
            column, is_nan_above = feature["flat_feature_index"], feature["nan_value_treatment"] == "AsTrue"
            self.splits += [(column, border, is_nan_above) for border in feature["borders"] or []]
        hash_by_value = {entry["value"]: entry["hash"] for entry in info.get("cat_features_hash", [])}
        hashes = np.array([hash_by_value.get(str(value), 0) for value in category_values], np.uint32)
        self.category_hashes = {}
        for feature in info.get("categorical_features", []):
            codes = fill_nan(matrix[:, [feature["flat_feature_index"]]], -1).astype(np.int64)
            value_hashes = look_up(codes, category_values, hashes.view(np.int32).astype(np.int64), default=0)
            self.category_hashes[feature["feature_index"]] = value_hashes
            for value in feature.get("values") or []:
                self._add_column((value_hashes == value).astype(float), [0.5])
        for ctr in info.get("ctrs", []):
            seen_hashes, values = _compute_ctr_values(ctr, export["ctr_data"][ctr["identifier"]])
            self._add_column(take(values, look_up(self._hash_elements(ctr["elements"]), seen_hashes)), ctr["borders"])

    def _add_column(self, column: Any, borders: list[float]) -> None:
        self.splits += [(self.width, border, False) for border in borders]
        self.columns.append(column)
        self.width += 1

    def _hash_elements(self, elements: list[dict[str, Any]]) -> Any:
        total: Any = 0
        for element in elements:
            if element["combination_element"] == "float_feature":
                feature = self.float_features[element["float_feature_index"]]
                fill_value = np.inf if feature["nan_value_treatment"] == "AsTrue" else -np.inf
                term = fill_nan(self.matrix[:, [feature["flat_feature_index"]]], fill_value) > element["border"]
            else:
                term = self.category_hashes[element["cat_feature_index"]]
                term = term == element["value"] if "value" in element else term
            total = (total + term.astype(np.uint64) * _HASH_MULTIPLIER) * _HASH_MULTIPLIER
        return total.astype(np.int64)


def _compute_ctr_values(ctr: dict[str, Any], table: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes seen in training, and the value of `ctr` for each of them and then for an unseen hash."""
    cells, stride, ctr_type = table["hash_map"], table["hash_stride"], ctr["ctr_type"]
    rows = [cells[start : start + stride] for start in range(0, len(cells), stride) if int(cells[start]) != _EMPTY_SLOT]
    counts = np.array([*(row[1:] for row in rows), [0] * (stride - 1)], np.float32)
    border, denominator = ctr["target_border_idx"], counts.sum(axis=1)
    if ctr_type == "Borders":
        numerator = counts[:, border + 1 :].sum(axis=1)
    elif ctr_type == "Buckets":
        numerator = counts[:, border]
    elif ctr_type in ("Counter", "FeatureFreq"):
        numerator, denominator = counts[:, 0], np.full_like(denominator, table["counter_denominator"])
    else:
        raise NotConvertibleError(f"CatBoost's {ctr_type} statistics")
    ratio = (numerator + ctr["prior_numerator"]) / (denominator + ctr["prior_denomerator"])
    hashes = np.array([int(row[0]) for row in rows], np.uint64).view(np.int64)
    return hashes, ((ratio + ctr["shift"]) * ctr["scale"]).astype(float)


def _expand_oblivious_tree(splits: list[Split], leaves: np.ndarray) -> TreeNodes:
    """All nodes at one depth have the same split, and the last split is the root's."""
    nodes, split_count = np.arange(2 * len(leaves) - 1), len(leaves) - 1
    node_splits = np.array([*splits[::-1], (0, 0, 0)])[np.log2(nodes + 1).astype(int)]
    values = np.r_[np.zeros((split_count, leaves.shape[1])), leaves]
    return np.where(nodes < split_count, 2 * nodes + 1, -1), node_splits, values


def _read_asymmetric_tree(root: dict[str, Any], splits: list[Split], output_count: int) -> TreeNodes:
    """Read a tree of the grow_policy Depthwise or Lossguide."""
    nodes, left_indices = [root], []
    for node in nodes:  # breadth first: the list grows during the loop
        left_indices.append(len(nodes) if "split" in node else -1)
        nodes += [node["left"], node["right"]] if "split" in node else []
    node_splits = [splits[node["split"]["split_index"]] if "split" in node else (0, 0, 0) for node in nodes]
    values = np.array([np.broadcast_to(node.get("value", 0.0), output_count) for node in nodes], float)
    return np.array(left_indices), np.array(node_splits, float), values
