"""The models and presets that a config can name."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Style = Literal["none", "frame", "native", "tree", "linear", "scaled", "spline", "smooth", "sparse"]


@dataclass(frozen=True)
class ModelEntry:
    classifier: str | None
    regressor: str | None
    style: Style  # the encoding that `preprocess: auto` selects
    cost: float  # rough seconds for 10,000 rows x 20 columns; orders fits until one is timed
    params: dict[str, Any] = field(default_factory=dict)
    growth: float = 1.0  # time grows as rows ** growth
    rounds: int = 100  # the trees or rounds that `cost` is for, unless `params` sets them
    per_class: bool = False  # fits one model for each class
    about: str = ""  # set for presets, which differ from the library's defaults
    early_stopping: int = 0
    refit: bool = False
    scaler: str = "auto"
    pairs: bool = False  # adds ratios, sums and differences of numbers
    derive: tuple[str, ...] = ()  # the kinds of derived feature that it always gets

    def get_class_path(self, regression: bool) -> str | None:
        return self.regressor if regression else self.classifier


def _make_class_paths(stem: str) -> tuple[str, str]:
    return f"{stem}Classifier", f"{stem}Regressor"


_LIGHTGBM = _make_class_paths("lightgbm.LGBM")
_XGBOOST = _make_class_paths("xgboost.XGB")
_FOREST = _make_class_paths("sklearn.ensemble.RandomForest")
_EXTRA_TREES = _make_class_paths("sklearn.ensemble.ExtraTrees")
_NEIGHBORS = _make_class_paths("sklearn.neighbors.KNeighbors")
_SVM = ("sklearn.svm.SVC", "sklearn.svm.SVR")
_NET = _make_class_paths("stackrun.learners.net.estimators.Net")
_GAUSSIAN_PROCESS = _make_class_paths("stackrun.learners.gaussian_process.estimators.GaussianProcess")
_LINEAR = "sklearn.linear_model."

MODELS: dict[str, ModelEntry] = {
    "knn": ModelEntry(*_NEIGHBORS, "scaled", 0.06, growth=2),
    "decision_tree": ModelEntry(*_make_class_paths("sklearn.tree.DecisionTree"), "tree", 0.2),
    "random_forest": ModelEntry(*_FOREST, "tree", 3, growth=1.2),
    "extra_trees": ModelEntry(*_EXTRA_TREES, "tree", 0.7, growth=1.2),
    "adaboost": ModelEntry(*_make_class_paths("sklearn.ensemble.AdaBoost"), "tree", 1),
    "bagging": ModelEntry(*_make_class_paths("sklearn.ensemble.Bagging"), "tree", 1.3, growth=1.2),
    "gradient_boosting": ModelEntry(*_make_class_paths("sklearn.ensemble.GradientBoosting"), "tree", 4, per_class=True),
    "hist_gradient_boosting": ModelEntry(
        *_make_class_paths("sklearn.ensemble.HistGradientBoosting"), "native", 0.3, per_class=True
    ),
    "svm": ModelEntry(*_SVM, "scaled", 1.5, growth=2),
    "xgboost": ModelEntry(*_XGBOOST, "native", 0.2, per_class=True),
    "lightgbm": ModelEntry(*_LIGHTGBM, "native", 0.25, per_class=True),
    "catboost": ModelEntry(
        *_make_class_paths("catboost.CatBoost"), "native", 8, growth=0.7, rounds=1000, per_class=True
    ),
    "logistic_regression": ModelEntry(_LINEAR + "LogisticRegression", None, "linear", 0.02, per_class=True),
    "logistic_regression_cv": ModelEntry(_LINEAR + "LogisticRegressionCV", None, "linear", 0.3, per_class=True),
    "ridge": ModelEntry(_LINEAR + "RidgeClassifier", _LINEAR + "Ridge", "linear", 0.01),
    "linear_regression": ModelEntry(None, _LINEAR + "LinearRegression", "linear", 0.01),
    "lasso": ModelEntry(None, _LINEAR + "Lasso", "linear", 0.02),
    "elastic_net": ModelEntry(None, _LINEAR + "ElasticNet", "linear", 0.02),
    "tabicl": ModelEntry(*_make_class_paths("tabicl.TabICL"), "native", 300, growth=1.5, refit=True),
    "naive_bayes": ModelEntry("sklearn.naive_bayes.GaussianNB", None, "scaled", 0.01),
    "mlp": ModelEntry(*_make_class_paths("sklearn.neural_network.MLP"), "scaled", 3),
    "gaussian_process": ModelEntry(*_GAUSSIAN_PROCESS, "scaled", 3, growth=0.8, refit=True),
}


def _make_booster_preset(paths: tuple[str, str], cost: float, about: str, **params: Any) -> ModelEntry:
    params = {"n_estimators": 3000, **params}
    return ModelEntry(*paths, "native", cost, params, growth=0.8, per_class=True, about=about, early_stopping=40)


def _make_forest_preset(paths: tuple[str, str], cost: float, about: str, **params: Any) -> ModelEntry:
    return ModelEntry(*paths, "tree", cost, params, growth=1.1, about=about, refit=True)


def _make_net_preset(cost: float, about: str, **params: Any) -> ModelEntry:
    scaler = "quantile" if params.get("frequencies") else "auto"
    return ModelEntry(*_NET, "smooth", cost, params, growth=0.8, about=about, early_stopping=1, scaler=scaler)


_SMALL_CATEGORIES = {"min_data_per_group": 20, "cat_smooth": 20, "max_cat_to_onehot": 8}

# fmt: off
MODELS |= {
    "lightgbm_quick": _make_booster_preset(
        _LIGHTGBM, 0.3, "lightgbm, stopped early",
        learning_rate=0.1, colsample_bytree=0.7, subsample=0.9, reg_lambda=1, **_SMALL_CATEGORIES),
    "lightgbm_coarse": ModelEntry(*_LIGHTGBM, "native", 0.06,
        {"n_estimators": 30, "learning_rate": 0.3, "max_bin": 63, "colsample_bytree": 0.7},
        growth=0.85, per_class=True, about="30 rough trees, for a large table and little time"),
    "lightgbm_shallow": _make_booster_preset(
        _LIGHTGBM, 0.5, "lightgbm with small trees",
        learning_rate=0.05, num_leaves=6, min_child_samples=8, colsample_bytree=0.4, subsample=0.7,
        reg_lambda=1, **_SMALL_CATEGORIES),
    "lightgbm_random": _make_booster_preset(
        _LIGHTGBM, 0.8, "lightgbm with random split points",
        learning_rate=0.05, extra_trees=True, num_leaves=48, min_child_samples=5, colsample_bytree=0.7,
        reg_lambda=1, **_SMALL_CATEGORIES),
    "lightgbm_deep": _make_booster_preset(
        _LIGHTGBM, 1.4, "lightgbm with large trees, learning slowly",
        learning_rate=0.025, num_leaves=100, min_child_samples=10, colsample_bytree=0.55, subsample=0.8,
        reg_lambda=2, max_bin=511, **_SMALL_CATEGORIES),
    "lightgbm_pairs": replace(_make_booster_preset(
        _LIGHTGBM, 0.7, "lightgbm with ratios, sums and differences of pairs of numbers",
        learning_rate=0.04, min_child_samples=15, colsample_bytree=0.3, subsample=0.8,
        reg_lambda=2, **_SMALL_CATEGORIES), pairs=True),
    "lightgbm_wide": _make_booster_preset(
        _LIGHTGBM, 0.3, "lightgbm with modest trees on few columns each, for derived features",
        learning_rate=0.06, num_leaves=16, colsample_bytree=0.4, subsample=0.9, reg_lambda=1, **_SMALL_CATEGORIES),
    "lightgbm_steady": replace(_make_booster_preset(
        _LIGHTGBM, 0.3, "200 rounds of lightgbm that never stop early, for forecasts",
        n_estimators=200, learning_rate=0.07, colsample_bytree=0.6, subsample=0.8, reg_lambda=1,
        **_SMALL_CATEGORIES), early_stopping=0),
    "xgboost_slow": _make_booster_preset(
        _XGBOOST, 1.2, "xgboost, learning slowly",
        learning_rate=0.03, max_depth=7, colsample_bynode=0.5, subsample=0.7, max_cat_to_onehot=16),
    "extra_trees_full": _make_forest_preset(_EXTRA_TREES, 1.8, "200 fully grown extra trees",
        n_estimators=200, max_features=0.33),
    "random_forest_smooth": _make_forest_preset(_FOREST, 4, "200 trees with leaves of 3 rows or more",
        n_estimators=200, max_features=0.33, min_samples_leaf=3),
    "knn_weighted": ModelEntry(*_NEIGHBORS, "scaled", 0.1, {"n_neighbors": 10, "weights": "distance"},
        growth=2, about="10 neighbours, weighted by distance", refit=True),
    "svm_tight": ModelEntry(*_SVM, "scaled", 2, {"C": 3.0},
        growth=2, about="an RBF machine with less regularisation", refit=True),
    "spline_linear": ModelEntry(_LINEAR + "LogisticRegression", _LINEAR + "Ridge", "spline", 0.1,
        {"max_iter": 300, "tol": 1e-3}, per_class=True, about="a linear model on splines of each number"),
    "sparse_linear": ModelEntry(_LINEAR + "LogisticRegression", _LINEAR + "Ridge", "sparse", 0.15,
        {"max_iter": 300, "tol": 1e-3}, per_class=True, derive=("crosses", "calendar", "shape"),
        about="a linear model on every level, pair of levels and n-gram"),
    "net": _make_net_preset(0.5, "a small, strongly regularised neural net"),
    "net_periodic": _make_net_preset(1.2, "a net with periodic embeddings of the numbers",
        steps=2000, frequencies=8, weight_decay=0.3, dropout=0.15),
    "net_wide": _make_net_preset(5, "a larger net, trained longer",
        steps=4000, layers=[256, 256], weight_decay=0.15, dropout=0.15),
    "net_periodic_wide": _make_net_preset(9, "a larger periodic net, trained longer",
        steps=6000, layers=[256, 256], frequencies=16, wave_scale=5, weight_decay=0.3, dropout=0.15),
}
# fmt: on
