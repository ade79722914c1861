"""One table gives the same predictions from any container, and a frame's dtypes are kept."""

import json
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from sklearn.metrics import cohen_kappa_score
from support import make_table

import stackrun
from stackrun import StackClassifier, StackRegressor
from stackrun.io import delimited, parquet

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")


def fit_run(data, dataset=None, **keys):
    path = {"path": data} if isinstance(data, str) else {}
    config = {"dataset": {"target": "y"} | path | (dataset or {}), "base_models": ["ridge"], "folds": 2} | keys
    return stackrun.fit(config, None if path else data, jobs=1, cache=False)


def make_random_columns(seed, row_count=60):
    random = np.random.default_rng(seed)
    columns = {
        "number": (random.normal(size=row_count) * 10.0 ** random.integers(-12, 12)).astype("f4").round(20).tolist(),
        "count": random.integers(-50, 5000, row_count).tolist(),
        "flag": (random.random(row_count) < 0.5).tolist(),
        "word": random.choice(["é", "a, b", 'say "x"', "서울"], row_count).tolist(),
        "code": random.choice(["007", "010", "120"], row_count).tolist(),
        "day": [datetime(2020, 1, 1).date() + timedelta(int(days)) for days in random.integers(900, size=row_count)],
        "at": [datetime(2020, 1, 1) + timedelta(minutes=int(count)) for count in random.integers(9**6, size=row_count)],
        "span": [timedelta(minutes=int(count)) for count in random.integers(1, 5000, size=row_count)],
    }
    columns = {name: [None if random.random() < 0.1 else cell for cell in cells] for name, cells in columns.items()}
    return columns | {"y": random.normal(size=row_count).round(3).tolist()}


def make_containers(columns, name):
    frame, pandas_frame = pl.DataFrame(columns), pd.DataFrame(columns)
    pandas_frame.to_csv(f"{name}.csv", index=False)
    frame.write_parquet(f"{name}.parquet")
    with xlsxwriter.Workbook(f"{name}.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}) as workbook:
        sheet, duration_format = workbook.add_worksheet(), workbook.add_format({"num_format": "[h]:mm:ss"})
        for index, (column_name, cells) in enumerate(columns.items()):
            sheet.write_column(0, index, [column_name, *cells], duration_format if column_name == "span" else None)
    return [
        f"{name}.csv",
        f"{name}.xlsx",
        f"{name}.parquet",
        pandas_frame,
        pandas_frame.convert_dtypes(),
        frame,
    ]


@pytest.mark.parametrize("seed", range(2))
def test_every_container_trains_and_predicts_identically(project, seed):
    inputs = make_containers(make_random_columns(seed), "train")
    runs = [fit_run(container) for container in inputs]
    expected = runs[0].predict(inputs[0])
    assert [column["role"] for column in runs[0].report["data"]["columns"]] == [
        *("number", "number", "category", "category", "category", "date", "date", "number", "target")
    ]
    for index, run in enumerate(runs):
        for container in inputs if index == seed else [inputs[index - 1]]:
            np.testing.assert_allclose(run.predict(container), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_prediction_is_independent_of_row_order_and_chunking(project, monkeypatch, seed):
    random, columns = np.random.default_rng(seed), make_random_columns(seed)
    run = fit_run(pl.DataFrame(columns))
    expected = run.predict(pl.DataFrame(columns))
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", int(random.integers(5000, 20_000)))
    monkeypatch.setattr(parquet, "_SLICE_CELLS", int(random.integers(2000, 6000)))
    for order in (random.integers(60, size=1000), *random.integers(60, size=(2, 1))):
        for container in make_containers({name: [cells[i] for i in order] for name, cells in columns.items()}, "new"):
            np.testing.assert_allclose(run.predict(container), expected[order], atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [([False, True], bool), ([False, True], "boolean"), (["1", "2"], str), ([0.5, 1], float), ([3, 7], "category")],
)
def test_predicted_labels_have_the_target_dtype(project, labels, dtype):
    data = make_table(rows=60)
    data["y"] = pd.Series([labels[is_positive] for is_positive in (data.x0 > 0).tolist()], dtype=dtype)
    predicted = fit_run(data, base_models=["decision_tree"]).predict(data)
    assert predicted.dtype.kind == np.array(labels).dtype.kind
    assert (predicted == data.y.to_numpy()).mean() > 0.9


def test_duration_target_gives_duration_predictions(project):
    data = make_table(rows=60).assign(y=lambda frame: pd.to_timedelta(frame.x0 + 5, "h"))
    X = data.drop(columns="y")
    for predicted in (fit_run(data).predict(data), StackRegressor(["ridge"], n_jobs=1).fit(X, data.y).predict(X)):
        assert np.abs(predicted - data.y.to_numpy()).max() < np.timedelta64(10, "m")


def test_categorical_dtype_gives_a_category_in_its_order(project):
    sizes = ["S", "M", "L"]
    data = make_table(rows=60).assign(
        area=pd.Categorical([10, 20, 5] * 20), size=pd.Categorical(sizes * 20, sizes, True)
    )
    columns = json.loads((fit_run(data).folder / "schema.json").read_bytes())["columns"]
    assert [column["levels"] for column in columns[-2:]] == [["5", "10", "20"], sizes]


def test_kappa_uses_the_specified_class_order(project):
    order = ["low", "medium", "high"]
    data = make_table("multiclass").replace({"y": dict(zip("abc", order, strict=True))})
    ordered, keys = data.assign(y=pd.Categorical(data.y, order, True)), {"metric": "quadratic_kappa"}
    for run in (fit_run(ordered, **keys), fit_run(data, {"order": order}, **keys)):
        rows = run.out_of_fold
        expected = cohen_kappa_score(rows["target"], rows[f"prediction:{run.best}"], labels=order, weights="quadratic")
        assert (run.classes, run.report["results"][0]["cv"]["quadratic_kappa"]) == (order, pytest.approx(expected))
    assert "dataset.order" in str(fit_run(data, **keys).report["warnings"])
    with pytest.raises(stackrun.InputError, match="lacks 'high'"):
        fit_run(data, {"order": order[:2]})
    X = data.drop(columns="y")
    model = StackClassifier(["ridge"], n_jobs=1, **keys).fit(X, ordered.y)
    assert model.report_["results"][0]["cv"]["quadratic_kappa"] == pytest.approx(expected, abs=0.1)
    # With kappa, a tuned decision rule would replace argmax.
    model.set_params(base_models=["logistic_regression"], metric="accuracy").fit(X, ordered.y)
    assert list(model.classes_[model.predict_proba(X).argmax(axis=1)]) == list(model.predict(X))


def test_estimators_drop_no_column():
    X = pd.DataFrame({"week": range(1, 61), "same": 1, "word": "a", "none": np.nan, "id": list(map(hex, range(60)))})
    model = StackRegressor(["ridge"], n_jobs=1).fit(X, X.week * 2.0)
    assert [column.name for column in model.schema_.feature_columns] == list(X.columns)
    assert model.score(X, X.week * 2.0) > 0.95


@pytest.mark.parametrize("unit", ["Y-DEC", "Q-DEC", "M", "D", "h"])
def test_pandas_periods_are_the_same_from_parquet_as_from_a_frame(project, unit):
    periods = pd.period_range("1969-03-01", periods=30, freq=unit)
    stored = pl.Series(periods.asi8).ext.to(pl.Extension("pandas.period", pl.Int64, json.dumps({"freq": unit})))
    pl.DataFrame({"v": stored, "y": np.arange(30.0)}).write_parquet("a.parquet")
    run = fit_run("a.parquet")
    np.testing.assert_allclose(run.predict(pd.DataFrame({"v": periods})), run.predict("a.parquet"))
