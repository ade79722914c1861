import functools

import numpy as np
import pytest
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import RepeatedStratifiedKFold, train_test_split
from support import FOREST, get_results, make_table, read_stored_values

from stackrun.config.specs import DatasetSpec, FoldsSpec
from stackrun.core.folds import make_folds, make_inner_splits, split_off_test
from stackrun.core.task import Targets
from stackrun.features import training
from stackrun.learners import fitting


def make_random_targets(seed, **level_counts):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(60, 300))
    extras = {name: (rng.random(row_count) ** 2 * count).astype(int) for name, count in level_counts.items()}
    return Targets(rng.integers(3, size=row_count), ("a", "b", "c"), **extras)


def make_all_splits(targets, seed):
    return [
        split_off_test(DatasetSpec(), targets, seed),
        *make_folds(FoldsSpec(count=2 + seed % 4), targets, seed).splits,
    ]


@pytest.mark.parametrize("seed", range(25))
def test_no_group_is_on_both_sides_of_any_split(seed):
    targets = make_random_targets(seed, groups=8 + seed)
    for train, valid in make_all_splits(targets, seed) + make_inner_splits(targets, 5, seed):
        assert sorted([*train, *valid]) == list(range(len(targets)))
        assert len(valid)
        assert not set(targets.groups[train]) & set(targets.groups[valid])


@pytest.mark.parametrize("seed", range(25))
def test_every_split_by_time_scores_the_strict_future(seed):
    targets = make_random_targets(seed, times=8 + seed, **({"groups": 400} if seed % 2 else {}))
    for train, valid in make_all_splits(targets, seed):
        assert targets.times[train].max() < targets.times[valid].min()
        assert targets.groups is None or not set(targets.groups[train]) & set(targets.groups[valid])


def test_splits_are_scikit_learns():
    targets = make_random_targets(0)
    expected = train_test_split(np.arange(len(targets)), test_size=0.2, random_state=4, stratify=targets.values)
    np.testing.assert_equal(list(split_off_test(DatasetSpec(), targets, 4)), expected)
    repeated = RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=4).split(targets.values, targets.values)
    np.testing.assert_equal(list(make_folds(FoldsSpec(count=3, repeats=2), targets, 4).splits), list(repeated))


def test_a_combiner_learns_only_from_other_folds_of_the_same_repeat():
    folds = make_folds(FoldsSpec(count=3, repeats=2), make_random_targets(0), 0)
    for split in range(6):
        training_rows = folds.rows[folds.find_positions(folds.get_training_folds(split))]
        assert sorted(training_rows) == sorted(folds.splits[split][0])


def test_groups_prevent_leakage_in_inner_splits_too(project, monkeypatch):
    rng, received_groups = np.random.default_rng(0), []
    person = np.repeat(np.arange(40), 8)
    data = make_table("regression", 320).assign(
        patient=person, x0=rng.normal(size=40)[person], y=rng.normal(size=40)[person]
    )
    data["shop"] = rng.choice([f"shop {i}" for i in range(15)], 320)
    ungrouped = project.try_fit(data, base_models=[FOREST])
    assert "dataset.group: patient" in ungrouped.err
    for module in (fitting, training):
        monkeypatch.setattr(
            module,
            "make_inner_splits",
            lambda targets, *args: received_groups.append(targets.groups) or make_inner_splits(targets, *args),
        )
    grouped = project.fit(data, {"group": "patient"}, base_models=[FOREST, "lightgbm_quick"])
    assert (
        get_results(grouped)["rf"]["cv"]["r2"]
        < 0.1
        < 0.5
        < max(row["cv"]["r2"] for row in ungrouped.parse_json()["results"])
    )
    assert received_groups
    assert all(groups is not None for groups in received_groups)


def test_the_histogram_booster_stops_on_whole_groups(project, monkeypatch):
    group_sets, original_fit = [], HistGradientBoostingClassifier.fit

    @functools.wraps(original_fit)
    def record_fit(self, X, y, **options):
        group_sets.append((set(X[:, 0]), set(options["X_val"][:, 0])))
        return original_fit(self, X, y, **options)

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", record_fit)
    data = make_table().assign(x0=np.arange(200) // 5, g=np.arange(200) // 5)
    project.fit(
        data, {"group": "g"}, base_models=[{"model": "hist_gradient_boosting", "params": {"early_stopping": True}}]
    )
    assert [bool(valid_groups and not train_groups & valid_groups) for train_groups, valid_groups in group_sets] == [
        True
    ] * 3


def test_stacking_by_time_never_sees_the_future(project):
    data = (
        make_table("regression", 300)
        .assign(day=(19_723 + np.arange(300) // 3).astype("datetime64[D]"))
        .sample(frac=1, random_state=0)
    )
    keys = {
        "base_models": ["ridge", FOREST, "lightgbm_quick"],
        "folds": 4,
        "strategies": ["cv_stacking", "blending", "naive_stacking"],
    }
    run = project.fit(data, {"time": "day"}, **keys)
    stored = run.out_of_fold
    assert stored.filter("scored")["fold"].unique().to_list() == [1, 2, 3]
    scored = stored["scored"].to_numpy()
    for name in ("ridge", "cv_stacking"):
        expected = metrics.root_mean_squared_error(
            stored["target"].filter(scored), read_stored_values(run, name)[scored]
        )
        assert get_results(run)[name]["cv"]["rmse"] == pytest.approx(expected)
    assert get_results(run)["ridge"]["fits"] == 1  # new rows get the fit on all training rows
    data.iloc[stored.filter(fold=3)["id"].to_list(), data.columns.get_loc("y")] = 99
    changed = project.fit(data, {"time": "day"}, **keys)
    for name in get_results(run):
        np.testing.assert_array_equal(read_stored_values(changed, name), read_stored_values(run, name))


def test_weights_reach_fits_and_metrics(project):
    data = make_table("regression").assign(w=np.arange(200) % 5)
    run = project.fit(data, {"weight": "w", "test_size": 0}, base_models=["ridge"], preprocess="none", refit=True)
    features = data.drop(columns=["y", "w"])
    oracle = Ridge().fit(features, data.y, data.w / data.w[data.w > 0].mean())
    np.testing.assert_allclose(run.predict(features, "ridge"), oracle.predict(features))
    expected = metrics.mean_absolute_error(data.y, read_stored_values(run, "ridge"), sample_weight=data.w)
    assert get_results(run)["ridge"]["cv"]["mae"] == pytest.approx(expected)
    assert project.try_fit(None, {"weight": "w"}, base_models=["ridge", "knn"]).assert_failed("knn cannot take")
    assert project.try_fit(None, {"weight": "x0"}).assert_failed("column 'x0'", "weight of zero or more")


def test_folds_can_come_from_a_column(project):
    data = make_table().assign(kfold=np.arange(200) % 4)
    run = project.fit(data, {"test_size": 0}, folds={"column": "kfold"})
    assert run.out_of_fold["fold"].to_list() == list(data.kfold)
    assert "kfold" not in [column["name"] for column in run.report["data"]["columns"] if column["role"] == "number"]


def test_repeats_multiply_the_fits_but_not_the_confidence(project):
    once, thrice = (project.fit(base_models=["logistic_regression"], folds={"count": 3, "repeats": n}) for n in (1, 3))
    widths = [np.ptp(get_results(run)["logistic_regression"]["cv_interval"]["log_loss"]) for run in (once, thrice)]
    assert sum(thrice.report["fits"].values()) == 9
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_an_integer_target_is_regression_in_every_encoder(project):
    shop = np.arange(300) % 20
    data = make_table(rows=300).assign(shop=[f"shop {i}" for i in shop], y=shop % 6)
    run = project.fit(data, {"task": "regression"}, base_models=[FOREST])
    assert get_results(run)["rf"]["test"]["r2"] > 0.95
