"""The encoded matrix that a model gets from its features."""

from copy import deepcopy

import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.preprocessing import TargetEncoder

from stackrun.core.folds import make_inner_splits
from stackrun.core.task import Feature, Rows, Targets, index_features
from stackrun.features.categories import fit_target_encoding
from stackrun.features.encoding import fit_encoder
from stackrun.features.output_columns import describe_encoded_columns
from stackrun.features.recipe import Recipe
from stackrun.features.training import TrainingSet


def encode_all_columns(cells, targets, splits):
    training = TrainingSet(Recipe("tree", ()), Rows.from_numbers(cells), targets)
    return fit_target_encoding(training, list(range(cells.shape[1])), splits)


@pytest.mark.parametrize("classes", [(), ("a", "b"), ("a", "b", "c")])
def test_target_encoding_matches_scikit_learn(classes):
    rng = np.random.default_rng(len(classes))
    cells, new_cells = (rng.integers([5, level_count], size=(300, 2)).astype(float) for level_count in (90, 120))
    cells[::9, 0] = new_cells[::5] = np.nan
    targets = Targets(rng.integers(len(classes), size=300) if classes else rng.normal(size=300), classes)
    splits = make_inner_splits(targets, 5, 0)
    lookup, encoded = encode_all_columns(cells, targets, splits)
    oracle = TargetEncoder(target_type="multiclass" if classes[2:] else "continuous", cv=splits)
    np.testing.assert_allclose(encoded, oracle.fit_transform(cells, targets.values), atol=1e-12)
    np.testing.assert_allclose(lookup.transform(new_cells), oracle.transform(new_cells), atol=1e-12)


def test_target_encoding_uses_row_weights():
    rng = np.random.default_rng(0)
    cells, values = rng.integers(8, size=(400, 1)).astype(float), rng.normal(size=400)
    is_weighted = np.arange(400) % 2
    targets = Targets(np.where(is_weighted, values, 99), weights=7.0 * is_weighted)
    lookup, _ = encode_all_columns(cells, targets, make_inner_splits(targets, 5, 0))
    oracle = TargetEncoder(target_type="continuous").fit(cells[1::2], values[1::2])
    np.testing.assert_allclose(lookup.transform(cells), oracle.transform(cells))


@pytest.mark.parametrize("style", ["native", "tree", "linear", "scaled", "spline", "smooth"])
@pytest.mark.parametrize("options", [{}, {"pairs": True, "scaler": "robust"}, {"select": 9}, {"steps": (PCA(3),)}])
def test_encoded_column_depends_only_on_its_sources(style, options):
    rng = np.random.default_rng(0)
    values = np.c_[rng.normal(size=200), rng.random((200, 2)), rng.integers([3, 150], size=(200, 2))]
    values[::6, 1] = np.nan
    texts = np.array([[" ".join(rng.choice(list("abcdefghijklmnopqrst"), 4))] for _ in range(200)], object)
    features = [Feature(name, "number") for name in ("t{0}", "price", "size")]
    features += [Feature("colour", "category", levels=3), Feature("zip", "category", levels=150)]
    features += [Feature("note", "text")]
    rows = Rows(values, texts, index_features(features))
    style = "tree" if style == "native" and "steps" in options else style
    recipe = Recipe(style, tuple(features), max_native_levels=10, **options)
    encoder, _ = fit_encoder(recipe, rows, Targets(rng.integers(3, size=200), ("a", "b", "c")))

    def encode(rows):
        matrix = encoder.transform(rows)
        return np.nan_to_num(matrix.toarray() if sparse.issparse(matrix) else matrix)

    columns = describe_encoded_columns(encoder, features)
    original = encode(rows)
    assert len(columns) == original.shape[1]
    assert "steps" in options or all(column.sources[0].column in column.name for column in columns)
    for feature in features:
        permuted = deepcopy(rows)
        permuted.get_cells(feature)[:] = rows.get_cells(feature)[::-1]
        is_changed = (encode(permuted) != original).any(axis=0)
        is_source = np.array([feature in column.sources for column in columns])
        assert list(is_changed) == list(is_source & (np.ptp(original, axis=0) > 0))


@pytest.mark.parametrize("letters", ["的一是不了人我在有他这中大来上国", "กขคงจฉชซญดตถทธนบ"])
@pytest.mark.parametrize("style", ["linear", "tree"])
def test_text_without_spaces_is_split_into_characters(letters, style):
    rng = np.random.default_rng(0)
    texts = np.array([["".join(rng.choice(list(letters), 9))] for _ in range(300)], object)
    targets = Targets(np.array([letters[0] in text for (text,) in texts], int), ("no", "yes"))
    _, matrix = fit_encoder(Recipe(style, (Feature("note", "text"),)), Rows(np.empty((300, 0)), texts, {}), targets)
    is_present = (matrix.toarray() if style == "linear" else matrix) > 0
    assert (targets.values == is_present.T).all(axis=1).any()
