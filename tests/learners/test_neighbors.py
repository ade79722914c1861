"""k-NN shares the weight among tied rows, so that Python and ONNX agree."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from shipped_models import assert_ships
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from stackrun.learners.reduction import reduce_model
from stackrun.model.fit import Encoder, Model
from stackrun.model.neighbor_search import NeighborSearch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_model(estimator):
    classes = np.arange(len(getattr(estimator, "classes_", ())))
    return Model(Encoder([], "float64", False), estimator, len(classes), classes, False)


def predict_reduced(estimator, matrix, queries):
    model = reduce_model(make_model(estimator), matrix)
    assert model.reduction_obstacle is None
    return model.predict_encoded(queries).values.squeeze()


@pytest.mark.parametrize("power", [0.5, 1, 2, 3, np.inf])
@pytest.mark.parametrize(("point_count", "column_count", "query_count"), [(2501, 3, 130), (2501, 14, 130), (5, 2, 1)])
def test_the_search_equals_sorting_all_distances(power, point_count, column_count, query_count):
    random = np.random.default_rng(0)
    points, queries = (random.normal(1e4, 1, (count, column_count)) for count in (point_count, query_count))
    search, distances = NeighborSearch(points, power), cdist(queries, points, "minkowski", p=power)
    squares, indices = search.find_nearest(queries - search.center, 7)
    np.testing.assert_array_equal(indices, distances.argsort(axis=1)[:, :7])
    np.testing.assert_allclose(squares, np.sort(distances)[:, :7] ** 2)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e25])
def test_the_search_is_exact_where_float32_is_not(scale):
    """The clusters are 100,000 times as far apart as their points."""
    random = np.random.default_rng(0)
    rows = scale * (random.normal(size=(640, 10)) + 1e5 * random.integers(-1, 2, (640, 1)))
    search = NeighborSearch(rows[40:], 2)
    _, indices = search.find_nearest(rows[:40] - search.center, 3)
    np.testing.assert_array_equal(indices, cdist(rows[:40], rows[40:]).argsort(axis=1)[:, :3])


def test_a_stored_fit_is_reduced_only_if_that_does_not_change_its_predictions():
    random = np.random.default_rng(0)
    matrix, target = random.normal(size=(200, 2)), random.normal(size=200)
    continuous, discrete = (make_model(KNeighborsRegressor().fit(rows, target)) for rows in (matrix, matrix.round()))
    assert reduce_model(continuous).reduction_obstacle is None
    assert reduce_model(discrete).estimator is discrete.estimator
    matrix, target = random.normal(size=(3000, 2)), random.normal(size=3000)
    matrix[2] = matrix[1]  # too rare for a sample of rows to reveal
    assert "tied" in reduce_model(make_model(KNeighborsRegressor().fit(matrix, target))).reduction_obstacle


def test_a_large_unscaled_column_does_not_make_distinct_distances_tie():
    random = np.random.default_rng(0)
    matrix, queries = (np.c_[random.integers(3, size=count) * 1e8, random.random(count)] for count in (90, 40))
    regressor = KNeighborsRegressor(weights="distance", algorithm="kd_tree").fit(matrix, random.normal(size=90))
    np.testing.assert_allclose(predict_reduced(regressor, matrix, queries), regressor.predict(queries), atol=1e-6)


@pytest.mark.parametrize("params", [{}, {"weights": "distance"}, {"p": 1}, {"metric": "chebyshev", "n_neighbors": 80}])
def test_without_ties_the_predictions_are_those_of_scikit_learn(params):
    random = np.random.default_rng(0)
    matrix, labels = random.normal(5, 1, (80, 20)), random.integers(3, size=80)
    queries = np.vstack([matrix[:10], random.normal(5, 1, (30, 20))])
    classifier = KNeighborsClassifier(**params).fit(matrix, labels)
    actual = predict_reduced(classifier, matrix, queries)
    np.testing.assert_allclose(actual, classifier.predict_proba(queries), atol=1e-6)
    regressor = KNeighborsRegressor(**params).fit(matrix, matrix[:, 0])
    actual = predict_reduced(regressor, matrix, queries)
    np.testing.assert_allclose(actual, regressor.predict(queries), atol=1e-6)


@pytest.mark.parametrize("neighbor_count", [1, 2, 4])
def test_with_ties_the_prediction_is_the_mean_over_all_row_orders(neighbor_count):
    matrix, target = np.array([[0.0, 0], [1, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]), 2.0 ** np.arange(6)
    queries = np.array([[0.0, 0], [1, 0], [1, 1], [0.5, 0]])
    squares = ((queries[:, None] - matrix) ** 2).sum(axis=2)
    predictions = [
        target[order][np.argsort(squares[:, order], kind="stable")[:, :neighbor_count]].mean(axis=1)
        for order in map(list, permutations(range(6)))
    ]
    actual = predict_reduced(KNeighborsRegressor(neighbor_count).fit(matrix, target), matrix, queries)
    np.testing.assert_allclose(actual, np.mean(predictions, axis=0))


def make_discrete_frame(task, column_count, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(3, size=(400, column_count))).add_prefix("x")
    frame["price"] = 2019 + random.integers(3, size=400) / 10  # equal steps that differ in their last digits
    frame["shop"] = random.choice(["north", "south", "east"], 400)
    signal = frame.x0 + random.normal(size=400)
    return frame.assign(y=signal if task == "regression" else np.array(["a", "b", "c"])[np.digitize(signal, [0, 1])])


@pytest.mark.parametrize(("task", "column_count"), [("regression", 1), ("multiclass", 3), ("regression", 20)])
@pytest.mark.slow
def test_tied_and_duplicate_rows_ship(project, task, column_count):
    models = ["knn", "knn_weighted", {"model": "knn", "name": "manhattan", "params": {"p": 1}}]
    run = project.fit(make_discrete_frame(task, column_count, 0), base_models=models, strategies=[], folds=2)
    for name in ("knn", "knn_weighted", "manhattan"):
        assert_ships(project, run, name, make_discrete_frame(task, column_count, 1))
