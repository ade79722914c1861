"""The profile of a run's columns, and the warnings about broken input."""

import warnings

import numpy as np
import pandas as pd
import pytest
from support import make_table

from stackrun.core.task import Rows
from stackrun.inference.input_checks import FileSample
from stackrun.inference.profile import QUANTILES, Profile


def make_customer_frame(row_count=600, seed=0, month=1):
    frame, rng = make_table(rows=row_count, seed=seed, mixed=True), np.random.default_rng(seed + 1)
    frame["income"] = rng.lognormal(10, 0.7, row_count).round()
    frame["joined"] = (pd.Timestamp(2024, month, 1) + pd.to_timedelta(rng.integers(28, size=row_count), "D")).astype(
        str
    )
    frame["note"] = [f"a note with number {number}" for number in rng.integers(10**6, size=row_count)]
    return frame


def collect_input_warnings(run, frame):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.predict(frame)
    return " ".join(
        str(warning.message) for warning in caught if getattr(warning.message, "kind", "") == "broken_input"
    )


def test_the_profile_has_quantiles_in_the_units_of_the_file(project):
    frame = make_customer_frame(201).assign(tiny=lambda frame: frame.x0 * 1e-9)
    profile = Profile.load(project.fit(frame, {"test_size": 0}).folder)
    seconds = (pd.to_datetime(frame.joined) - pd.Timestamp(0)).dt.total_seconds()
    for name, values in {"income": frame.income, "tiny": frame.tiny, "joined": seconds}.items():
        np.testing.assert_allclose(profile.columns[name].values, np.quantile(values, QUANTILES))
    assert profile.columns["colour"].missing_rate == pytest.approx(frame.colour.isna().mean())


def test_broken_columns_are_named_and_valid_rows_give_no_warning(project):
    run, later = project.fit(make_customer_frame()), make_customer_frame(300, 5, month=9)
    assert [collect_input_warnings(run, later.head(rows)) for rows in (1, 2, 10, 30, 300)] == [""] * 5
    assert not collect_input_warnings(run, later.assign(income=later.income - 15_000))  # a shift, not an anomaly
    assert not collect_input_warnings(run, later.assign(joined="2024-10-01"))
    assert not collect_input_warnings(run, later.head(1).assign(income=1e12, colour=None))
    for change, expected_message in [
        ({"income": np.nan}, "'income' is missing in every row, against 0%"),
        ({"income": later.income.where(later.index % 4 > 0, -999)}, "'income' is -999 in 25% of its cells"),
        ({"colour": None}, "'colour' is missing in every row, against 9%"),
        ({"note": ""}, "'note' is missing in every row"),
        ({"joined": None}, "'joined' is missing in every row"),
        ({"x0": later.x0.where(later.x1 > 0)}, f"'x0' is missing in {(later.x1 <= 0).mean():.0%} of the rows"),
        ({"x1": 0}, "'x1' is 0 in every row"),
        ({"colour": "red"}, "'colour' is 'red' in every row"),
        ({"income": later.income * 100}, "'income' is far from its usual range"),
        ({"income": later.income / 1000}, "'income' is far from its usual range"),
        ({"joined": "1971-03-05"}, "it holds 1971-03-05, and training had 2024-01-01 to 2024-01-28"),
    ]:
        assert expected_message in collect_input_warnings(run, later.assign(**change))
    assert not collect_input_warnings(run, later.assign(colour="mauve"))  # unseen levels have a separate warning
    assert "'x1' is 0 in every row" in collect_input_warnings(run, later.assign(x1=0).head(50).to_dict("records"))
    output = project.run_cli("predict", "latest", project.write("later.csv", later.assign(x0=None)))
    assert len(output.parse_csv()) == 300
    assert "'x0' is missing" in output.err


def test_columns_that_follow_the_calendar_give_no_warning_next_month(project):
    frame = make_table("regression", 1300).assign(step=np.arange(1300) + 7, month=np.arange(1300) // 100 % 12 + 1)
    run = project.fit(frame.head(500), {"time": "step"})
    assert not collect_input_warnings(run, frame.tail(100))


def test_a_long_file_is_sampled_evenly():
    sample = FileSample(None)
    for start in range(0, 200_000, 7000):
        sample.add(Rows.from_numbers(np.arange(start, start + 7000.0)[:, None]))
    values = sample.get_rows().values[:, 0]
    assert 9500 < len(values) < 10_500
    np.testing.assert_allclose(np.quantile(values, [0.1, 0.5, 0.9]) / sample.row_count, [0.1, 0.5, 0.9], atol=0.02)


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: frame.to_dict("records")])
def test_columns_that_only_an_included_run_reads_get_their_warnings(project, convert):
    data, later = make_table(mixed=True), make_table(mixed=True, seed=1)
    inner = project.fit(data, base_models=["logistic_regression"])
    members = ["knn", {"run": str(inner.folder)}]
    outer = project.fit(data, {"drop": ["x0", "colour"]}, base_models=members, strategies=["soft_voting"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outer.predict(convert(later), "soft_voting")
        assert not caught
        outer.predict(convert(later.assign(x0=np.nan, colour="pink")), "soft_voting")
    messages = {warning.message.kind: str(warning.message) for warning in caught}
    assert "'x0' is missing in every row" in messages["broken_input"]
    assert "200 in 'colour'" in messages["unseen_categories"]
