"""The user's `features` functions, on training, test and new files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from support import get_results, get_scores, make_table, read_stored_values

import stackrun
from stackrun.config.loading import parse_config
from stackrun.inference.predictor import Predictor
from stackrun.io.frames import convert_to_table
from stackrun.user_code.importing import register_objects
from stackrun.workflow.experiment import prepare_experiment

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
USER_MODULE = """
import numpy as np

RATES = {"red": 2.0, "green": 3.0}

def add(frame):
    import helper
    frame["rate"] = frame["colour"].map(RATES) * helper.K
    frame["batch"] = frame["id"].str[0]
    frame["x0"] = frame["x0"].clip(-1, 1)
    return frame.drop(columns="x2")

def weekend(frame):
    return frame.assign(weekend=frame["day"].dt.day_of_week > 4, size=np.where(frame["count"] > 4, "big", "small"))
"""


def make_data(rows=120):
    frame = make_table("regression", rows, mixed=True)
    frame.insert(0, "id", [f"{'AB'[row % 2]}{row}" for row in range(rows)])
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(rows) * 3, "D")
    return frame.assign(day=days.strftime("%d/%m/%Y"), count=np.arange(rows) % 9, leak=frame.y)


def add_expected_features(frame):
    frame = frame.assign(
        rate=frame.colour.map({"red": 4.0, "green": 6.0}), batch=frame.id.str[0], x0=frame.x0.clip(-1, 1)
    )
    weekend = pd.to_datetime(frame.day, dayfirst=True).dt.day_of_week > 4
    return frame.drop(columns="x2").assign(weekend=weekend, size=np.where(frame["count"] > 4, "big", "small"))


def prepare_functions(features, frame=None, **dataset):
    config = parse_config({"dataset": {"target": "y"} | dataset, "features": features, "base_models": "ridge"})
    with register_objects(config.objects):
        return prepare_experiment(
            config, None, convert_to_table(make_data().drop(columns="leak") if frame is None else frame)
        )


def fit(features, frame, **keys):
    config = {"dataset": {"target": "y"}, "features": features, "base_models": "ridge", "strategies": [], "folds": 2}
    return stackrun.fit(config | keys, frame, jobs=1)


@pytest.mark.slow
def test_functions_match_precomputed_columns_and_the_run_is_self_contained(project):
    raw, dataset = make_data(), {"id": "id", "drop": ["leak"], "test_path": "test.csv"}
    project.write("test.csv", add_expected_features(raw[100:]))
    reference = project.fit(add_expected_features(raw[:100]), dataset, base_models=["ridge"])
    project.write("my.py", USER_MODULE), project.write("helper.py", "K = 2"), project.write("test.csv", raw[100:])
    run = project.fit(raw[:100], dataset, base_models=["ridge"], features=["my.add", "my.weekend"])
    assert get_scores(run) == get_scores(reference)
    assert "my.add makes or changes x0, rate, batch" in " ".join(project.run_cli("check", "config.yaml").out.split())

    project.write("my.py", "raise SystemExit"), (project.directory / "helper.py").unlink()
    schema = Predictor(run.folder).schema
    made_by = {column.name: column.made_by for column in schema.columns if column.made_by}
    assert made_by == dict.fromkeys(["x0", "rate", "batch"], "my.add") | dict.fromkeys(
        ["weekend", "size"], "my.weekend"
    )
    assert [column.name for column in schema.required_columns] == [
        "id",
        "x0",
        "x1",
        "x2",
        "x3",
        "colour",
        "day",
        "count",
    ]
    new_rows, expected = raw[100:].drop(columns=["y", "leak"]), read_stored_values(run, run.best, "test_predictions")
    output = project.run_process("predict", shutil.copytree(run.folder, "moved"), project.write("later.csv", new_rows))
    np.testing.assert_allclose(output.parse_csv()["y"].astype(float), expected)
    np.testing.assert_allclose(run.predict(new_rows.to_dict("records")), expected)
    np.testing.assert_allclose(run.predict(new_rows[3:4].rename(columns=str.upper)), expected[3:4])
    assert project.run_cli("predict", "moved", project.write("short.csv", new_rows.drop(columns="id"))).assert_failed(
        "'id'"
    )

    assert project.run_cli("report", run.folder, "--importance").status == 0
    again = project.run_cli("fit", run.folder / "config.yaml", "--json", "--jobs", 1).parse_json()
    assert get_scores(stackrun.load(again["run_dir"])) == get_scores(run)
    np.testing.assert_allclose(stackrun.load(again["run_dir"]).predict(new_rows), expected)


def test_types_are_the_same_in_every_file_and_for_one_row(project):
    def add_dtypes(frame):
        return frame.assign(types=" ".join(map(str, frame.dtypes)), odd=frame["count"] % 2)

    frame = make_data(60)[["x0", "colour", "day", "count", "y"]].assign(
        zip=["00501", "10001"] * 30, flag=[True, False] * 30
    )
    project.write("train.csv", frame)
    predictor = Predictor(fit([add_dtypes], None, dataset={"path": "train.csv", "target": "y"}).folder)

    def get_seen_dtypes(text):
        (chunk,) = predictor.iter_chunks(
            project.directory / project.write("later.csv", "x0,colour,day,count,zip,flag\n" + text)
        )
        return predictor.start_session().read_rows(chunk)[0].get_column("types").to_list()

    usual = "float64 str datetime64[us] int64 str bool"
    assert get_seen_dtypes("1,,,3.0,7,TRUE\n") == [usual]
    # A row that its type cannot hold changes no other row.
    assert get_seen_dtypes(",red,01/02/2024,,7,true\n1,red,,2,7,false\n") == [usual.replace("int64", "float64"), usual]


@pytest.mark.slow
def test_a_frame_keeps_its_dtypes():
    frame = make_data(40)[["x0", "y"]].assign(
        code=["1", "2"] * 20,
        grade=pd.Categorical(["low", "high"] * 20, ["low", "high"], ordered=True),
        store=pd.Categorical([3, 7] * 20),
        wait=pd.to_timedelta(range(40), "min"),
        whole=np.arange(40.0) % 3,
    )

    def check_dtypes(actual):
        expected = frame.drop(columns="y").astype({"wait": "timedelta64[us]"})
        if len(actual) == 40 and actual.x0.equals(frame.x0):
            pd.testing.assert_frame_equal(actual[list(expected)], expected)
        return actual.assign(above=actual.grade > "low")

    assert prepare_functions([check_dtypes], frame).source.schema.columns[-1].made_by == "check_dtypes"


@pytest.mark.parametrize(
    "compute_column",
    [
        lambda f: f.x0 - f.x0.mean(),
        lambda f: f.x0.rank(),
        lambda f: f.x0.shift(),
        lambda f: f.x3.fillna(f.x3.median()),
        lambda f: f.x1.fillna(f.x1.median()),  # x1 has no missing value in training
        lambda f: f.x1.fillna(f.x1.mean()) + f.id.apply(len) + f["count"].astype(int),  # two other columns reject them
        lambda f: f.x0.clip(upper=f.x0.quantile(0.999)),
        lambda f: f.groupby("colour").x0.transform("mean"),
        lambda f: f.colour.astype("category").cat.codes,
        lambda f: pd.qcut(f.x0, 3),
        lambda f: f.index.to_series() % 5,
        lambda f: f.x0.round(2).duplicated(),
    ],
)
def test_a_value_that_depends_on_other_rows_is_refused(compute_column):
    def add_column(frame):
        return frame.assign(new=compute_column(frame))

    with pytest.raises(stackrun.InputError, match=r"features.0: add_column .*preprocess: frame"):
        prepare_functions([add_column, lambda frame: frame.assign(other=frame.x0 * 2)])


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda f: f.assign(new=np.random.default_rng().random(len(f))), "not repeatable"),
        (lambda f: pd.get_dummies(f, columns=["colour"]), "other rows"),
        (lambda f: f.sort_values("x0", ignore_index=True), "other rows"),
        (lambda f: f.assign(new=f["y"]), "never get the target"),
        (lambda f: f.assign(y=1), "as the target is"),
        (lambda f: f.dropna(), "keep each row"),
        (lambda f: None, "returned nothing"),
        (lambda f: f.x0.str, r"failed at line \d+ of test_feature_functions.py \(AttributeError"),
    ],
)
def test_other_mistakes_are_named(function, pattern):
    with pytest.raises(stackrun.InputError, match=pattern):
        prepare_functions([function])


@pytest.mark.slow
def test_row_independent_idioms_are_accepted():
    def transform(frame):
        frame = (
            frame.sort_values("x0")
            .merge(pd.DataFrame({"count": [1], "k": [5]}), how="left")
            .set_axis(frame.sort_values("x0").index)
        )
        frame["band"] = pd.cut(frame.x0, [-9, 0, 9])
        frame["colour"] = frame.colour.astype("category")
        frame["team"] = frame.id.str[1:].astype(int) // 4
        return frame.rename(columns={"x1": "X1"})

    source = prepare_functions([transform], group="team", test_size=0).source
    roles = {column.name: column.role for column in source.schema.columns}
    assert (roles["band"], roles["x1"], roles["X1"], roles["team"]) == ("category", "dropped", "number", "group")
    assert source.dataset.task.targets.groups.tolist() == [row // 4 for row in range(120)]


def test_a_change_that_no_training_row_shows_still_applies(project):
    def clip_values(frame):
        return frame.assign(x0=frame.x0.clip(upper=50), x1=frame.x1.replace(-77, 0))

    run, row = fit([clip_values], make_table("regression", 60)), {"x0": 50.0, "x1": 0.0, "x2": 0.0, "x3": 0.0}
    assert Predictor(run.folder).schema.columns[0].made_by == "clip_values"
    odd = row | {"x0": 900.0, "x1": -77.0}
    assert run.predict(odd) == run.predict(row) == run.predict(pd.DataFrame([odd]))


@pytest.mark.slow
def test_runs_with_other_features_combine_and_predict_from_the_raw_file(project):
    frame = make_table("regression", 80)
    first = fit([lambda f: f.assign(new=f.x1 * (f.x2 > 0))], frame, name="first")
    second = fit([lambda f: f.assign(new=f.x0.abs()).drop(columns="x3")], frame, name="second")
    expected = (first.predict(frame) + second.predict(frame)) / 2
    members = [{"run": str(run.folder)} for run in (first, second)]
    both = fit([], frame, base_models=members, strategies=["soft_voting"])
    shutil.rmtree(first.folder), shutil.rmtree(second.folder)
    project.write("raw.csv", frame.drop(columns="y"))
    np.testing.assert_allclose(both.predict("raw.csv", "soft_voting"), expected)
    np.testing.assert_allclose(both.predict(frame.to_dict("records"), "soft_voting"), expected)
    assert "soft_voting" in get_results(both)


@pytest.mark.parametrize("by", ["function", "file"])
@pytest.mark.slow
def test_a_feature_that_one_model_uses_refits_only_that_model(project, by):
    random, frame = np.random.default_rng(0), make_data(240).drop(columns=["id", "leak"])
    frame["shop"] = random.choice([f"shop {index}" for index in range(35)], 240)
    frame["tags"] = ["|".join(random.choice(list("abcdef"), 2)) for _ in range(240)]
    frame["note"] = [" ".join(random.choice(["good", "bad", "slow", "kind", "cheap"], 6)) for _ in range(240)]
    frame["sent"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(900, size=240), "D")

    def add_columns(frame):
        return frame.assign(a=frame.x0 * frame.x1, b=frame.note + " too")

    def fit_variant(is_new, **keys):
        drop = {"drop": ["a", "b"] if is_new else []}
        others = [
            {"model": "sparse_linear"},
            {"model": "ridge", "name": "derived", "preprocess": drop | {"derive": "all"}},
        ]
        models = [*others, "decision_tree", {"model": "ridge", "preprocess": "auto"}]
        input_frame = add_columns(frame)[["a", "b", *frame]] if is_new and by == "file" else frame
        config = {"dataset": {"target": "y"}, "features": [add_columns] * (is_new and by == "function"), "folds": 2}
        config |= {"base_models": models, "preprocess": drop, "strategies": ["soft_voting"]}
        return stackrun.fit(config, input_frame, jobs=1, **keys), input_frame

    before, _ = fit_variant(False)
    expected = before.predict(frame, "derived")
    (after, input_frame), (fresh, _) = fit_variant(True), fit_variant(True, cache=False)
    assert after.report["fits"] == {"computed": 2, "cached": 6}
    assert get_scores(after) == get_scores(fresh)
    np.testing.assert_array_equal(after.predict(input_frame, "soft_voting"), fresh.predict(input_frame, "soft_voting"))
    again, _ = fit_variant(False)
    assert again.report["fits"]["computed"] == 0
    for stored_run in (again, stackrun.load(before.folder)):
        np.testing.assert_array_equal(stored_run.predict(frame, "derived"), expected)


def test_a_later_row_that_a_function_cannot_take_is_named(project):
    frame = make_table("regression", 40).assign(code=[f"A-{row % 3}" for row in range(40)])
    run = fit([lambda f: f.assign(number=f.code.str[2:].astype(int))], frame)
    frame.loc[17, "code"] = "A-x"
    assert project.run_cli("predict", run.folder, project.write("later.csv", frame)).assert_failed(
        "line 19", "ValueError"
    )
    with pytest.raises(stackrun.InputError, match=r"\b17\b.*ValueError"):
        run.predict(frame.to_dict("records"))
