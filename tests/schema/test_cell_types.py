"""Dates, quantities and codes are parsed by their structure, and give the values that were written."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from stackrun import InputError
from stackrun.io.frames import convert_to_table
from stackrun.schema.row_reader import RowReader

EPOCH = datetime(1970, 1, 1)


def read_cells(project, cells, name="v", **dataset):
    frame = pl.DataFrame({name: list(cells), "y": ["a", "b"] * (len(cells) // 2)})
    return project.read(frame.write_csv(), **dataset)


def get_first_feature(source):
    return source.dataset.task.rows.values[:, 0]


def read_new_cells(source, cells, **overrides):
    return RowReader.from_schema(source.schema, overrides).read(convert_to_table(pl.DataFrame({"v": cells}))).values


def get_warnings(source):
    return {notice.kind: notice.text for notice in source.dataset.notices}


def make_timestamps(first_year=2015, year_count=9):
    minutes = np.random.default_rng(0).integers(year_count * 525_000, size=80)
    return [datetime(first_year, 1, 1) + timedelta(minutes=int(offset)) for offset in minutes]


def to_days(timestamps):
    return [(timestamp - EPOCH) / timedelta(1) for timestamp in timestamps]


@pytest.mark.parametrize(
    "template",
    [
        *("%d.%m.%y", "%m.%d.%Y", "%d. %m. %Y", "%Y.%m.%d.", "%y.%m.%d", "%y/%m/%d", "%d-%m-%y", "%Y%m%d", "%d%b%Y"),
        *("%d%b%y", "%d%b%Y:%H:%M:%S", "%Y-%b-%d", "%A, %B %d, %Y", "%a %b %d %H:%M:%S %Y", "%d %B %Y at %I:%M %p"),
        *("%Y年%m月%d日", "%Y年%m月%d日 %H時%M分", "%Y년 %m월 %d일", "%Y%m%dT%H%M%S", "%Y%m%d%H%M%S", "%Y-%m-%d %H"),
        *("%Y-%m-%d-%H.%M.%S", "%d/%b/%Y:%H:%M:%S +0530", "%Y-%m-%d %H:%M:%S EST", "%Y-%m-%dT%H:%M:%S.%f-05:00"),
        *(
            "%Y-%m-%d %H:%M:%S",
            "%Y-%m-%dT%H:%M:%S+09:00",
            "%Y-%m-%d %H:%M",
            "%Y-%m",
            "%b %Y",
            "%m/%Y",
            "%Y年%m月",
            "%a %b %d %H:%M:%S +0000 %Y",
        ),
    ],
)
def test_date_matches_strptime(project, template):
    cells = [timestamp.strftime(template) for timestamp in make_timestamps()]
    source = read_cells(project, cells)
    assert source.schema.feature_columns[0].role == "date"
    np.testing.assert_allclose(get_first_feature(source), to_days(datetime.strptime(cell, template) for cell in cells))
    np.testing.assert_array_equal(read_new_cells(source, cells[:1]), source.dataset.task.rows.values[:1])


def test_weeks_and_unpadded_dates(project):
    dates = [timestamp.replace(hour=0, minute=0) for timestamp in make_timestamps()]
    unpadded = read_cells(project, [f"{timestamp.day}.{timestamp.month}.{timestamp:%y}" for timestamp in dates])
    np.testing.assert_array_equal(get_first_feature(unpadded), to_days(dates))
    weeks = read_cells(project, [timestamp.strftime("%G-W%V") for timestamp in dates])
    np.testing.assert_array_equal(
        get_first_feature(weeks), to_days(timestamp - timedelta(timestamp.weekday()) for timestamp in dates)
    )


@pytest.mark.parametrize("template", ["{}.{}.{}", "{} {} {}", "{0}{0}{0}-{1}{1}-{2}{2}{2}", "{}x{}x{}", "{}A-{}{}"])
def test_codes_with_three_fields_are_not_dates(project, template):
    cells = [template.format(1 + i % 3, 1 + i % 9, 10 + i % 4) for i in range(80)]
    assert read_cells(project, cells).schema.feature_columns[0].role in ("category", "text")


def test_two_digit_years_use_the_inferred_century_or_give_a_warning(project):
    births = [birth.replace(hour=0, minute=0) for birth in make_timestamps(1938, 66)]
    short, full = ([birth.strftime(template) for birth in births] for template in ("%m/%d/%y", "%m/%d/%Y"))
    guessed, inferred = read_cells(project, short), read_cells(project, short[:40] + full[40:])
    for values in (
        get_first_feature(guessed),
        get_first_feature(inferred),
        read_new_cells(read_cells(project, full), short)[:, 0],
    ):
        np.testing.assert_array_equal(values, to_days(births))
    assert f"{min(births).year} to {max(births).year}" in get_warnings(guessed)["guessed_century"]
    assert not get_warnings(inferred)
    assert read_new_cells(read_cells(project, short, century_start=2000), ["05/20/55"])[0, 1] == 2055
    assert read_new_cells(guessed, ["05/20/55"], century_start=2000)[0, 1] == 2055


def test_hour_is_local_and_time_order_is_utc(project):
    source = read_cells(project, ["2024-01-01 09:00+09:00", "2024-01-01 03:00-05:00"] * 2, time="v")
    assert source.dataset.task.rows.values[:2, -1].tolist() == [9, 3]
    assert np.diff(source.dataset.task.targets.times)[0] == 8 * 3600
    typed = pl.Series([datetime(2024, 1, 1, 9)]).dt.replace_time_zone("Asia/Seoul")
    assert read_new_cells(source, typed)[0, -1] == 9


def test_serial_dates_give_a_warning_and_never_mix_with_dates(project):
    dates = [day.date() for day in make_timestamps()]
    serials = [(day - datetime(1899, 12, 30).date()).days for day in dates]
    plain, declared, typed = (
        read_cells(project, serials),
        read_cells(project, serials, dates=["v"]),
        read_cells(project, dates),
    )
    assert "dataset.dates" in get_warnings(plain)["likely_dates"]
    for values in (
        declared.dataset.task.rows.values,
        read_new_cells(declared, dates),
        read_new_cells(typed, serials, dates=["v"]),
    ):
        np.testing.assert_array_equal(values, typed.dataset.task.rows.values)
    for source, cells in ((plain, dates), (typed, serials)):
        with pytest.raises(InputError, match=r"dataset\.dates"):
            read_new_cells(source, cells)


@pytest.mark.parametrize(
    ("format_cell", "get_expected"),
    [
        (lambda n: f"{n / 10} bhp", lambda n: n / 10),
        (lambda n: f"{n * 10:,}.5 sq ft", lambda n: n * 10 + 0.5),
        (lambda n: f"Rs. {n}.5 Lakh", lambda n: (n + 0.5) * 1e5),
        (lambda n: f"{n} bhp" if n % 5 else "null bhp" if n % 2 else "bhp", lambda n: n if n % 5 else np.nan),
        (lambda n: f"{n},5°C", lambda n: n + 0.5),
        (lambda n: f"{n % 9} year{'s' * (n % 9 != 1)}", lambda n: n % 9),
        (lambda n: f"{n}M" if n % 2 else f"${n}k", lambda n: n * (1e6 if n % 2 else 1e3)),
        (lambda n: f"{n} g" if n % 4 else f"{n}kg", lambda n: n * (1 if n % 4 else 1000)),
        (lambda n: f"{n // 60:02}:{n % 60:02}", lambda n: n * 60),
        (lambda n: (EPOCH + timedelta(minutes=n)).strftime("%I:%M %p"), lambda n: n * 60),
        (lambda n: f"{n // 60}h {n % 60}m" if n % 3 else f"{n}m", lambda n: n * 60),
        (lambda n: f"PT{n // 60}H{n % 60}M", lambda n: n * 60),
        (lambda n: str(timedelta(hours=n)), lambda n: n * 3600),
        (lambda n: str(timedelta(seconds=n * 5)).removeprefix("0:"), lambda n: n * 5),
    ],
)
def test_quantities_are_numbers(project, format_cell, get_expected):
    numbers = np.random.default_rng(0).integers(1, 1400, size=79).tolist()
    source = read_cells(project, [*map(format_cell, numbers), "n/a"])
    np.testing.assert_allclose(get_first_feature(source), [*map(get_expected, numbers), np.nan])
    np.testing.assert_array_equal(read_new_cells(source, [format_cell(numbers[0])])[0], get_first_feature(source)[:1])
    with pytest.raises(InputError, match="'7 mph'"):
        read_new_cells(source, ["7 mph"])


def test_mixed_units_are_a_category_and_rare_words_are_rejected(project):
    assert (
        read_cells(project, [f"{i % 30}{'ACDEF'[i % 5]}" for i in range(80)]).schema.feature_columns[0].role
        == "category"
    )
    with pytest.raises(InputError, match="'Varies'"):
        read_cells(project, [f"{i % 30}M" if i % 9 else "Varies" for i in range(80)])


def test_zero_padded_codes_match_without_their_padding(project):
    source = read_cells(project, ["00501", "10001", "02134", "94110"] * 5)
    assert source.schema.feature_columns[0].levels == ["00501", "02134", "10001", "94110"]
    assert read_new_cells(source, [2134, 501])[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("trained", [["False", "True"], [0, 1], ["no", "yes"]])
@pytest.mark.parametrize("new_cells", [[False, True], ["FALSE", "TRUE"], [0, 1], [0.0, 1.0]])
def test_true_is_one(project, trained, new_cells):
    assert read_new_cells(read_cells(project, trained * 2), new_cells)[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("cells", [[True], [timedelta(1)], [EPOCH.time()], [EPOCH], [[1.0]]])
def test_non_numeric_dtype_is_rejected_for_a_numeric_column(project, cells):
    with pytest.raises(InputError, match="'v'"):
        read_new_cells(read_cells(project, [1.5, 2.5]), cells)


@pytest.mark.parametrize("scale", [1e-300, 1e-10, 1e45, 1e300])
def test_any_scale_is_kept(project, scale):
    numbers = np.random.default_rng(0).normal(size=40)
    source = project.read(pl.DataFrame({"v": numbers * scale, "y": numbers * scale}).write_csv())
    np.testing.assert_array_equal(source.dataset.task.targets.values, numbers * scale)
    ratios = get_first_feature(source) / numbers
    assert 0.1 < ratios[0] < 10
    np.testing.assert_allclose(ratios, ratios[0])


def test_float32_overflow_is_counted(project):
    assert "1 in 'v'" in get_warnings(read_cells(project, [1.5, 2.5, 3.5, 1e300]))["too_large"]


@pytest.mark.parametrize("letters", ["的一是不了人我在有他这中大来上", "あいうえおかきくけこ", "กขคงจฉชซญดตถ"])
def test_text_without_spaces_is_text_and_short_names_are_not(project, letters):
    random = np.random.default_rng(0)
    for length, role in ((20, "text"), (3, "category")):
        cells = ["".join(random.choice(list(letters), length)) for _ in range(40)]
        assert read_cells(project, cells * 2).schema.feature_columns[0].role == role


def test_one_error_lists_every_unparsed_value(project):
    rows = "".join(f"{i}.5,{i}.25,{i % 2}\n" for i in range(40))
    with pytest.raises(InputError, match=r"(?s)'tbd'.*'ask' \(line 43\).*'lost'.*'void'.*column 'b': 'oops'"):
        project.read("a,b,y\n" + rows + "tbd,1,1\nask,1,1\nlost,oops,0\nvoid,1,1\n")


def test_similar_levels_give_a_warning(project):
    assert "'Oslo' and 'oslo.'" in get_warnings(read_cells(project, ["Oslo", "oslo.", "Rome", "Rome"]))["alike_levels"]


def test_time_dtype_matches_its_text_form(project):
    times = [timestamp.time() for timestamp in make_timestamps()]
    source = read_cells(project, [timestamp.strftime("%H:%M") for timestamp in times])
    np.testing.assert_array_equal(read_new_cells(source, times)[:, 0], get_first_feature(source))


@pytest.mark.parametrize("template", ["%b-%y", "%B/%y", "%b '%y", "%b%y"])
def test_a_month_with_a_two_digit_year_is_its_first_day(project, template):
    cells = [timestamp.strftime(template) for timestamp in make_timestamps(1995, 25)]
    source = read_cells(project, cells)
    np.testing.assert_array_equal(
        get_first_feature(source), to_days(datetime.strptime(cell, template) for cell in cells)
    )
    np.testing.assert_array_equal(read_new_cells(source, cells[:1]), source.dataset.task.rows.values[:1])


@pytest.mark.parametrize(
    "cells",
    [
        [timestamp.strftime("%b-%d") for timestamp in make_timestamps()],
        [f"{word}-{number}" for word in ("set", "market") for number in range(10, 20)],
        [f"{year}/{(year + 1) % 100:02}" for year in range(1999, 2013)],
        ["1D", "1W", "2W", "1M", "3M", "6M"],
        [f"{hour:02}:00-{hour + 2:02}:00" for hour in range(10)],
    ],
)
def test_false_months_and_durations_are_a_category(project, cells):
    assert read_cells(project, cells * 2).schema.feature_columns[0].role == "category"


@pytest.mark.parametrize("template", ["{}'{}\"", "{}' {}''", "{}'{}", "{} ft {} in", "{}\u2032{}\u2033"])
def test_feet_and_inches_are_inches(project, template):
    source = read_cells(project, [*(template.format(*divmod(inches, 12)) for inches in range(58, 79)), "6'"])
    assert get_first_feature(source).tolist() == [*range(58, 79), 72]
    assert read_new_cells(source, [template.format(5, 11)]).tolist() == [[71]]


@pytest.mark.parametrize("template", ["%H:%M:00+02:00", "%H:%M:00-0500", "%H:%MZ", "%I:%M %p EST", "%H:%M UTC+9"])
def test_time_of_day_ignores_its_zone(project, template):
    source = read_cells(project, [timestamp.strftime(template) for timestamp in make_timestamps()])
    assert get_first_feature(source).tolist() == [
        timestamp.hour * 3600 + timestamp.minute * 60 for timestamp in make_timestamps()
    ]


@pytest.mark.parametrize(
    ("levels", "typed"),
    [
        (["0 microseconds", "5400000000 microseconds"], [timedelta(0), timedelta(minutes=90)]),
        (["-1500000000 nanoseconds", "90000000000000 nanoseconds"], [timedelta(seconds=-1.5), timedelta(hours=25)]),
        (["0 days 01:00:00", "2 days 00:00:00"], [timedelta(hours=1), timedelta(2)]),
        (["1970-01-01 00:00:00.000", "1970-01-02 00:00:00.000"], [EPOCH.date(), EPOCH.date() + timedelta(1)]),
        (["1970-01-01 00:00:00", "1970-01-01 10:00:00"], [EPOCH, EPOCH.replace(hour=10)]),
        (["1899-12-31 00:00:00.000", "1899-12-31 10:00:00.000"], [EPOCH.time(), EPOCH.replace(hour=10).time()]),
    ],
)
def test_temporal_dtypes_match_their_text_levels(project, levels, typed):
    """Format 1 stored pandas durations, and a sheet's dates, in such spellings."""
    assert read_new_cells(read_cells(project, levels * 2, categories=["v"]), typed[::-1])[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("name", ["candidate_votes", "birth_weight", "balance_at_close", "spent_on_ads"])
def test_date_word_inside_a_column_name_gives_no_warning(project, name):
    numbers = [3100 + 37 * index for index in range(40)]
    assert not get_warnings(read_cells(project, numbers, name))
    assert "likely_dates" in get_warnings(read_cells(project, numbers, "created_at"))


def test_unix_time_warning_depends_on_the_models(project):
    data = pl.DataFrame({"timestamp": [int(day * 86400) for day in to_days(make_timestamps())], "y": ["a", "b"] * 40})

    def run_check(dataset=None, **keys):
        return project.run_cli("check", project.write_config(data.write_csv(), dataset, **keys))

    plain, derived = run_check(), run_check(base_models="auto")
    assert "plain numbers" in plain.out + plain.err
    assert "Only models that derive" in derived.out + derived.err
    assert "likely_dates" not in get_warnings(project.read(data.write_csv(), time="timestamp"))


def test_mixed_currencies_give_a_warning(project):
    assert "$, €" in get_warnings(read_cells(project, ["$5", "€7", "$9.50", "€11"]))["mixed_currencies"].replace(
        " and", ","
    )
    assert not get_warnings(read_cells(project, ["$5", "7", "$9.50", "$11"]))
