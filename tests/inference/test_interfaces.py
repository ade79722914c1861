"""A row gets the same prediction alone and in a batch, through every interface and from any thread."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import LIGHTGBM, make_table

import stackrun
from stackrun.deployment.serving.service import Service
from stackrun.estimators import StackClassifier
from stackrun.inference.predictor import Predictor
from stackrun.io.frames import convert_to_table
from stackrun.schema.cells import MAX_SHORT_LENGTH

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")


def make_mixed_type_frame(row_count, seed):
    """Every column affects the target. With a nonzero `seed`, the rows have new levels and other spellings."""
    rng, frame = np.random.default_rng(seed), make_table("regression", row_count, seed, mixed=True)
    days, prices = rng.integers(18_000, 19_500, row_count), rng.uniform(100, 3000, row_count)
    words = rng.choice(["good", "bad", "slow", "quick", "parcel", "came", "late", "très", "again"], (row_count, 8))
    codes, shares = rng.integers(1, 5, row_count), rng.integers(1, 90, row_count)
    signal = frame.pop("y") + (days - 18_750) / 400 + (prices - 1500) / 800 + (words == "good").sum(axis=1) - 1
    frame = frame.assign(
        day=pd.to_datetime(days, unit="D").strftime("%Y-%m-%d"),
        price=[f"${price:,.2f}" for price in prices],
        share=[f"{share}%" for share in shares],
        shop=[f"shop {code}" for code in codes],
        note=list(map(" ".join, words)),
        y=np.where(signal + codes % 2 + shares / 45 > 1.5, "yes", "no"),
    )
    if seed:
        spellings = {"colour": ["RED", " blue", "mauve"], "day": ["13 Mar 2021", "2021-03-04T05:06:07.5Z"]}
        spellings |= {"price": ["(12.50)", "n/a", "7"], "share": ["0.25"], "shop": ["Shop 1"], "note": ["N/A"]}
        for name, cells in spellings.items():
            rows = rng.choice(row_count, row_count // 3, replace=False)
            frame.loc[rows, name] = rng.choice(np.array([*cells, None], object), len(rows))
    return frame


def to_records(frame):
    return json.loads(frame.to_json(orient="records"))


@pytest.mark.slow
def test_every_interface_gives_the_same_predictions(project):
    train = make_mixed_type_frame(240, seed=0)
    keys = {"base_models": [LIGHTGBM, "logistic_regression"], "strategies": ["soft_voting"], "folds": 2}
    run = stackrun.fit({"dataset": {"target": "y", "test_size": 0}} | keys, train, jobs=1)
    estimator = StackClassifier(**keys, use="soft_voting", n_jobs=1).fit(train.drop(columns="y"), train["y"])
    with Service(Predictor(run.folder, "soft_voting")) as service:

        def request(frame):
            response = json.loads(service.handle_request(frame.to_json(orient="records").encode()))
            return [[row[f"proba_{label}"] for label in run.classes] for row in response["predictions"]]

        def write_parquet(frame):
            pl.DataFrame(to_records(frame), infer_schema_length=None).write_parquet("new.parquet")
            return "new.parquet"

        converters = {
            "csv": lambda frame: project.write("new.csv", frame),
            "parquet": write_parquet,
            "frame": lambda frame: frame,
            "records": to_records,
        }
        interfaces = {
            name: lambda frame, convert=convert: run.predict_proba(convert(frame), "soft_voting")
            for name, convert in converters.items()
        } | {"estimator": estimator.predict_proba, "server": request}
        assert service.engine.name == "onnx", service.engine.description
        for seed in (1, 2):
            new = make_mixed_type_frame(MAX_SHORT_LENGTH + 1, seed).drop(columns="y")
            expected = interfaces["csv"](new)
            assert len(np.unique(expected[:, 0])) == len(new)
            rows = np.random.default_rng(seed).permutation(len(new))
            for name, predict in interfaces.items():
                for batch in (rows, rows[:20], *rows[:5, None]):
                    tolerance = 1e-4 if name == "server" else 1e-6
                    np.testing.assert_allclose(predict(new.iloc[batch]), expected[batch], 0, tolerance, err_msg=name)


def test_sessions_of_one_predictor_share_no_state(project):
    data = make_table("regression", mixed=True).drop(columns=["x1", "x2"])
    predictor = Predictor(project.fit(data, base_models=["ridge"], folds=2).folder, "ridge")
    records = data[:8].to_dict("records")
    # Each input has its own decimal mark and its own number of unseen levels.
    frames = [
        pl.DataFrame({"x0": ["1.234", other], "x3": [0.0, 0.0], "colour": [colour, "new"]})
        for other, colour in (("2.5", "red"), ("2,5", "newer"))
    ]
    tables = [*map(convert_to_table, frames), predictor.convert_records(records)]

    def predict(table):
        session = predictor.start_session()
        values = session.predict_chunk(table).predictions.values.tolist()
        return values, list(map(str, session.collect_notices()))

    expected = list(map(predict, tables))
    assert expected[0][0][0][0] < 10 < expected[1][0][0][0]
    assert "1 in 'colour'" in expected[0][1][0] and "2 in 'colour'" in expected[1][1][0] and not expected[2][1]
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(predict, tables * 4)) == expected * 4


def test_a_run_can_be_pickled_after_predicting(project):
    run = project.fit(base_models=["ridge"], folds=2)
    expected = run.predict_proba("train.csv")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run)).predict_proba("train.csv"), expected)
