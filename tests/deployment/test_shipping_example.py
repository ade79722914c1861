"""The shipped example.py and the docs' example read a file as the run does. `Run.predict` is the oracle."""

import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, make_table

import stackrun
from stackrun.deployment.parity_samples import to_input_arrays
from stackrun.inference.predictor import Predictor

pytestmark = pytest.mark.filterwarnings("ignore::stackrun.errors.Notice")
ROW_COUNT = 240
DOCS_EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/shipping.md").read_text("utf-8"), re.DOTALL)[1]
RANDOM = np.random.default_rng(0)
TIMESTAMPS = pd.Timestamp("2020") + pd.to_timedelta(RANDOM.integers(900 * 24 * 60, size=ROW_COUNT), "min")
COUNTS = RANDOM.integers(1, 60, size=ROW_COUNT)


def fit_linear_model(project, data, dataset=None):
    """Fit ridge, whose prediction changes with every input."""
    data = data.assign(y=np.random.default_rng(1).normal(size=ROW_COUNT))
    return project.fit(data, dataset, base_models=["ridge"], folds=2)


def assert_inputs_match(run, card, path):
    predictor = Predictor(run.folder)
    expected = to_input_arrays(predictor.read_rows(next(predictor.iter_chunks(Path(path)))), predictor.schema)
    inputs = runpy.run_path("model/example.py")["read_inputs"](path, card)
    assert inputs.keys() == expected.keys()
    for name, values in inputs.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    ("separator", "decimal", "encoding", "later_encoding"),
    [
        (",", ".", "utf-8", "utf-8-sig"),
        (";", ",", "cp1252", "cp1252"),
        (";", ",", "cp1252", "utf-8"),
        ("\t", ",", "utf-16", "utf-16"),
        ("|", ".", "cp949", "cp949"),
    ],
)
def test_the_docs_example_matches_predict(project, separator, decimal, encoding, later_encoding):
    random = np.random.default_rng(2)
    words = ["서울특별시", "부산광역시", "대구광역시"] if encoding == "cp949" else ["Köln", "München", "Zürich"]
    data = pd.DataFrame(
        {
            "day": TIMESTAMPS.strftime("%d/%m/%Y"),
            "veneer": random.choice(["None", "Brick", "NA", ""], ROW_COUNT),
            "code": random.choice(["00007", "7", "00012", "12"], ROW_COUNT),
            "city": random.choice(words, ROW_COUNT),
            "amount": np.where(COUNTS % 9, random.normal(size=ROW_COUNT).round(2), np.nan),
            "y": np.where(TIMESTAMPS.month > 6, "yes", "no"),
        }
    )
    options = {"sep": separator, "decimal": decimal, "index": False}
    data.to_csv("train.csv", encoding=encoding, **options)
    data[TIMESTAMPS.day <= 12].drop(columns="y").to_csv("test.csv", encoding=later_encoding, **options)
    run = project.fit(base_models=["logistic_regression"], folds=2)
    card = run.ship("model", "logistic_regression")
    assert [column["name"] for column in card["inputs"]] == list(data)[:-1]
    assert card["inputs"][0]["formats"] == ["ISO8601", "%d/%m/%Y"]
    namespace = {}
    exec(DOCS_EXAMPLE, namespace)
    np.testing.assert_allclose(namespace["probabilities"], run.predict_proba("test.csv", card["result"]), atol=1e-4)
    assert namespace["labels"].tolist() == run.predict("test.csv", card["result"]).tolist()


@pytest.mark.slow
def test_date_formats_are_inferred_from_the_training_file(project):
    formats = ["%Y%m%d", "%m/%d/%Y %I:%M %p", "%d.%m.%y", "%d/%m/%Y %H:%M:%S", "%B %d, %Y", "%a %d-%b-%y", "%m/%Y"]
    formats += ["%Y-%m-%dT%H:%M:%S+02:00", "%Y/%m/%d %H:%M", "%Y년 %m월 %d일"]
    data = pd.DataFrame({f"date{index}": TIMESTAMPS.strftime(pattern) for index, pattern in enumerate(formats)})
    data["birth"] = (TIMESTAMPS - pd.DateOffset(years=70)).strftime("%d/%m/%y")
    months = "Ocak Şubat Mart Nisan Mayıs Haziran Temmuz Ağustos Eylül Ekim Kasım Aralık".split()  # noqa: RUF001, SIM905
    data["turkish"] = [f"{timestamp.day} {months[timestamp.month - 1]} {timestamp.year}" for timestamp in TIMESTAMPS]
    data.iloc[::17, 1:] = "n/a"
    run = fit_linear_model(project, data)
    project.write("test.csv", data[TIMESTAMPS.day <= 12])
    assert_inputs_match(run, run.ship("model", "ridge"), "test.csv")


def test_number_formats_are_inferred_from_the_training_file(project):
    data = pd.DataFrame(
        {
            "price": [f"${count * 137.25:,.2f}" for count in COUNTS],
            "balance": [f"({count})" if count % 3 else f"{count}" for count in COUNTS],
            "rate": [f"{count - 9}%" for count in COUNTS],
            "power": [f"{count}.5 bhp" if count % 9 else "null bhp" for count in COUNTS],
            "mass": [f"{count} kg" if count % 3 else f"{count} g" for count in COUNTS],
            "views": [f"{count}.1{'kM'[count % 2]}" for count in COUNTS],
            "duration": [f"{count % 5}h {count}m" for count in COUNTS],
            "clock": TIMESTAMPS.strftime("%H:%M:%S"),
            "plain": [f"{(count - 30) * 1e-7}" if count % 7 else "unrecorded" for count in COUNTS],
        }
    )
    run = fit_linear_model(project, data, {"missing": ["Unrecorded"]})
    card = run.ship("model", "ridge")
    assert card["inputs"][2]["formats"] == {"#%": [0.01]}
    assert_inputs_match(run, card, "train.csv")
    project.write("test.csv", data.assign(rate=9))
    with pytest.raises(ValueError, match=r"test\.csv, line 2, column 'rate': '9' has none of the formats"):
        runpy.run_path("model/example.py")["predict_file"]("test.csv")


def test_a_run_without_its_training_file_has_the_formats_of_its_schema(project):
    data = pd.DataFrame({"day": TIMESTAMPS.strftime("%m/%d/%Y"), "rate": [f"{count}%" for count in COUNTS]})
    run = fit_linear_model(project, data)
    Path("train.csv").unlink()
    project.write("test.csv", data[TIMESTAMPS.day <= 12])
    assert_inputs_match(run, run.ship("model", "ridge"), "test.csv")


@pytest.mark.slow
def test_columns_that_pass_through_a_feature_function_have_their_raw_formats(project):
    project.write("derived.py", "def add_square(frame):\n    return frame.assign(square=frame.power**2)\n")
    data = pd.DataFrame({"day": TIMESTAMPS.strftime("%d/%m/%Y"), "power": [f"{count} bhp" for count in COUNTS]})
    models = [{"model": "ridge", "preprocess": {"drop": ["square"]}}]
    run = project.fit(data.assign(y=COUNTS / 7 + TIMESTAMPS.month), base_models=models, features=["derived.add_square"])
    run.ship("model", "ridge")
    outputs = runpy.run_path("model/example.py")["predict_file"]("train.csv")
    np.testing.assert_allclose(outputs["prediction"], run.predict("train.csv", "ridge"), atol=1e-3)


def test_an_unsupported_format_is_reported_by_ship_and_refused_by_the_example(project):
    data = pd.DataFrame({"quarter": [f"{2000 + count // 4}-Q{count % 4 + 1}" for count in COUNTS], "count": COUNTS})
    run = fit_linear_model(project, data)
    with pytest.warns(stackrun.errors.Notice, match=r"example\.py refuses cells such as '20\d\d-Q\d' in 'quarter'"):
        run.ship("model", "ridge")
    process = subprocess.run([sys.executable, "model/example.py", "train.csv"], capture_output=True, text=True)
    assert process.returncode == 1 and "column 'quarter'" in process.stderr and "Traceback" not in process.stderr


def test_the_script_reads_a_file_without_a_header_and_applies_the_threshold_of_the_card(project):
    data = make_table(mixed=True)
    data.to_csv("train.csv", header=False, index=False)
    data.drop(columns="y").to_csv("test.csv", header=False, index=False)
    run = project.fit(
        dataset={"header": list(data), "positive": "a"}, base_models=["logistic_regression"], threshold=0.2
    )
    card = run.ship("model", "logistic_regression")
    assert (card["threshold"], card["positive"], card["minimum_onnxruntime"]) == (0.2, "a", "1.23")
    command = [sys.executable, "model/example.py", "test.csv"]
    output = pd.read_csv(io.StringIO(subprocess.run(command, capture_output=True, text=True, check=True).stdout))
    assert output["y"].tolist() == run.predict("test.csv", card["result"]).tolist()
    assert (output["y"] == "a").equals(output["proba_a"] >= card["threshold"])
