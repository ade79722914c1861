"""Input whose format or values suggest the wrong interpretation."""

import numpy as np
import pandas as pd
import pytest
from support import make_table, read_stored_values

from stackrun.io import delimited

RNG = np.random.default_rng(0)
SERIAL_DATES = RNG.integers(37_000, 49_000, 200)


@pytest.mark.parametrize("block", [800, 1_000_000])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_repeated_header_is_left_out(project, monkeypatch, task, block):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", block)
    data = make_table(task, mixed=True)
    joined = data[:120].to_csv(index=False) + "\ufeff" + data[120:].to_csv(index=False)
    plain, read = project.read(data.to_csv(index=False)), project.read(joined)
    np.testing.assert_array_equal(read.dataset.task.rows.values, plain.dataset.task.rows.values)
    assert read.schema.classes == plain.schema.classes
    assert any("header is repeated. The first is on line 122" in str(notice) for notice in read.dataset.notices)
    run = project.fit(data)
    with pytest.warns(UserWarning, match="header is repeated"):
        np.testing.assert_array_equal(run.predict(project.write("joined.csv", joined)), run.predict(data))


def test_a_row_that_equals_the_column_names_by_chance_is_kept(project):
    rng = np.random.default_rng(0)
    baskets = pd.DataFrame({name: rng.choice([name, "n"], 100) for name in ("milk", "bread", "y")})
    assert len(project.read(baskets, header_line=1).dataset.task.rows) == 100


@pytest.mark.parametrize(
    ("name", "values", "is_date"),
    [
        ("salary", SERIAL_DATES, False),
        ("price", SERIAL_DATES + RNG.integers(100, size=200) / 100, False),
        ("wind speed", SERIAL_DATES + RNG.random(200), False),
        ("v", SERIAL_DATES // 100 * 100, False),
        ("order date", SERIAL_DATES, True),
        ("hired", SERIAL_DATES, True),
        ("contract_end", SERIAL_DATES, True),
        ("visit", np.sort(SERIAL_DATES), True),
        ("visit", SERIAL_DATES // 7 * 7, True),
        ("visit", SERIAL_DATES + RNG.integers(1440, size=200) / 1440, True),
    ],
)
def test_numbers_in_the_range_of_dates_need_another_sign(project, name, values, is_date):
    notices = project.read(make_table().assign(**{name: values})).dataset.notices
    assert any(notice.kind == "likely_dates" for notice in notices) == is_date


@pytest.mark.parametrize(("labels", "constant"), [("abc", "c"), ((1, 2, 3), 1), ((True, False, False), True)])
def test_a_constant_classifier_takes_the_users_label(project, labels, constant):
    data = make_table("multiclass").assign(y=lambda frame: frame.y.map(dict(zip("abc", labels, strict=True))))
    dummy = {"model": "sklearn.dummy.DummyClassifier", "params": {"strategy": "constant", "constant": constant}}
    bagged = {"model": "bagging", "params": {"estimator": dummy, "n_estimators": 2}}
    run = project.fit(data, base_models=[dummy, bagged], strategies=[])
    for name in ("DummyClassifier", "bagging"):
        assert set(run.predict(data, name)) == {constant}
        assert read_stored_values(run, name)[:, run.classes.index(str(constant))].min() == 1
    dummy["params"]["constant"] = "other"
    assert project.try_fit(base_models=[dummy]).assert_failed("params.constant", "there is no class 'other'")


def test_nested_folds_say_how_many_groups_they_have(project):
    data = make_table().assign(site=np.arange(200) % 5)
    config = project.write_config(data, {"group": "site", "test_size": 0}, folds=5, evaluation="nested")
    for command in ("check", "fit"):
        assert project.run_cli(command, config).assert_failed(
            "nested splits", "fold 1 are only 4 groups", "Use fewer folds"
        )
    assert project.run_cli("check", config, "--set", "folds=3").status == 0
