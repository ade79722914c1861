"""Feature functions whose values depend on the batch, the clock or the process."""

import json
import logging
import time

import numpy as np
import pandas as pd
import pytest

import stackrun
from stackrun.config.loading import parse_config
from stackrun.io.frames import convert_to_table
from stackrun.io.functions import checks
from stackrun.user_code.importing import register_objects
from stackrun.workflow.experiment import prepare_experiment

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
IMPORTS = "import time, datetime\nimport numpy as np, pandas as pd\n"


def make_frame(row_count=120):
    """Return a frame with no missing values, sentinels, outliers or duplicates."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "fare": rng.uniform(5, 100, row_count).round(2),
            "age": rng.integers(18, 70, row_count),
            "deck": rng.choice(list("ABC"), row_count, p=[0.6, 0.25, 0.15]),
            "port": rng.choice(["north", "south"], row_count, p=[0.8, 0.2]),
            "born": pd.Timestamp("1950") + pd.to_timedelta(rng.integers(0, 20000, row_count), "D"),
        }
    )
    return frame.assign(y=frame.fare + rng.normal(size=row_count))


def make_config(function):
    return {"dataset": {"target": "y"}, "features": [function], "base_models": "ridge", "strategies": [], "folds": 2}


def prepare_function(function, frame=None):
    config = parse_config(make_config(function))
    with register_objects(config.objects):
        return prepare_experiment(config, None, convert_to_table(make_frame() if frame is None else frame))


@pytest.fixture
def no_subprocess(monkeypatch):
    """Skip the clock check, which starts a Python process, in tests of batch dependence."""
    monkeypatch.setattr(checks, "replay_chain", lambda *args, **kwargs: [])


def fill_by_group(frame, name="fare"):
    return frame[name].fillna(frame.groupby("deck")[name].transform("median"))


BATCH_DEPENDENT_COLUMNS = {
    "group_median": fill_by_group,
    "integer_group_median": lambda f: fill_by_group(f, "age"),
    "one_group_only": lambda f: f.fare.where(f.deck != "C", fill_by_group(f)),
    "group_median_then_constant": lambda f: fill_by_group(f).fillna(0),
    "two_missing_values": lambda f: f.fare.fillna(f.age).fillna(f.fare.median()),
    "ffill": lambda f: f.fare.ffill(),
    "bfill": lambda f: f.port.bfill(),
    "group_ffill": lambda f: f.groupby("deck").fare.ffill(),
    "interpolate": lambda f: f.fare.interpolate(limit_area="inside"),
    "mode": lambda f: f.port.fillna(f.port.mode()[0]),
    "group_mode": lambda f: f.groupby("deck").port.transform(lambda group: group.fillna(group.mode()[0])),
    "latest_date": lambda f: f.born.fillna(f.born.max()),
    "zero_as_missing": lambda f: f.fare.mask(f.fare == 0, f.fare.median()),
    "negative_as_missing": lambda f: f.age.mask(f.age < 0).ffill(),
    "unseen_level": lambda f: f.deck.map({"A": 1.0, "B": 2.0, "C": 3.0}).pipe(lambda code: code.fillna(code.mean())),
    "outlier": lambda f: f.fare.mask(f.fare > 5000, f.fare.median()),
    "duplicates": lambda f: f.fare / f.groupby(["fare", "born"]).age.transform("size"),
}


@pytest.mark.usefixtures("no_subprocess")
@pytest.mark.parametrize("name", BATCH_DEPENDENT_COLUMNS)
def test_batch_dependence_that_no_training_row_shows_is_refused(name):
    with pytest.raises(stackrun.InputError, match="values of 'new' that depend on the other rows"):
        prepare_function(lambda frame: frame.assign(new=BATCH_DEPENDENT_COLUMNS[name](frame)))


@pytest.mark.usefixtures("no_subprocess")
@pytest.mark.slow
def test_batch_dependence_is_refused_in_a_wide_table():
    extra_columns = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 60))).add_prefix("x")

    def fill_fare(frame):
        return frame.assign(fare=fill_by_group(frame), sign=frame.filter(like="x").astype(int).sum(axis=1))

    with pytest.raises(stackrun.InputError, match="values of 'fare' that depend on the other rows"):
        prepare_function(fill_fare, make_frame().join(extra_columns))


@pytest.mark.slow
def test_row_independent_functions_are_accepted():
    rates = pd.DataFrame({"deck": list("ABC"), "rate": [1.0, 2.0, 3.0]})
    weights = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)

    def add_columns(frame):
        start_time = time.time()
        frame = frame.merge(rates, how="left")
        frame["days"] = (pd.Timestamp("2025-01-01") - frame.born).dt.days
        frame["epoch"] = (frame.born.to_numpy() - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
        frame["filled"] = frame.fare.fillna(frame.deck.map({"A": 10.0, "B": 20.0})).fillna(frame.age).clip(0, 500)
        frame["suffix"] = frame.port.str.split("t", expand=True)[1] + frame.deck
        frame["band"] = pd.cut(frame.age, [0, 30, 60, 120])
        frame["projection"] = (frame[["fare", "age"]].to_numpy(np.float32) @ weights).sum(axis=1)
        frame["by_row"] = frame.apply(lambda row: row.fare if row.port == "today" else row.age, axis=1)
        for name in {"fare", "age"}:
            frame[f"log_{name}"] = np.log1p(frame[name])
        logging.getLogger("features").info("%s: %.1f s", pd.Timestamp.now(), time.time() - start_time)
        return frame

    prepared = prepare_function(add_columns)
    assert {"rate", "days", "projection", "log_age"} <= {
        column.name for column in prepared.source.schema.feature_columns
    }
    assert "unsteady_feature" not in [notice.kind for notice in prepared.warnings]


@pytest.mark.parametrize(
    ("module_code", "expression", "expected_message"),
    [
        ("", "(pd.to_datetime('today') - frame.born).dt.days", "my.add reads the clock"),
        ("def get_year(): return time.gmtime().tm_year", "get_year() - frame.born.dt.year", "my.add reads the clock"),
        ("TODAY = datetime.date.today()", "TODAY.year - frame.born.dt.year", "my.add reads the clock"),
        ("", "frame.born.fillna(pd.Timestamp.now()).dt.year - frame.age", "my.add reads the clock"),
        ("", "frame.born.clip(upper=pd.Timestamp.now())", "my.add reads the clock"),
        ("", "(np.datetime64('today') - frame.born).dt.days", "reads the clock at line 5 of my.py"),
        ("WEIGHT = np.random.rand()", "frame.fare * WEIGHT", "unseeded random numbers"),
        ("def encode(text): return hash(text) % 1000", "frame.deck.map(encode)", "in each Python process"),
    ],
)
@pytest.mark.slow
def test_clock_and_process_dependence_is_refused(project, module_code, expression, expected_message):
    project.write("my.py", f"{IMPORTS}{module_code}\ndef add(frame):\n    return frame.assign(new={expression})\n")
    output = project.try_fit(make_frame(), features=["my.add"])
    assert output.assert_failed()
    assert expected_message in " ".join(output.err.split())


@pytest.mark.slow
def test_only_a_file_that_is_read_in_each_call_gets_a_notice(project):
    project.write("rates.csv", "deck,rate\nA,1\nB,2\nC,3\n")
    code = """
def read_rates():
    return pd.read_csv("rates.csv").set_index("deck").rate

RATES = read_rates()

def add_from_import(frame):
    assert (frame.born.dropna() < pd.Timestamp.now()).all()
    with open("calls.log", "a") as log:
        print(datetime.datetime.now(), file=log)
    return frame.assign(first=frame.deck.map(RATES))

def add_from_file(frame):
    return frame.assign(second=frame.deck.map(read_rates()))
"""
    project.write("my.py", IMPORTS + code)
    run = project.fit(make_frame(), features=["my.add_from_import", "my.add_from_file"])
    (warning,) = (warning for warning in run.report["warnings"] if "reads the file" in warning)
    assert "my.add_from_file reads the file rates.csv" in warning


@pytest.mark.usefixtures("no_subprocess", "project")
def test_dependence_that_the_probes_miss_does_not_change_a_prediction():
    def replace_sentinel(frame):
        return frame.assign(fare=frame.fare.mask(frame.fare == 7777, frame.fare.median()))

    run = stackrun.fit(make_config(replace_sentinel), make_frame(), jobs=1)
    batch = make_frame()[:9].drop(columns="y").assign(fare=[1, 2, 4, 8, 7777, 16, 32, 64, 7777])
    expected = [run.predict(batch[index : index + 1])[0] for index in range(9)]
    np.testing.assert_allclose(run.predict(batch), expected)
    np.testing.assert_allclose(run.predict(batch[3:5].to_dict("records")), expected[3:5])

    schema_path = run.folder / "schema.json"  # an older run lacks the key, and keeps its predictions
    schema = json.loads(schema_path.read_text())
    del schema["verify_batches"]
    schema_path.write_text(json.dumps(schema))
    assert stackrun.load(run.folder).predict(batch)[4] == pytest.approx(run.predict(batch.assign(fare=16))[4])
