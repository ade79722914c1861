"""Reduce scikit-learn's fitted estimators to forms.

The SVMs' resolved `gamma` and the neighbors' training rows are private attributes. If a release changes them,
`reduce_model` keeps the library's object.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stackrun.learners.adapter import describe_class, get_class_key
from stackrun.learners.sklearn.tree_reduction import TREE_REDUCERS
from stackrun.model.constant import Constant
from stackrun.model.fit import Model
from stackrun.model.form import Form
from stackrun.model.kernel import KernelClassifier, KernelMachine
from stackrun.model.linear import LinearModel
from stackrun.model.member_ensemble import EnsembleMember, MemberEnsemble
from stackrun.model.naive_bayes import NaiveBayes
from stackrun.model.neighbors import NearestNeighbors
from stackrun.model.network import Network

_LINEAR_CLASSES = (
    "LinearRegression Ridge RidgeCV RidgeClassifierCV Lasso ElasticNet LinearSVC LogisticRegression "
    "LogisticRegressionCV"
)
_MINKOWSKI_POWERS = {
    **dict.fromkeys(("manhattan", "cityblock", "l1"), 1),
    **dict.fromkeys(("euclidean", "l2"), 2),
    **dict.fromkeys(("chebyshev", "infinity"), np.inf),
}


def reduce_estimator(model: Model) -> Form | str:
    key = get_class_key(model.estimator)
    if key in ("sklearn.Bagging", "sklearn.AdaBoost") and get_class_key(model.estimator.estimator_) in _MEMBER_REDUCERS:
        return _reduce_member_ensemble(model)
    reducer = _REDUCERS.get(key)
    return reducer(model) if reducer else describe_class(model.estimator)


def _reduce_linear_model(model: Model) -> Form:
    estimator = model.estimator
    weights, intercept = np.atleast_2d(estimator.coef_).T.copy(), np.array(estimator.intercept_, float, ndmin=1)
    return LinearModel(weights, intercept, "softmax" if model.class_count else "identity")


def _reduce_perceptron(model: Model) -> Form:
    estimator = model.estimator
    layers = list(zip(estimator.coefs_, estimator.intercepts_, strict=True))
    return Network(layers, estimator.activation, "softmax" if model.class_count else estimator.out_activation_)


def _reduce_svm(model: Model) -> Form | str:
    svm, is_multiclass = model.estimator, len(model.seen_classes) > 2
    if hasattr(svm, "predict_proba"):
        return "an SVC with probability"
    if is_multiclass and svm.break_ties:
        return "an SVC with break_ties"
    if svm.kernel not in ("linear", "rbf", "poly", "sigmoid"):
        return "a custom or precomputed kernel"
    if not isinstance(points := svm.support_vectors_, np.ndarray):
        return "a support vector machine on a sparse matrix"
    coefficients = svm.dual_coef_.T.copy()
    # An SVR has no support vectors if all targets are within epsilon of its intercept.
    if not len(points) or (svm.kernel == "linear" and not is_multiclass):
        return LinearModel(points.T @ coefficients, svm.intercept_, "softmax" if model.class_count else "identity")
    kernel = ("poly", 1.0) if svm.kernel == "linear" else (svm.kernel, float(svm._gamma), svm.coef0, svm.degree)
    machine = KernelMachine(points, coefficients, svm.intercept_, *kernel)
    return KernelClassifier(machine, svm.n_support_) if model.class_count else machine


def _reduce_neighbors(model: Model) -> Form | str:
    estimator = model.estimator
    metric, params = estimator.effective_metric_, estimator.effective_metric_params_
    power = params["p"] if metric == "minkowski" else _MINKOWSKI_POWERS.get(metric)
    if power is None or params.get("w") is not None or callable(estimator.weights):
        return f"nearest neighbors with the metric {estimator.metric!r} and the weights {estimator.weights!r}"
    if not isinstance(estimator._fit_X, np.ndarray):
        return "nearest neighbors on a sparse matrix"
    target = estimator._y[:, None]
    outputs = target == np.arange(len(estimator.classes_)) if model.class_count else target
    settings = int(estimator.n_neighbors), float(power), estimator.weights == "distance"
    return NearestNeighbors.from_rows(estimator._fit_X, outputs, *settings)


def _reduce_naive_bayes(model: Model) -> Form:
    estimator = model.estimator
    with np.errstate(divide="ignore"):  # a class may have no weight
        log_priors = np.log(estimator.class_prior_.astype(float))
    return NaiveBayes(estimator.theta_.astype(float), estimator.var_.astype(float), log_priors)


def _reduce_dummy(model: Model) -> Form | str:
    estimator = model.estimator
    if estimator.strategy in ("stratified", "uniform"):
        return f"a DummyClassifier with the strategy {estimator.strategy!r}"
    predict = estimator.predict_proba if model.class_count else estimator.predict
    return Constant(np.ravel(predict(np.zeros((1, estimator.n_features_in_)))).astype(float))


def _reduce_member_ensemble(model: Model) -> Form | str:
    ensemble, members, class_count = model.estimator, [], len(model.seen_classes)
    is_bagging = hasattr(ensemble, "estimators_features_")
    for index, estimator in enumerate(ensemble.estimators_):
        classes = estimator.classes_.astype(int) if class_count else np.empty(0, int)
        form = _MEMBER_REDUCERS[get_class_key(estimator)](replace(model, estimator=estimator, seen_classes=classes))
        if isinstance(form, str):
            return form
        all_columns = np.arange(ensemble.n_features_in_)
        columns = ensemble.estimators_features_[index] if is_bagging else all_columns
        columns = None if np.array_equal(columns, all_columns) else columns
        votes = not (is_bagging and hasattr(estimator, "predict_proba"))
        members.append(EnsembleMember(form, columns, classes if class_count else None, votes))
    if is_bagging:
        return MemberEnsemble(members, np.ones(len(members)), "mean", class_count)
    weights = ensemble.estimator_weights_[: len(members)]
    if not class_count:
        return MemberEnsemble(members, weights, "median", 0)
    # SAMME counts a vote as 1 for its class and -1 / (classes - 1) for each other, and divides by classes - 1.
    return MemberEnsemble(
        members, weights / weights.sum() * class_count / (class_count - 1) ** 2, "softmax", class_count
    )


# By `get_class_key`. Neighbors are not reduced as members, because their ties could not be excluded from the check.
_MEMBER_REDUCERS: dict[str, Callable[[Model], Form | str]] = {
    **{f"sklearn.{name}": _reduce_linear_model for name in _LINEAR_CLASSES.split()},
    **{f"sklearn.{name}": _reduce_svm for name in ("SVC", "NuSVC", "SVR", "NuSVR")},
    "sklearn.MLP": _reduce_perceptron,
    "sklearn.GaussianNB": _reduce_naive_bayes,
    "sklearn.Dummy": _reduce_dummy,
}
_REDUCERS = _MEMBER_REDUCERS | {"sklearn.KNeighbors": _reduce_neighbors} | TREE_REDUCERS
