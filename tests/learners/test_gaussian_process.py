"""The Gaussian process agrees with scikit-learn's, with numerical gradients and with brute-force refits."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn import gaussian_process as reference
from sklearn.metrics import log_loss

from stackrun.learners.gaussian_process.basis import MAX_COLUMNS, fit_basis
from stackrun.learners.gaussian_process.covariance import Covariance
from stackrun.learners.gaussian_process.estimators import GaussianProcessClassifier, GaussianProcessRegressor
from stackrun.learners.gaussian_process.hyperparameters import Parametrization
from stackrun.learners.gaussian_process.objectives import LeaveOneOutObjective, compute_likelihood_gradient
from stackrun.learners.gaussian_process.posterior import Posterior
from stackrun.model.gaussian_process import RampBasis

QUICK = {"steps": 30, "batch_size": 48, "random_state": 0}
IDENTITY = RampBasis(np.arange(3), np.full(3, -np.inf), np.full(3, np.inf), np.zeros(3), np.ones(3))
LENGTH_SCALES = np.array([[0.7, 2.0, 5.0], [3.0, 0.5, 1.0]])
COVARIANCE = Covariance(np.full(3, 0.5), [np.diag(1 / row) for row in LENGTH_SCALES], np.array([1.5, 0.3]), 0.1)


def make_rows(row_count, seed=0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(row_count, 3))
    return inputs, np.sin(2 * inputs[:, 0]) + inputs[:, 1] * inputs[:, 0] / 2, random.uniform(0.3, 3, row_count)


def predict_mean(posterior, inputs):
    return posterior.make_form(np.zeros(1), 1).compute_outputs(inputs)[0][:, 0]


def test_exact_posterior_equals_scikit_learn():
    (inputs, target, weights), new_inputs = make_rows(80), make_rows(30, 1)[0]
    kernels = reference.kernels
    kernel = 1.5 * kernels.Matern(5**0.5 * LENGTH_SCALES[0], nu=2.5) + 0.3 * kernels.Matern(LENGTH_SCALES[1], nu=0.5)
    oracle = reference.GaussianProcessRegressor(
        kernel + 0.25 * kernels.DotProduct(0), alpha=0.1 / weights, optimizer=None
    )
    with np.errstate(divide="ignore"):
        expected = oracle.fit(inputs, target).predict(new_inputs)
    actual = predict_mean(Posterior(IDENTITY, COVARIANCE, inputs, target[:, None], weights, 80), new_inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-3)  # `LAPLACE_OFFSET` lowers the diagonal by 0.1%


def test_inducing_points_are_exact_if_they_include_every_distinct_row():
    (inputs, target, weights), new_inputs = make_rows(40), make_rows(30, 1)[0]
    rows = np.tile(inputs, (30, 1)), np.tile(target, 30)[:, None], np.tile(weights, 30) / 30
    expected = predict_mean(Posterior(IDENTITY, COVARIANCE, inputs, target[:, None], weights, 40), new_inputs)
    np.testing.assert_allclose(
        predict_mean(Posterior(IDENTITY, COVARIANCE, *rows, 50), new_inputs), expected, atol=1e-4
    )


@pytest.mark.parametrize("point_count", [40, 15])
def test_leave_one_out_equals_a_refit_without_the_row(point_count):
    inputs, target, weights = make_rows(40)
    rows = inputs, target[:, None], weights
    _, actual = Posterior(IDENTITY, COVARIANCE, *rows, point_count).predict_leave_one_out()
    for index in (20, 39):
        posterior = Posterior(IDENTITY, COVARIANCE, *(np.delete(array, index, 0) for array in rows), point_count)
        assert actual[index] == pytest.approx(predict_mean(posterior, inputs[[index]]), abs=1e-5)


@pytest.mark.parametrize("column_count", [3, 70])
@pytest.mark.parametrize("is_likelihood", [True, False])
def test_gradients_equal_finite_differences(column_count, is_likelihood):
    random = np.random.default_rng(column_count)
    inputs, targets = random.normal(size=(25, column_count)), random.normal(size=(25, 2))
    inputs[:, 2:], weights = inputs[:, 2:] > 0, random.uniform(0.3, 3, 25)
    basis = fit_basis(inputs, targets)
    ramps = basis.transform(inputs)
    model = Parametrization(basis, ramps)
    initial = model.make_initial_parameters()
    parameters = {name: random.normal(0, 0.3, values.shape) for name, values in initial.items()}

    def compute_loss(changes):
        covariance = model.make_covariance(parameters | changes)
        matrix = covariance.compute_matrix(ramps, ramps) + np.diag(covariance.noise_variance / weights)
        if is_likelihood:
            return -multivariate_normal(cov=matrix).logpdf(targets.T).mean()
        masks = ~np.eye(25, dtype=bool)
        means = [
            row[mask] @ np.linalg.solve(matrix[mask][:, mask], targets[mask])
            for row, mask in zip(matrix, masks, strict=True)
        ]
        return 0.3 * 25 / 2 * np.log(weights @ ((targets - means) ** 2).mean(axis=1))

    objective = compute_likelihood_gradient if is_likelihood else LeaveOneOutObjective()
    gradients = model.compute_gradients(parameters, ramps, targets, weights, objective)
    for name, values in parameters.items():
        step = 1e-4 * random.normal(size=values.shape)
        expected = (compute_loss({name: values + step}) - compute_loss({name: values - step})) / 2
        assert np.vdot(gradients[name], step) == pytest.approx(expected, rel=1e-4), name


@pytest.mark.parametrize("max_points", [4000, 200])
def test_a_smooth_function_is_learned_among_irrelevant_columns(max_points):
    (inputs, target, _), noise = make_rows(500), np.random.default_rng(1).normal(size=(500, 4))
    inputs = np.hstack([inputs, noise])
    model = GaussianProcessRegressor(**QUICK, max_points=max_points).fit(inputs[:300], 1000 + 50 * target[:300])
    assert model.score(inputs[300:], 1000 + 50 * target[300:]) > 0.95
    assert len(model.form_.machines[0].points) == (300 if max_points > 300 else 100)


@pytest.mark.parametrize("signal", [0, 3])
def test_probabilities_are_near_the_true_ones(signal):
    inputs, target, _ = make_rows(900)
    expected = 1 / (1 + np.exp(1 - signal * target))
    labels = np.random.default_rng(1).random(900) < expected
    actual = GaussianProcessClassifier(**QUICK).fit(inputs[:400], labels[:400]).predict_proba(inputs[400:])
    assert log_loss(labels[400:], actual) < log_loss(labels[400:], expected[400:]) + 0.05


def test_rows_with_no_weight_change_nothing_and_light_rows_little():
    inputs, target, weights = make_rows(120)
    expected = GaussianProcessRegressor(**QUICK).fit(inputs[:80], target[:80], weights[:80]).predict(inputs[:80])
    target[80:] += 5
    for weight, tolerance in ((0, 1e-9), (1e-8, 0.2)):
        weights[80:] = weight
        actual = GaussianProcessRegressor(**QUICK).fit(inputs, target, weights).predict(inputs[:80])
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize(("max_points", "objective"), [(4000, "likelihood"), (20, "leave_one_out")])
@pytest.mark.parametrize("case", ["constant inputs", "constant target", "duplicates", "one row", "outlier", "wide"])
@pytest.mark.filterwarnings("error")
def test_degenerate_tables_give_finite_predictions(case, max_points, objective):
    inputs, target, _ = make_rows(60)
    inputs, target = {
        "constant inputs": (0 * inputs, target),
        "constant target": (inputs, 0 * target + 3),
        "duplicates": (np.tile(inputs[:3], (20, 1)), np.tile(target[:3], 20)),
        "one row": (inputs[:1], target[:1]),
        "outlier": (np.vstack([inputs[1:], np.full(3, 1e12)]), target),
        "wide": (np.tile(inputs > 0, MAX_COLUMNS // 2).astype(float), target),
    }[case]
    params = QUICK | {"steps": 2 if case == "wide" else 20, "batch_size": 16, "max_points": max_points}
    predictions = (
        GaussianProcessRegressor(objective, **params).fit(inputs, target).predict(np.vstack([inputs, inputs + 1e20]))
    )
    assert (np.abs(predictions - target.mean()) <= 3 * np.ptp(target) + 1e-9).all()


@pytest.mark.parametrize("params", [{"steps": 0}, {"batch_size": 1.5}, {"max_points": 10**6}, {"objective": "mse"}])
def test_invalid_parameters_are_named(params):
    with pytest.raises(ValueError, match=f"'{next(iter(params))}' must be"):
        GaussianProcessRegressor(**params).fit(*make_rows(10))
