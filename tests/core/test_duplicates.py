"""Copies of a row and rows of one entity do not inflate a score, and rows that repeat by chance are left alone."""

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.model_selection import StratifiedKFold

import stackrun
from stackrun.core.duplicates import find_copies
from stackrun.core.task import Feature, Rows, Targets

NEAREST = {"model": "knn", "params": {"n_neighbors": 1}}


def make_ratings(rng, row_count, column_count, correlation=0.0, signal=0.0):
    shared, noise = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, column_count))
    ratings = np.digitize(correlation**0.5 * shared + (1 - correlation) ** 0.5 * noise, [-1.3, -0.5, 0.5, 1.3])
    return ratings, ((ratings - 2).mean(axis=1) * signal + rng.logistic(size=row_count) > 0).astype(int)


def make_frame(features, labels):
    return pd.DataFrame(features).add_prefix("x").assign(y=labels)


def make_copied_frame():
    return pd.concat([make_frame(*make_ratings(np.random.default_rng(0), 200, 7))] * 3).sample(frac=1, random_state=0)


def has_copies(features, labels):
    rows = Rows.from_numbers(np.asarray(features, float))
    columns = [Feature(f"x{index}", "number") for index in range(rows.values.shape[1])]
    targets = Targets(labels, ("a", "b")) if labels.dtype.kind == "i" else Targets(labels)
    return find_copies(targets, columns, rows.get_cells) is not None


@pytest.mark.parametrize("seed", range(5))
def test_copies_are_found_however_few_combinations_the_table_has(seed):
    rng = np.random.default_rng(seed)
    for column_count in (3, 4, 7):
        ratings, labels = make_ratings(rng, 200, column_count)
        assert has_copies(np.tile(ratings, (2, 1)), np.tile(labels, 2))
    numbers, is_rare = rng.normal(size=(500, 3)), (np.arange(500) < 15).astype(int)
    resampled, oversampled = rng.integers(0, 200, 600), np.r_[:500, rng.integers(0, 15, 400)]
    assert has_copies(ratings[resampled], labels[resampled])
    assert has_copies(numbers[oversampled], is_rare[oversampled])
    assert has_copies(numbers[np.r_[:500, :12]], rng.normal(size=500)[np.r_[:500, :12]])
    assert has_copies(make_ratings(rng, 500, 3)[0][np.r_[:500, :150]], rng.normal(size=500)[np.r_[:500, :150]])


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_repeat_by_chance_are_not_copies(seed):
    rng = np.random.default_rng(seed)
    for column_count in (2, 3, 5, 7):
        for correlation, signal in ((0, 0), (0.7, 2), (0.95, 10)):
            assert not has_copies(*make_ratings(rng, 1500, column_count, correlation, signal))
    one_hot = np.hstack([np.eye(8)[rng.integers(0, 8, 1000)] for _ in range(3)])
    products = rng.normal(size=(40, 8))[rng.integers(0, 40, 1000)]
    often_zero = rng.normal(size=(1000, 5)) * (rng.random((1000, 1)) < 0.7)
    digits = rng.integers(0, 6, (1000, 4))
    assert not has_copies(one_hot, one_hot[:, :4].any(axis=1).astype(int))
    assert not has_copies(products, (2 * products[:, 0] + rng.logistic(size=1000) > 0).astype(int))
    assert not has_copies(often_zero, (often_zero[:, 0] > 0.5).astype(int))
    assert not has_copies(digits, digits @ [1.0, 7, 50, 400])
    assert not has_copies(products[:, :1], (products[:, 0] > 0).astype(int))


def test_a_lookup_table_is_learned_whole(project):
    frame = pd.DataFrame({"code": np.arange(30) * 7, "price": np.arange(30) / 4, "y": np.arange(30) % 2})
    assert project.fit(pd.concat([frame] * 8)).predict(frame).tolist() == list(frame.y)


def test_copies_of_a_single_text_column_are_grouped(project):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}x" for word in rng.integers(500, size=6)) for _ in range(200)]
    frame = pd.DataFrame({"review": texts, "y": rng.integers(2, size=200)}).iloc[rng.integers(200, size=500)]
    assert project.fit(frame, {"texts": ["review"]}, base_models=["sparse_linear"]).report["expected_score"] < 0.65


@pytest.mark.slow
def test_copies_stay_on_one_side_of_every_split(project):
    frame = make_copied_frame()
    run = project.fit(
        frame, base_models=[NEAREST, "lightgbm_quick", {"model": "mlp", "params": {"early_stopping": True}}]
    )
    assert run.report["expected_score"] < 0.6
    assert max(row["test"]["accuracy"] for row in run.report["results"]) < 0.7
    assert any("group_duplicates" in warning for warning in run.report["warnings"])
    folds = pd.Series(run.out_of_fold["fold"].to_list(), run.out_of_fold["id"].to_list()).reindex(
        range(600), fill_value=-1
    )
    assert (frame.assign(fold=folds.to_numpy()).groupby(list(frame.columns)).fold.nunique() == 1).all()
    assert project.run_cli("report", "latest", "--importance").status == 0
    assert project.run_cli("score", "latest", "train.csv").status == 0


def test_grouping_can_be_turned_off_and_then_warns(project):
    run = project.fit(make_copied_frame(), base_models=[NEAREST], folds={"group_duplicates": False})
    assert run.report["expected_score"] > 0.85
    assert any("repeated across the split" in warning for warning in run.report["warnings"])


def test_the_users_own_folds_are_kept_with_a_warning(project):
    frame = make_copied_frame().assign(fold=np.arange(600) % 3)
    run = project.fit(frame, {"test_size": 0}, folds={"column": "fold"})
    assert run.out_of_fold["fold"].to_list() == list(frame.fold)
    assert any("repeated across the split" in warning for warning in run.report["warnings"])


def test_copies_in_different_groups_join_those_groups(project):
    frame = make_copied_frame().assign(visit=np.arange(600))
    assert project.fit(frame, {"group": "visit"}, base_models=[NEAREST]).report["expected_score"] < 0.6


def test_an_oversampled_class_is_grouped_and_still_stratified(project):
    rng = np.random.default_rng(0)
    frame = make_frame(rng.normal(size=(900, 3)).round(4), (np.arange(900) < 12).astype(int))
    frame = pd.concat([frame, *[frame[:12]] * 20])
    run = project.fit(frame, {"test_size": 0}, base_models=[NEAREST], metric="balanced_accuracy")
    assert run.report["expected_score"] < 0.6
    stored = pd.DataFrame({name: run.out_of_fold[name].to_list() for name in ("fold", "target")})
    assert list(stored[stored.target.astype(int) == 1].groupby("fold").size()) == [84, 84, 84]


def test_copies_are_grouped_despite_a_row_counter(project):
    frame = make_copied_frame().assign(sequence=np.arange(600))
    assert project.fit(frame, base_models=[NEAREST]).report["expected_score"] < 0.6


def test_an_estimator_groups_copies():
    frame = make_copied_frame()
    model = stackrun.StackClassifier([NEAREST], n_jobs=1).fit(frame.drop(columns="y").to_numpy(), frame.y)
    assert model.report_["expected_score"] < 0.6


def test_chance_repeats_keep_scikit_learns_folds(project):
    frame = make_frame(*make_ratings(np.random.default_rng(0), 600, 3, 0.5, 2))
    prepared = project.prepare(frame, {"test_size": 0})
    expected = StratifiedKFold(3, shuffle=True, random_state=0).split(frame, frame.y)
    assert [list(valid) for _, valid in prepared.plan.folds.splits] == [list(valid) for _, valid in expected]
    assert not prepared.warnings


def make_visits(seed=0, is_personal=True):
    """Return six rows for each of 40 people, and each row's person and visit number."""
    rng, people = np.random.default_rng(seed), np.repeat(np.arange(40), 6)
    sources = people if is_personal else np.arange(240)
    features = rng.normal(size=(240, 5))[sources] + rng.normal(0, 0.2, (240, 5))
    frame = make_frame(features.round(4), rng.permutation(np.arange(240) % 2)[sources])
    return frame, pd.Series(rng.permutation(900)[people] + 100), pd.Series(np.arange(240) % 6 + 1)


def test_a_repeated_id_is_the_group(project):
    frame, people, _ = make_visits()
    run = project.fit(frame.assign(who=people), {"id": "who"}, base_models=[NEAREST])
    assert run.report["expected_score"] < 0.7
    stored = pd.DataFrame({name: run.out_of_fold[name].to_list() for name in ("id", "fold")})
    assert (stored.groupby("id").fold.nunique() == 1).all()
    assert stored.id.nunique() == 32


def test_the_users_folds_that_cut_an_id_get_no_assurance(project):
    frame, people, visits = make_visits()
    notices = project.prepare(frame.assign(who=people, fold=visits), {"id": "who"}, folds={"column": "fold"}).warnings
    assert [notice.kind for notice in notices] == ["repeated_rows"]
    assert "both sides" in str(notices[0])


def test_unique_ids_with_missing_values_are_no_group(project):
    frame = make_visits()[0].assign(id=[f"K{index}" if index % 7 > 2 else "" for index in range(240)])
    assert not project.prepare(frame, {"id": "id"}).warnings


KEY_FORMATS = {
    "number": lambda people, visits: people,
    "word": lambda people, visits: people.map(lambda code: "".join("abcdefghij"[int(digit)] for digit in str(code))),
    "separated_prefix": lambda people, visits: "rec_A01_S" + people.astype(str) + "_" + visits.astype(str),
    "lettered_prefix": lambda people, visits: "S" + people.astype(str) + "V" + visits.astype(str),
    "suffix": lambda people, visits: "img" + visits.astype(str) + "_P" + people.astype(str) + ".png",
    "numeric_prefix": lambda people, visits: people * 100 + visits,
}


@pytest.mark.parametrize(
    ("key_format", "dataset"),
    [
        ("number", {}),
        ("word", {}),
        ("number", {"drop": ["who"]}),
        ("word", {"drop": ["who"]}),
        ("separated_prefix", {}),
        ("separated_prefix", {"id": "who"}),
        ("lettered_prefix", {"id": "who"}),
        ("suffix", {"id": "who"}),
        ("numeric_prefix", {"id": "who"}),
    ],
)
@pytest.mark.parametrize("is_personal", [True, False])
def test_check_proposes_a_group_only_where_rows_resemble_one_another(project, key_format, dataset, is_personal):
    frame, people, visits = make_visits(1, is_personal)
    warnings = project.prepare(frame.assign(who=KEY_FORMATS[key_format](people, visits)), dataset).warnings
    messages = [str(warning) for warning in warnings if warning.kind == "likely_group"]
    assert len(messages) == is_personal
    assert all("'who'" in message and "40 values" in message for message in messages)


def test_init_proposes_the_group(project):
    frame, people, _ = make_visits()
    text = project.run_cli("init", project.write("train.csv", frame.assign(who=people)), "--target", "y").out
    assert yaml.safe_load(text.replace("# group:", "group:"))["dataset"]["group"] == "who"


def test_a_number_that_explains_the_target_is_no_group(project):
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, 600)
    frame = pd.DataFrame({"age": age, "tenure": age + rng.normal(size=600), "y": age + rng.normal(size=600)})
    assert "likely_group" not in [warning.kind for warning in project.prepare(frame).warnings]
