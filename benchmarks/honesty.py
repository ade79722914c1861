"""Simulations that compare the verdict with the true scores, which come from a very large independent sample."""

import argparse
import math
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from stackrun.core.machine import SINGLE_THREAD_ENVIRONMENT

os.environ.update(SINGLE_THREAD_ENVIRONMENT)

import numpy as np
from joblib import Parallel, delayed
from scipy import stats
from sklearn.metrics import make_scorer
from timing import print_row

from stackrun.config.loading import parse_config
from stackrun.core.duplicates import infer_groups
from stackrun.core.task import Dataset, Feature, Rows, Targets, Task
from stackrun.evaluation.outcome import Outcome
from stackrun.evaluation.recommendation import choose_recommendation
from stackrun.evaluation.verdict import Comparison
from stackrun.execution.scheduler import Resources
from stackrun.search.plan import make_plan
from stackrun.workflow.training import train

TEST_ROW_COUNT = 20_000
TREE = {"model": "decision_tree", "params": {"max_depth": 2}}
FOREST = {"model": "extra_trees", "params": {"n_estimators": 10, "min_samples_leaf": 3}}
CLASSIFIERS, REGRESSORS = ["logistic_regression", TREE, "naive_bayes"], ["ridge", TREE]
STRATEGIES = ["cv_stacking", "soft_voting", "nnls"]
ID_LEVELS = (200, 60, 150, 30, 10, 90)
ID_FEATURES = (
    *(Feature(f"number{index}", "number") for index in (0, 1)),
    *(Feature(f"code{index}", "category", levels=ID_LEVELS[index]) for index in (2, 3, 4)),
    Feature("day", "number", part="days"),
)


def compute_step_signal(x: np.ndarray) -> np.ndarray:
    return x[:, 0] + 0.7 * x[:, 1] + 0.7 * x[:, 3] + 3.5 * (np.abs(x[:, 2]) < 0.7) - 1.8


def compute_pinball_loss(actual: np.ndarray, predicted: np.ndarray) -> float:
    return np.maximum(0.8 * (actual - predicted), 0.2 * (predicted - actual)).mean()


PINBALL = make_scorer(compute_pinball_loss, greater_is_better=False)


@dataclass(frozen=True)
class Case:
    rows: int
    signal: Callable[[np.ndarray], np.ndarray]
    metric: str
    models: object
    cut: float | tuple[float, ...] | None = 0  # the target is signal + noise, or how many cuts that passes
    group_size: int = 1
    keys: dict = field(default_factory=dict)
    drift: float = 0  # how far the target's level moves over the training rows, which are then split by time
    tail: float = 0  # the sigma of lognormal noise
    weighted: bool = False
    has_ids: bool = False  # the columns are ids, categories and a date
    copies: int = 1  # each training row occurs this many times
    hides_groups: bool = False  # the groups are given only as a repeated id

    def draw(self, random: np.random.Generator, rows: int, period: tuple[float, float]) -> tuple[Rows, Targets]:
        groups, times = np.arange(rows) // self.group_size, np.linspace(*period, rows)
        shared = random.normal(size=(groups[-1] + 1, 7))[groups]  # a group shares half of each variance
        values = (shared + random.normal(size=(rows, 7))) / 2**0.5
        noise = np.exp(self.tail * values[:, 6]) if self.tail else values[:, 6]
        target, classes = self.signal(values) + noise + self.drift * (times - 0.5), ()
        if self.cut is not None:
            target, classes = np.digitize(target, np.atleast_1d(self.cut)), tuple("abcd"[: np.size(self.cut) + 1])
        columns = random.integers(ID_LEVELS, size=(rows, 6)).astype(float) if self.has_ids else values[:, :6].copy()
        return Rows.from_numbers(columns, ID_FEATURES if self.has_ids else ()), Targets(
            target,
            classes,
            weights=random.lognormal(size=rows) if self.weighted else None,
            groups=groups if self.group_size > 1 else None,
            times=times if self.drift else None,
        )

    def run(self, seed: int, test_row_count: int = TEST_ROW_COUNT, **changes: object) -> Outcome:
        random = np.random.default_rng(seed)
        rows, targets = self.draw(random, self.rows, (0, 1))
        while len(np.unique(targets.values)) < 2:  # a file with one class would be refused
            rows, targets = self.draw(random, self.rows, (0, 1))
        new_rows, new_targets = self.draw(random, test_row_count, (1, 1.2))
        features = tuple(Feature(f"x{index}", "number") for index in range(6))
        features = ID_FEATURES if self.has_ids else features
        keys = {"base_models": self.models, "metric": self.metric, "strategies": STRATEGIES} | self.keys | changes
        config, indices = parse_config({"dataset": {}} | keys), np.tile(np.arange(self.rows), self.copies)
        rows, targets, id_codes = rows[indices], targets[indices], None
        if self.hides_groups:
            targets, id_codes = replace(targets, groups=None), targets.groups
        targets = infer_groups(targets, config.folds, features, rows.get_cells, id_codes)
        dataset = Dataset(Task(rows, features, targets), new_rows, new_targets, np.arange(test_row_count))
        return train(make_plan(config, dataset), Resources(), time.monotonic())


def compute_zero_signal(x: np.ndarray) -> np.ndarray:
    return 0 * x[:, 0]


def compute_linear_signal(x: np.ndarray) -> np.ndarray:
    return x[:, 0] + 0.5 * x[:, 1]


def compute_small_step_signal(x: np.ndarray) -> np.ndarray:
    return 0.6 * x[:, 0] + 0.4 * x[:, 1] + 0.4 * x[:, 3] + 1.6 * (np.abs(x[:, 2]) < 0.7) - 0.8


def compute_product_signal(x: np.ndarray) -> np.ndarray:
    return 3 * x[:, 0] + 4.5 * x[:, 1] * x[:, 2]


def compute_two_column_signal(x: np.ndarray) -> np.ndarray:
    return x[:, 0] + 0.35 * x[:, 1]


def make_single_column_models(model: str) -> list[dict]:
    """One model sees the strong column and the other the weak one, so a stack gains a little."""
    return [{"model": model, "name": name, "preprocess": {"columns": [name]}} for name in ("x0", "x1")]


RANDOM_TREES = [
    {"model": "decision_tree", "name": f"t{i}", "params": {"max_depth": 4, "splitter": "random", "random_state": i}}
    for i in range(20)
]
GRID = {"max_depth": [1, 2, 4, 8], "min_samples_leaf": [1, 10]}
TUNED = [{"model": "decision_tree", "tune": GRID}, "naive_bayes"]
DERIVING = [
    *({"model": name, "preprocess": {"derive": "all"}} for name in ("lightgbm_wide", "logistic_regression")),
    "sparse_linear",
]
GENERATING = [
    {
        "model": "lightgbm_wide",
        "params": {"extra_trees": True, "num_leaves": 10},
        "preprocess": {"derive": "generated"},
    },
    {"model": "logistic_regression", "preprocess": {"derive": "generated"}},
]
NEAREST = {"model": "knn", "params": {"n_neighbors": 1}}
MEMORIZING = ["logistic_regression", NEAREST, {"model": "extra_trees", "params": {"n_estimators": 10}}]
CASES = {
    "noise_copies": Case(200, compute_zero_signal, "accuracy", MEMORIZING, copies=3),
    "copies": Case(200, compute_linear_signal, "accuracy", MEMORIZING, copies=3),
    "noise_repeated_ids": Case(400, compute_zero_signal, "accuracy", MEMORIZING, group_size=10, hides_groups=True),
    "repeated_ids": Case(400, compute_linear_signal, "accuracy", MEMORIZING, group_size=10, hides_groups=True),
    "noise_ids": Case(600, compute_zero_signal, "roc_auc", DERIVING, has_ids=True, keys={"folds": 3}),
    "noise_generated": Case(600, compute_zero_signal, "roc_auc", GENERATING, has_ids=True, keys={"folds": 3}),
    "noise": Case(200, compute_zero_signal, "accuracy", CLASSIFIERS),
    "noise_unequal": Case(400, compute_zero_signal, "roc_auc", CLASSIFIERS, cut=1.3),
    "noise_groups": Case(300, compute_zero_signal, "log_loss", CLASSIFIERS, group_size=10),
    "noise_regression": Case(200, compute_zero_signal, "rmse", REGRESSORS, cut=None),
    "noise_20_models": Case(200, compute_zero_signal, "accuracy", RANDOM_TREES, keys={"strategies": ["soft_voting"]}),
    "noise_tuned": Case(200, compute_zero_signal, "accuracy", TUNED),
    "small": Case(100, compute_linear_signal, "accuracy", CLASSIFIERS),
    "unequal": Case(500, compute_linear_signal, "roc_auc", CLASSIFIERS, cut=2),
    "groups": Case(400, compute_linear_signal, "rmse", REGRESSORS, cut=None, group_size=10),
    "regression": Case(150, compute_linear_signal, "rmse", REGRESSORS, cut=None),
    "noise_drift": Case(600, compute_zero_signal, "roc_auc", CLASSIFIERS[1:], drift=2),
    "drift": Case(600, compute_linear_signal, "roc_auc", CLASSIFIERS[1:], drift=1.5),
    "repeats": Case(
        150, compute_linear_signal, "rmse", REGRESSORS, cut=None, keys={"folds": {"count": 3, "repeats": 3}}
    ),
    "weights": Case(300, compute_linear_signal, "rmse", REGRESSORS, cut=None, weighted=True),
    "four_classes": Case(300, compute_linear_signal, "accuracy", CLASSIFIERS[:2], cut=(-1, 0, 1)),
    "noise_rare": Case(1000, compute_zero_signal, "roc_auc", CLASSIFIERS[::2], cut=2.45),
    "rare": Case(1000, compute_linear_signal, "roc_auc", CLASSIFIERS[::2], cut=3.4),
    "noise_heavy_tails": Case(400, compute_zero_signal, "rmse", REGRESSORS, cut=None, tail=1.5),
    "heavy_tails": Case(400, lambda x: 10 * compute_linear_signal(x), "rmse", REGRESSORS, cut=None, tail=1.5),
    "noise_f1": Case(200, compute_zero_signal, "f1", CLASSIFIERS[1:], cut=0.5),
    "f1": Case(300, compute_linear_signal, "f1", CLASSIFIERS[:2], cut=1),
    "noise_mae": Case(200, compute_zero_signal, "mae", REGRESSORS, cut=None, tail=1),
    "mae": Case(200, compute_linear_signal, "mae", REGRESSORS, cut=None),
    "scorer": Case(200, lambda x: 2 * compute_linear_signal(x), "honesty.PINBALL", REGRESSORS, cut=None),
    "modest": Case(300, compute_two_column_signal, "rmse", make_single_column_models("ridge"), cut=None),
    "modest_auc": Case(600, compute_two_column_signal, "roc_auc", make_single_column_models("naive_bayes")),
    "modest_step": Case(300, compute_small_step_signal, "rmse", REGRESSORS, cut=None),
    "complementary": Case(400, compute_step_signal, "rmse", REGRESSORS, cut=None),
    "complementary_classes": Case(600, compute_step_signal, "log_loss", CLASSIFIERS[:2]),
}
AUTO = Case(100, compute_zero_signal, "accuracy", "auto", keys={"strategies": None, "folds": 3})
SEEDED = Case(300, compute_linear_signal, "accuracy", [FOREST, "naive_bayes"], keys={"strategies": ["soft_voting"]})
BY_TREE = {"strategy": "cv_stacking", "name": "flexible", "meta_model": "decision_tree"}
FLEXIBLE = Case(
    200,
    compute_linear_signal,
    "accuracy",
    ["naive_bayes", TREE, NEAREST],
    keys={"strategies": ["cv_stacking", BY_TREE]},
)
RARE_CLASS_MODELS = ["lightgbm_coarse", {"model": "extra_trees", "params": {"n_estimators": 30}}, "logistic_regression"]
COSTS = {"costs": {"b": {"a": 100}, "a": {"b": 1}}}
RECOMMENDATION_CASES = {  # about 2% and 10% of the rows are positive
    f"recommended_{metric}_{row_count}": Case(
        row_count, compute_product_signal, metric, RARE_CLASS_MODELS, cut=cut, keys={"strategies": None} | keys
    )
    for metric, keys in (("cost", COSTS), ("f1", {}))
    for row_count, cut in ((600, 12), (1000, 6.7), (4000, 12))
}


def compute_true_score(outcome: Outcome, name: str) -> float:
    return outcome.plan.metric(outcome.plan.dataset.test_targets, outcome.results[name].new_predictions)


def run_verdict_trial(case: Case, seed: int, test_row_count: int = TEST_ROW_COUNT) -> dict[str, float]:
    outcome = case.run(seed, test_row_count)
    comparison, metric, folds = Comparison(outcome), outcome.plan.metric, outcome.plan.folds
    verdict = comparison.build_verdict(None)
    true_scores = {result.name: compute_true_score(outcome, result.name) for result in comparison.ranked}
    true_gain = metric.sign * (true_scores[verdict["strategy"]] - true_scores[verdict["baseline"]])
    intervals = {
        name: comparison.interval_estimator.compute_interval(
            metric, comparison.signed_scores[name].apply_sign(metric.sign)
        )
        for name in true_scores
    }
    strategy, single, targets = (
        comparison.best_strategy.out_of_fold,
        comparison.best_model.out_of_fold,
        outcome.cross_fitter.targets,
    )
    gains = [
        metric.sign * (metric(targets[indices], strategy[indices]) - metric(targets[indices], single[indices]))
        for indices in folds.positions
    ]
    gains = [gain for gain in gains[int(folds.is_forward) :] if not np.isnan(gain)]
    # The method that ours is set against: Nadeau and Bengio's corrected t over folds.
    half_width = (
        stats.t.ppf(0.975, len(gains) - 1)
        * np.std(gains, ddof=1)
        * (1 / max(len(gains), 1) + 1 / (folds.count - 1)) ** 0.5
    )
    is_better = verdict["outcome"] == "better"
    return {
        "signal": verdict["beats_constant"],
        "better": is_better,
        "false better": is_better and (true_gain <= 0 or case.signal is compute_zero_signal),
        "better by t": np.mean(gains) > half_width,
        "scores covered": np.mean([low <= true_scores[name] <= high for name, (low, high) in intervals.items()]),
        "gain covered": verdict["interval"][0] - 1e-9 <= true_gain <= verdict["interval"][1] + 1e-9,
        "covered by t": abs(np.mean(gains) - true_gain) <= half_width + 1e-9,
        "cv score": np.mean([metric.sign * comparison.signed_scores[name].value for name in true_scores]),
        "true gain": true_gain / abs(true_scores[verdict["baseline"]]),
        "winner's optimism": comparison.signed_scores[comparison.best.name].value
        - metric.sign * true_scores[comparison.best.name],
        "corrected": metric.sign * (comparison.estimate_expected_score() - true_scores[comparison.best.name]),
    }


def run_recommendation_trial(case: Case, seed: int) -> dict[str, float]:
    """Compare the error of `recommended` on new rows with that of `best`. The error is the cost, or 1 - F1."""
    comparison = Comparison(outcome := case.run(seed))
    metric, recommended = outcome.plan.metric, choose_recommendation(comparison, {})
    perfect = metric.compute_perfect_signed_score(outcome.plan.dataset.test_targets)
    error, best_error = (
        perfect - metric.sign * compute_true_score(outcome, result.name) for result in (recommended, comparison.best)
    )
    return {
        "differs from best": recommended is not comparison.best,
        "error ratio": error / best_error,
        "over 1.2": error > 1.2 * best_error,
    }


def run_gate_trial(seed: int) -> dict[str, float]:
    reseeded = [FOREST | {"params": FOREST["params"] | {"random_state": 1 + seed}}]
    old, new = (Comparison(SEEDED.run(seed, 10, base_models=models, strategies=[])) for models in ([FOREST], reseeded))
    gain, estimator = new.signed_scores[new.best.name] - old.signed_scores[old.best.name], new.interval_estimator
    return {"gate fails": gain.value + estimator.compute_multiplier(gain, estimator.overlap) * gain.norm < 0}


def run_nested_trial(seed: int) -> dict[str, float]:
    default, nested = (Comparison(FLEXIBLE.run(seed, 10, evaluation=variant)) for variant in ("cross_fit", "nested"))
    figures = {
        f"{name}: default - nested": default.signed_scores[name].value - nested.signed_scores[name].value
        for name in ("cv_stacking", "flexible")
    }
    return figures | {
        f"better, {name}": variant.build_verdict(None)["outcome"] == "better"
        for name, variant in (("default", default), ("nested", nested))
    }


def run_without_warnings(trial: Callable[[int], dict[str, float]], seed: int) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        return trial(seed)


def main() -> None:
    trials = {name: (lambda seed, case=case: run_verdict_trial(case, seed)) for name, case in CASES.items()}
    trials |= {
        name: partial(run_verdict_trial, CASES[name], test_row_count=2000) for name in ("noise_ids", "noise_generated")
    }
    trials |= {
        "gate": run_gate_trial,
        "nested": run_nested_trial,
        "noise_auto": lambda seed: run_verdict_trial(AUTO, seed, 2000),
    }
    trials |= {name: partial(run_recommendation_trial, case) for name, case in RECOMMENDATION_CASES.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(trials))
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000, help="the method was chosen on seeds 0 to 199")
    parser.add_argument("--jobs", type=int, default=-1)
    options, titles = parser.parse_args(), None
    for name in options.cases or trials:
        seeds = range(options.first_seed, options.first_seed + options.repeats)
        results = Parallel(options.jobs)(delayed(run_without_warnings)(trials[name], seed) for seed in seeds)
        if titles != (titles := list(results[0])):
            print_row("case", *titles)
        print_row(name, *(round(math.fsum(result[title] for result in results) / len(results), 4) for title in titles))


if __name__ == "__main__":
    main()
