"""Dates with month and weekday names in any language."""

import subprocess
import sys
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from babel.dates import format_date

from stackrun.schema.dates import is_likely_date, parse_dates

DATES = [date(2021, 1, 27) + timedelta(17 * index) for index in range(44)]
LOCALES = [
    "tr",
    "pl",
    "cs",
    "ru",
    "el",
    "fi",
    "hu",
    "lt",
    "lv",
    "ca",
    "eu",
    "pt",
    "he",
    "ar_SY",
    "hi",
    "th",
    "vi",
    "zh",
]


def parse_to_days(cells):
    reading = parse_dates(pl.Series(cells), [])
    assert not reading.unparsed_values
    return reading.by_day_first[bool(reading.day_first)].astype("datetime64[s]").astype("datetime64[D]").tolist()


def make_frame(cells):
    return pd.DataFrame({"listed": cells, "y": np.arange(len(cells)) / 7})


@pytest.mark.parametrize("locale", LOCALES)
def test_locale_formats_are_read(locale):
    for length in ("full", "long", "medium"):
        cells = [format_date(day, length, locale) for day in DATES]
        assert is_likely_date(pl.Series(cells))
        assert parse_to_days(cells) == DATES
    months = [format_date(day, "LLLL y", locale) for day in DATES]
    assert parse_to_days(months) == [day.replace(day=1) for day in DATES]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("27 ARALIK 2022", "2022-12-27"),
        ("3 Subat 2022 Perşembe 14:30", "2022-02-03"),
        ("27 января 2022 \u0433.", "2022-01-27"),
        ("5 października 2022", "2022-10-05"),
        ("5 marraskuuta 2022", "2022-11-05"),
        ("3. Jänner 2022", "2022-01-03"),
        ("03-Mrz-2022", "2022-03-03"),
        ("Wednesday, Sept. 7th, 2022 at 10pm", "2022-09-07"),
        ("mar, 15 ene 2022", "2022-01-15"),
        ("1er février 2022", "2022-02-01"),
        ("27DEZ2022:10:00:00", "2022-12-27"),
        ("29 กุมภาพันธ์ พ.ศ. 2567", "2024-02-29"),
    ],
)
def test_single_date_is_read(cell, expected):
    assert parse_to_days([cell]) == [date.fromisoformat(expected)]


@pytest.mark.parametrize(("locale", "month"), [("hr", 10), ("pl", 11)])
def test_training_language_resolves_an_ambiguous_name(project, locale, month):
    run = project.fit(make_frame([format_date(day, "long", locale) for day in DATES]), base_models=["ridge"])
    assert run.predict({"listed": "5 listopada 2021"}) == run.predict({"listed": f"2021-{month}-05"})


def test_ambiguous_name_is_rejected(project):
    data = make_frame([f"{day} listopada 2021" for day in range(1, 29)])
    assert project.try_fit(data).assert_failed("line 2", "'1 listopada 2021' is ambiguous")


def test_error_does_not_claim_that_other_values_are_dates(project):
    output = project.try_fit(make_frame([f"{day} Qwertz 2021" for day in range(1, 29)]), {"dates": ["listed"]})
    assert output.assert_failed("'1 Qwertz 2021' is not a date")
    assert "other values are" not in output.err


@pytest.mark.parametrize("template", ["{} Ara 25", "Leden 20{}", "{} Main Street 2021", "SKU-{}", "34 KAS {}"])
def test_codes_with_a_month_of_another_language_are_not_dates(template):
    assert not is_likely_date(pl.Series([template.format(number) for number in range(10, 29)]))


def test_numeric_dates_and_identifiers_do_not_load_babel():
    program = """
import sys, polars as pl
from stackrun.schema.dates import is_likely_date
for cell in ("2024-01-31", "31 Jan 2024", "INV-2024-00017", "AB12", "12 Main Street, Springfield", "Room 101"):
    is_likely_date(pl.Series([cell]))
print("babel" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    "templates",
    [
        ["MacBook Pro {} 2016", "iPad Pro {} 2019", "iPad Gen {} 2021", "Surface Pro {} 2017"],
        ["iPhone {} Pro 64", "iPhone {} Pro 32"],
        ["Vol {}/2019", "Vol {}/2020"],
        ["This class excludes:\n- growing of rice, see {}.12", "Also excluded:\n- tea, see {}.27 and 01.28"],
    ],
)
def test_names_and_text_with_a_month_of_another_language_are_not_dates(project, templates):
    cells = [template.format(number) for template in templates for number in range(10, 29)]
    assert project.read(make_frame(cells * 2)).schema.feature_columns[0].role in ("category", "text")


@pytest.mark.parametrize("template", ["{} Ocak 2022", "January {}, 2022", "Perşembe, {} Oca 2022", "2022. január {}."])
def test_dates_within_one_month_are_dates(template):
    assert is_likely_date(pl.Series([template.format(day) for day in range(1, 29)]))
