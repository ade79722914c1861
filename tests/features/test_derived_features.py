"""Features that are derived inside each fold: they find what plain models miss, and never leak."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from support import get_results, get_scores, make_table

import stackrun
from stackrun.core.folds import make_inner_splits
from stackrun.core.task import Targets
from stackrun.features import linear
from stackrun.features.encoding import fit_encoder
from stackrun.features.ngrams import hash_ngrams
from stackrun.features.output_columns import describe_encoded_columns

GENRES = ["Action", "Comedy", "Drama", "Horror", "Sci Fi", "War", "Western", "Crime", "Music", "Sport", "Noir", "Kids"]
WORDS = ["alpha", "beta", "gamma", "delta", "omega", "хорошо", "плохо", "नमस्ते", "ok"]


def make_mixed_type_frame(rows=900, seed=0):
    """Every kind of column, and a target of pure noise."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": 7 * random.integers(rows // 8, size=rows),
            "shop": [f"shop {code}" for code in random.integers(12, size=rows)],
            "kind": [f"k{code}" for code in random.integers(10, size=rows)],
            "genres": ["|".join(random.choice(GENRES, random.integers(1, 6), replace=False)) for _ in range(rows)],
            "note": [" ".join(random.choice(WORDS, 6)) + "!" * random.integers(3) for _ in range(rows)],
            "day": (19_000 + random.integers(90, size=rows)).astype("datetime64[D]"),
            "stamp": 1_600_000_000 + random.integers(30_000_000, size=rows),
            "pickup_lat": random.uniform(40, 41, rows).round(4),
            "pickup_lon": random.uniform(-74, -73, rows).round(4),
            "price": np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows).round(3)),
            "y": random.normal(size=rows),
        }
    )


def make_group_effect(*keys):
    codes = pd.MultiIndex.from_arrays(keys).factorize()[0]
    return np.random.default_rng(1).normal(size=codes.max() + 1)[codes]


SIGNALS = {
    "an id written as a number": (lambda d: make_group_effect(d.user), ["user", "price"], ["means"]),
    "a pair": (lambda d: make_group_effect(d.shop, d.kind), ["shop", "kind"], ["means", "crosses"]),
    "a day": (lambda d: make_group_effect(d.day), ["day"], ["means", "calendar"]),
    "a coordinate cell": (
        lambda d: make_group_effect((d.pickup_lat - 40) // 0.125, (d.pickup_lon + 74) // 0.125),
        ["pickup_lat", "pickup_lon"],
        ["means"],
    ),
    "a count": (lambda d: d.groupby("user").user.transform("size") / 3, ["user"], ["counts"]),
    "a list": (lambda d: 2.0 * d.genres.str.contains("Sci Fi"), ["genres"], ["lists"]),
    "an hour in a timestamp": (lambda d: 2.0 * (d.stamp % 86_400 > 50_000), ["stamp"], ["calendar"]),
    "punctuation": (lambda d: d.note.str.count("!"), ["note"], ["shape"]),
    "levels in a linear score": (
        lambda d: make_group_effect(d.user) + make_group_effect(d.shop),
        ["user", "shop"],
        ["linear"],
    ),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_each_kind_finds_what_the_plain_model_misses(project, name):
    signal, columns, derive = SIGNALS[name]
    data = make_mixed_type_frame()
    data = data[columns].assign(y=signal(data) + 0.3 * data.y)
    model = (
        {"model": "ridge"}
        if name in ("a pair", "a coordinate cell")
        else {"model": "decision_tree", "params": {"max_depth": 3}}
    )
    run = project.fit(
        data,
        base_models=[model | {"name": "plain"}, model | {"name": "derived", "preprocess": {"derive": derive}}],
        strategies=[],
    )
    plain, derived = (get_results(run)[name]["test"]["r2"] for name in ("plain", "derived"))
    assert derived > max(plain + 0.2, 0.3)


def test_a_difference_from_the_groups_mean_is_found(project):
    data = make_mixed_type_frame()[["user", "price", "y"]].fillna(0)
    data = data.assign(
        y=data.price + make_group_effect(data.user) / 2 + 0.1 * data.y, price=data.price + 9 * np.sin(data.user)
    )
    models = [
        {"model": "ridge", "name": str(kinds), "preprocess": {"derive": kinds}}
        for kinds in (["means"], ["means", "differences"])
    ]
    without, with_them = (
        get_results(project.fit(data, base_models=[model], strategies=[]))[model["name"]]["test"]["r2"]
        for model in models
    )
    assert with_them > without + 0.3


DERIVING_MODELS = [
    {"model": "lightgbm_wide", "preprocess": {"derive": "all"}},
    {"model": "ridge", "preprocess": {"derive": "all"}},
    "sparse_linear",
]


@pytest.mark.parametrize("dataset", [{}, {"group": "user"}, {"time": "day"}, {"weight": "pickup_lat"}])
@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.slow
def test_noise_scores_at_chance_and_single_rows_match_the_batch(project, dataset, classes):
    data = make_mixed_type_frame(600)
    if "group" in dataset:  # unpredictable for a new user
        data["y"] = make_group_effect(data.user)
    data["y"] = pd.qcut(data.y, classes, labels=list("abc")).astype(str) if classes else data.y
    passthrough = {"strategy": "cv_stacking", "passthrough": True, "meta_model": DERIVING_MODELS[1]}
    run = project.fit(data, dataset, base_models=DERIVING_MODELS, strategies=["soft_voting", passthrough])
    for name, row in ((name, row) for name, row in get_results(run).items() if row["ranked"]):
        assert row["cv"]["roc_auc"] < 0.58 if classes else row["cv"]["r2"] < 0.03, name
    later = make_mixed_type_frame(40, seed=1).assign(
        note=lambda d: d.note.where(d.index > 0), genres=lambda d: d.genres.where(d.index > 1)
    )
    predict = run.predict_proba if classes else run.predict
    for use in ("soft_voting", "cv_stacking"):
        with pytest.warns(UserWarning, match="unseen"):
            whole, alone = predict(later, use), np.concatenate([predict(later[i : i + 1], use) for i in range(4)])
        np.testing.assert_allclose(alone, whole[:4], atol=1e-6)


@pytest.mark.parametrize("dataset", [{}, {"group": "kind"}, {"time": "day"}])
def test_features_do_not_leak_the_rows_target(project, dataset):
    """A level that occurs in only one row, group or time gives the same features for any target."""
    data = make_mixed_type_frame(600).assign(y=lambda d: d.y + make_group_effect(d.shop))
    is_held_out = (
        data.index == 0 if not dataset else data[[*dataset.values()]].eq(data.iloc[0][[*dataset.values()]]).iloc[:, 0]
    )
    data.loc[is_held_out, "shop"] = "only here"
    model = {"model": "lightgbm", "preprocess": {"derive": ["means", "linear"], "columns": ["shop"]}}
    plan = project.prepare(data, dataset | {"test_size": 0}, base_models=[model]).plan
    recipe, task, encodings = plan.candidates[0].recipe, plan.dataset.task, []
    for change in (-2, 2):
        values = task.targets.values + change * np.asarray(is_held_out)
        encoder, matrix = fit_encoder(
            recipe,
            task.rows.select(recipe.feature_ids),
            Targets(values, groups=task.targets.groups, times=task.targets.times),
        )
        names = [column.name for column in describe_encoded_columns(encoder, recipe.features)]
        assert np.ptp(matrix[:, names.index("mean target by shop")]) > 1
        encodings.append(matrix[np.asarray(is_held_out)][:, [names.index("mean target by shop")]])
    np.testing.assert_array_equal(encodings[0], 0)
    np.testing.assert_array_equal(encodings[1], 0)


@pytest.mark.parametrize("model", DERIVING_MODELS)
def test_every_derived_column_has_a_name_and_its_sources(project, model):
    plan = project.prepare(
        make_mixed_type_frame().assign(y=lambda d: d.y + make_group_effect(d.shop, d.kind)), base_models=[model]
    ).plan
    recipe, task = plan.candidates[0].recipe, plan.dataset.task
    rows = task.rows.select(recipe.feature_ids)
    encoder, matrix = fit_encoder(recipe, rows, task.targets)
    columns = describe_encoded_columns(encoder, recipe.features)
    assert len(columns) == matrix.shape[1] == encoder.transform(rows[:3]).shape[1]
    assert {"shop", "kind"} in [{source.column for source in column.sources} for column in columns]


def test_nothing_is_derived_from_a_constrained_column(project):
    data = make_mixed_type_frame().assign(y=lambda d: d.y / 3 + make_group_effect(d.user) + d.user / 300)
    model = DERIVING_MODELS[0] | {"params": {"monotone_constraints": {"user": 1}}}
    run = project.fit(data, base_models=[model], strategies=[])
    assert np.diff(run.predict(pd.concat([data[:1]] * 100).assign(user=7 * np.arange(100)))).min() >= 0


def test_the_cross_fitted_ridge_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_ITERATIONS", 200)
    random = np.random.default_rng(0)
    matrix = sparse.random(120, 60, 0.1, "csr", np.float32, random)
    outputs, weights = random.uniform(-1, 1, (120, 2)), random.uniform(0.5, 2, 120)
    outputs[0, 0], splits = 1, make_inner_splits(Targets(outputs[:, 0]), 3, 0)
    coefficients, held_out = linear.cross_fit_ridge(matrix, outputs, weights, splits)
    oracles = [Ridge(fit_intercept=False).fit(matrix[t].toarray(), outputs[t], weights[t]) for t, _ in splits]
    np.testing.assert_allclose(coefficients, np.mean([oracle.coef_.T for oracle in oracles], axis=0), atol=2e-3)
    for oracle, (_, valid) in zip(oracles, splits, strict=True):
        np.testing.assert_allclose(held_out[valid], oracle.predict(matrix[valid].toarray()), atol=2e-3)


@pytest.mark.parametrize(
    ("unit", "oracle"),
    [
        ("words", CountVectorizer(tokenizer=str.split, token_pattern=None, ngram_range=(1, 2), binary=True)),
        ("characters", CountVectorizer(analyzer="char", ngram_range=(2, 4), binary=True)),
    ],
)
def test_two_texts_share_as_many_ngrams_as_scikit_learn_counts(unit, oracle):
    random = np.random.default_rng(0)
    texts = np.array([" ".join(random.choice(WORDS, random.integers(1, 7))).title() for _ in range(40)], object)
    actual, expected = hash_ngrams(texts, unit), oracle.fit_transform([f" {text} " for text in texts])
    np.testing.assert_array_equal((actual @ actual.T).toarray(), (expected @ expected.T).toarray())


def test_the_items_of_a_list_are_the_same_however_it_is_written():
    spellings = np.array(["Sci Fi|War", "war; sci fi", "['War', 'Sci Fi']", "", "War"], object)
    flags = hash_ngrams(spellings, "items")
    assert (flags @ flags[0].T).toarray().ravel().tolist() == [2, 2, 2, 0, 1]


@pytest.mark.slow
def test_auto_derives_features_beside_the_users_models_and_its_config_repeats_it(project, monkeypatch):
    monkeypatch.setattr("stackrun.search.racing._MIN_GAIN", 1)  # two batches are enough here
    data = make_mixed_type_frame(400)[["user", "shop", "price", "y"]].assign(
        y=lambda d: make_group_effect(d.user) + d.y / 3, secret=lambda d: d.y
    )
    user_models = ["lightgbm_quick", {"model": "ridge", "name": "gaussian_process"}]
    run = project.fit(data, base_models=[*user_models, "auto"], preprocess={"drop": ["secret"]})
    results = get_results(run)
    assert {"gaussian_process", "lightgbm_quick"} <= set(results["cv_stacking"]["members"])
    assert {"auto_gaussian_process", "auto_lightgbm_quick"} & {*results, *run.report["skipped"]} == {
        "auto_gaussian_process"
    }
    models = run.report["config"]["base_models"]
    derived_names = [model["name"] for model in models if "means" in model.get("preprocess", {}).get("derive", [])]
    assert 0.5 < max(results[name]["cv"]["r2"] for name in derived_names) < 0.9
    again = stackrun.load(
        project.run_cli("fit", run.folder / "config.yaml", "--json", "--no-cache").parse_json()["run_dir"]
    )
    assert get_scores(again) == get_scores(run)
    assert project.try_fit(base_models=[{"model": "auto", "params": {"a": 1}}]).assert_failed(
        "only key that you can give it is `preprocess`"
    )


@pytest.mark.slow
def test_auto_follows_the_metric(project, monkeypatch):
    monkeypatch.setattr("stackrun.search.racing._MIN_GAIN", 1)
    data = make_table("regression", 500).assign(y=lambda d: d.x0 + np.random.default_rng(0).lognormal(0, 1.5, 500))
    results = get_results(project.fit(data, base_models="auto", metric="mae"))
    assert results["lightgbm_l1"]["cv"]["mae"] < 0.9 * results["lightgbm_quick"]["cv"]["mae"]
    assert results["greedy"]["cv"]["mae"] < 0.9 * results["nnls"]["cv"]["mae"]


def test_runs_rank_together_whatever_they_derive(project):
    for model in ("ridge", "sparse_linear"):
        project.fit(make_mixed_type_frame(200), base_models=[model])
    assert project.run_cli("compare", "--format", "csv").parse_csv().group.nunique() == 1
    assert project.try_fit(make_table(), preprocess={"encode": "none", "derive": "all"}).assert_failed(
        "nothing can be derived"
    )


@pytest.mark.parametrize("dataset", [{}, {"time": "day"}])
def test_minmax_leaves_no_derived_feature_negative(project, dataset):
    data = make_mixed_type_frame(300).assign(
        due=lambda d: d.day + pd.to_timedelta(d.user % 5, "D"), y=lambda d: d.y > 0
    )
    model = {"model": "sklearn.naive_bayes.MultinomialNB", "preprocess": {"derive": "all", "scaler": "minmax"}}
    assert not project.fit(data, dataset, base_models=[model]).report["failures"]
