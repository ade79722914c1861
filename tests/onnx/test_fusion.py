"""Fused graphs against numpy, which runs the same functions on arrays."""

from collections import Counter

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from stackrun.core.predictions import softmax
from stackrun.deployment.compiled_graph import open_session
from stackrun.model.form import is_symbolic, take
from stackrun.onnx.fusion.scheduling import fuse_operators
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import column_stack, look_up, make_input
from stackrun.onnx.trees import count_edges_below

COLUMN_NAMES = list("abcd")


def write_fused_model(function):
    matrix = column_stack([make_input(name, float) for name in COLUMN_NAMES])
    outputs, inputs = fuse_operators({"output": function(matrix)})
    return write_model(outputs, list(inputs.values()))


def assert_matches_numpy(function, values, tolerance=1e-12):
    session = open_session(write_fused_model(function).SerializeToString())
    for rows in (values, values[:1], values[:0]):
        (actual,) = session.run(None, dict(zip(COLUMN_NAMES, rows.T.copy(), strict=True)))
        np.testing.assert_allclose(actual, function(values)[: len(rows)], rtol=tolerance, atol=tolerance)


def map_keys(keys, levels, values):
    if is_symbolic(keys):
        return look_up(keys, levels, values, -2.0)
    return np.where(np.isin(keys, levels), values[np.searchsorted(levels, keys).clip(max=len(levels) - 1)], -2.0)


def count_edges(matrix, edges):
    if is_symbolic(matrix):
        return count_edges_below(matrix, [edges] * matrix.width)
    return np.searchsorted(edges, matrix).astype(float)


def sort_rows(matrix):
    """TopK is not fused."""
    return matrix.select_smallest(matrix.width)[0] if is_symbolic(matrix) else np.sort(matrix, axis=1)


def apply_random_step(kind, matrix, random):
    width = matrix.shape[1]
    indices = np.floor(matrix.clip(-3, 2)).astype(np.int64)
    match kind:
        case 0:
            return (matrix - random.integers(2, size=width)) * random.normal()
        case 1:
            return matrix[:, random.integers(width, size=random.choice([1, 3, 7, 120]))]
        case 2:
            return np.hstack([np.where(matrix > 0.123, matrix, random.normal(size=width)), np.abs(matrix[:, [0]]) ** 2])
        case 3:
            return np.tanh(matrix @ random.normal(size=(width, random.integers(1, 4))))
        case 4:
            return softmax(matrix) + (matrix + 1e-6 * np.arange(width)).argmax(1)[:, None].astype(float)
        case 5:
            return take(random.normal(size=random.integers(3, 6)), indices)
        case 6:
            return take(random.normal(size=(4, 2)), indices[:, [0, -1]]).reshape(-1, 4)
        case 7:
            levels = np.sort(random.choice(np.arange(-3, 3), 3, replace=False))
            return map_keys(indices, levels, random.normal(size=3))
        case 8:
            return count_edges(matrix, np.sort(random.normal(size=5))) + 0.37
        case 9:
            return np.hstack([sort_rows(matrix), matrix])
        case 10:
            return np.sin(matrix.reshape(-1, 1) - np.arange(3)).reshape(-1, 3 * width)
        case _:
            return sum((matrix * factor for factor in random.normal(size=random.integers(1, 5))), matrix)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_keep_their_values(seed):
    def compute_outputs(matrix):
        random = np.random.default_rng(seed)
        kinds, folds = random.integers(12, size=5), []
        for _ in range(3):
            fold = matrix
            for kind in kinds[random.random(len(kinds)) < 0.9]:
                fold = apply_random_step(kind, fold, random)
            folds.append(fold[:, random.random(fold.shape[1]).argsort()[: max(fold.shape[1] - 1, 1)]])
        return np.hstack(folds)

    assert_matches_numpy(compute_outputs, np.random.default_rng(seed).normal(size=(7, 4)), 1e-9)


def test_a_chain_of_additions_rounds_as_in_numpy():
    values = np.random.default_rng(0).normal(size=(50, 4)) * [1e16, 1, 1e8, 1e16]
    values[:, 3] = -values[:, 0]
    assert_matches_numpy(lambda x: x[:, [0]] + x[:, [1]] + x[:, [3]] + x[:, [2]], values, 0)


@pytest.mark.parametrize("weight_shape", [(4, 2), (4,)], ids=["fused", "kept"])
def test_a_product_may_follow_a_transpose(weight_shape):
    random = np.random.default_rng(0)
    weights = random.normal(size=weight_shape)
    assert_matches_numpy(
        lambda x: (count_edges(x, np.array([-0.5, 0.5])) @ weights).reshape(-1, weights.size // 4),
        random.normal(size=(5, 4)),
    )


def test_the_operator_count_does_not_grow_with_the_folds():
    def count_operators(fold_count):
        def average_networks(matrix):
            random, outputs = np.random.default_rng(0), []
            for _ in range(fold_count):
                hidden = np.tanh((matrix - random.normal(size=4)) / 2 @ random.normal(size=(4, 8)))
                outputs.append(softmax(hidden @ random.normal(size=(8, 3))))
            return sum(outputs[1:], outputs[0]) / fold_count

        assert_matches_numpy(average_networks, np.random.default_rng(0).normal(size=(5, 4)))
        return Counter(node.op_type for node in write_fused_model(average_networks).graph.node)

    assert count_operators(3)["MatMul"] == 2
    assert count_operators(3).total() == count_operators(5).total()


def test_unused_columns_are_not_computed_but_stay_inputs():
    graph = write_fused_model(lambda x: np.hstack([np.exp(x), np.sin(x)])[:, [5]]).graph
    assert [value.name for value in graph.input] == COLUMN_NAMES
    assert {"Exp", "Sin"} & {node.op_type for node in graph.node} == {"Sin"}
