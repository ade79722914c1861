"""A form refuses the missing values that its library refuses, and does not predict NaN."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.svm import SVR

from stackrun.learners.reduction import reduce_model
from stackrun.model.fit import Encoder, Model

ESTIMATORS = [Ridge(), SVR(), KNeighborsRegressor(), MLPRegressor(max_iter=1), BaggingRegressor(Ridge(), 2)]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_missing_and_infinite_values_raise_an_error(estimator):
    matrix = np.random.default_rng(0).normal(size=(30, 2))
    model = Model(Encoder([], "float64", False), estimator.fit(matrix, matrix[:, 0]), 0, np.empty(0, int), False)
    reduced = reduce_model(model)
    assert reduced.reduction_obstacle is None
    for rows in (np.array([[1, 2], [0, np.nan]]), np.array([[np.inf, 0]]), sparse.csr_matrix([[0, np.nan]])):
        with pytest.raises(ValueError, match="NaN"):
            reduced.predict_encoded(rows)
