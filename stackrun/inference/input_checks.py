"""Detect broken input: a feature column that has become missing or constant, or lies far outside its training range."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stackrun.core.task import Rows
from stackrun.errors import Notice, format_count
from stackrun.inference.profile import ColumnProfile, Profile, compute_sample_size, extract_numeric_columns
from stackrun.report.formatting import SECONDS_PER_DAY, format_amount, format_percent, to_date
from stackrun.schema.definition import Column, Schema

MIN_ROW_COUNT = 10
_MIN_LOG_RATIO = 14.0  # a log likelihood ratio that chance reaches about once in a million tests
_MIN_MISSING_RATE_INCREASE = 0.25
_MIN_OUTLIER_RATE = 0.02
_DATE_MARGIN_SECONDS = 30 * 365 * SECONDS_PER_DAY
_MAX_LISTED_COLUMNS = 8


def compute_log_likelihood_ratio(
    rate: np.ndarray | float, size: float, other_rate: np.ndarray | float, other_size: float
) -> np.ndarray:
    """Return the evidence that two binomial samples differ. Chance reaches x with a probability below exp(-x)."""
    pooled = np.clip((rate * size + other_rate * other_size) / (size + other_size), 1e-12, 1 - 1e-12)
    return size * _compute_divergence(rate, pooled) + other_size * _compute_divergence(other_rate, pooled)


def _compute_divergence(rate: np.ndarray | float, reference: np.ndarray) -> np.ndarray:
    """Return the Kullback-Leibler divergence of two Bernoulli distributions. scipy.special is slow to import."""
    pairs = ((rate, reference), (1 - rate, 1 - reference))
    first, second = (share * np.log(np.maximum(share, 1e-300) / expected) for share, expected in pairs)
    return first + second


@dataclass(frozen=True)
class ColumnSample:
    """A sample of one column of new data."""

    column: Column
    values: np.ndarray  # the non-missing ones, in the units of `extract_numeric_columns`
    row_count: int  # of the sample, including missing values
    missing_rate: float
    unseen_rate: float  # the share of rows with a level that training lacked

    def format_value(self, value: float) -> str:
        if self.column.role == "category":
            return repr(self.column.levels[int(value)])
        if self.column.role == "date":
            return str(to_date(value))
        return format_amount(value, 4)

    def format_range(self, values: np.ndarray | list[float]) -> str:
        return " to ".join(dict.fromkeys(map(self.format_value, (np.min(values), np.max(values)))))


class FileSample:
    """A uniform random sample of a file's rows, collected chunk by chunk."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.row_count = schema, 0
        self._chunks: list[Rows] = []
        self._nan_counts: np.ndarray | int = 0
        self._rate = 1.0

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def add(self, rows: Rows) -> None:
        self.row_count += len(rows)
        self._nan_counts = self._nan_counts + np.isnan(rows.values).sum(axis=0)
        if self.row_count >= MIN_ROW_COUNT and self.row_count * self._rate > (max_size := compute_sample_size(rows)):
            rate = max_size / self.row_count
            self._chunks = [self._sample_rows(self.get_rows(), rate / self._rate)] if self._chunks else []
            self._rate = rate
            rows = self._sample_rows(rows, rate)
        self._chunks.append(rows)

    def _sample_rows(self, rows: Rows, rate: float) -> Rows:
        return rows[np.flatnonzero(self._rng.random(len(rows)) < rate)]

    def get_rows(self) -> Rows:
        return Rows.concatenate(self._chunks)

    def iter_columns(self, unseen_counts: Mapping[str, int]) -> Iterator[ColumnSample]:
        """`unseen_counts` has the number of unseen levels by column. Rows store those as NaN, like missing values."""
        rows, nan_counts = self.get_rows(), np.asarray(self._nan_counts)
        cells = extract_numeric_columns(self.schema, rows)
        categories = {feature.column: feature for feature in self.schema.features if feature.kind == "category"}
        for column in self.schema.feature_columns:
            values = cells[column.name][~np.isnan(cells[column.name])]
            missing_rate, unseen_count = 1 - len(values) / len(rows), unseen_counts.get(column.name, 0)
            if unseen_count:  # use exact counts, or sampling error would look like missing values
                index = rows.get_index(categories[column.name])
                empty_level_rate = np.mean(rows.values[:, index] == 0) if column.levels[:1] == [""] else 0
                missing_rate = min(1.0, float((nan_counts[index] - unseen_count) / self.row_count + empty_level_rate))
            yield ColumnSample(column, values, len(rows), missing_rate, unseen_count / self.row_count)


def find_anomaly(profile: Profile, sample: ColumnSample) -> tuple[str, str] | None:
    """Return the kind of anomaly in `sample`, and a description that follows the column's name in a sentence."""
    trained, values, role = profile.columns[sample.column.name], sample.values, sample.column.role
    if _has_excess_missing_values(profile, trained, sample):
        return "blank", describe_missing_rate(trained, sample)
    if not trained.values or len(values) < MIN_ROW_COUNT or role == "text":
        return None
    if role != "category" and _is_out_of_range(profile, trained, values):
        new_range, trained_range = sample.format_range(values), sample.format_range(trained.values)
        return "range", f"is far from its usual range: it holds {new_range}, and training had {trained_range}"
    if role == "number" and trained.values[0] >= 0 and len(negative := values[values < 0]):
        rate = len(negative) / len(values)
        if np.ptp(negative) == 0 and _is_significant(profile, trained, rate, len(values)):  # a sentinel, such as -999
            sentinel = sample.format_value(negative[0])
            return "range", f"is {sentinel} in {format_percent(rate)} of its cells, but was never negative"
    if role != "date" and not sample.unseen_rate and values.min() == values.max():
        mode_share = max(trained.shares) if role == "category" else float(np.diff(trained.shares, prepend=0).max())
        if (len(values) - 1) * min(trained.change_rate, 1 - mode_share) > 1.5 * _MIN_LOG_RATIO:
            return "constant", f"is {sample.format_value(values[0])} in every row that has it, but varied in training"
    return None


def describe_missing_rate(trained: ColumnProfile, sample: ColumnSample) -> str:
    extent = "every row" if sample.missing_rate == 1 else f"{format_percent(sample.missing_rate)} of the rows"
    return f"is missing in {extent}, against {format_percent(trained.missing_rate)} in training"


def _has_excess_missing_values(profile: Profile, trained: ColumnProfile, sample: ColumnSample) -> bool:
    old_rate, new_rate, effect = trained.missing_rate, sample.missing_rate, trained.missing_design_effect
    if new_rate <= old_rate or new_rate < min(old_rate + _MIN_MISSING_RATE_INCREASE, 1):
        return False
    ratio = compute_log_likelihood_ratio(old_rate, profile.sample_size / effect, new_rate, sample.row_count / effect)
    return bool(ratio > _MIN_LOG_RATIO)


def _is_significant(profile: Profile, trained: ColumnProfile, rate: float, value_count: int) -> bool:
    """Return whether `rate`, of a kind of value that training never had, exceeds what chance would give."""
    size = max(profile.sample_size * (1 - trained.missing_rate) / trained.design_effect, MIN_ROW_COUNT)
    return rate >= _MIN_OUTLIER_RATE and bool(compute_log_likelihood_ratio(0, size, rate, value_count) > _MIN_LOG_RATIO)


def _is_out_of_range(profile: Profile, trained: ColumnProfile, values: np.ndarray) -> bool:
    """Return whether `values` exceed the training range by more than its width, or have shrunk tenfold.

    A date or a sorted column, such as a counter, has a wider margin, because it keeps increasing.
    """
    low, high = trained.values[0], trained.values[-1]
    if low == high:
        return False
    if trained.role == "date":
        margin = max(high - low, _DATE_MARGIN_SECONDS)
    else:
        margin = max(high - low, trained.magnitude / 2) * (10 if trained.is_sorted else 1)
    outlier_rate = np.count_nonzero((values < low - margin) | (values > high + margin)) / len(values)
    if _is_significant(profile, trained, outlier_rate, len(values)):
        return True
    magnitudes = np.abs(values[values != 0])
    if trained.role == "date" or len(magnitudes) < MIN_ROW_COUNT:
        return False
    # Correlated rows can all be small by chance, and the first rows of a sorted column always are.
    factor = 10 if len(magnitudes) / trained.design_effect >= 2 * MIN_ROW_COUNT else 25
    threshold = max(0 if trained.is_sorted else trained.magnitude / factor, low / 3)
    return bool(np.count_nonzero(magnitudes < threshold) >= 0.9 * len(magnitudes))


def find_anomalies(profile: Profile, sample: FileSample, unseen_counts: Mapping[str, int]) -> dict[str, str]:
    """Return the description of each anomaly, by column name."""
    anomalies = {column.column.name: find_anomaly(profile, column) for column in sample.iter_columns(unseen_counts)}
    return {name: anomaly[1] for name, anomaly in anomalies.items() if anomaly}


def build_anomaly_notices(anomalies: Mapping[str, str]) -> list[Notice]:
    lines = [f"{name!r} {description}." for name, description in anomalies.items()]
    if (omitted_count := len(lines) - _MAX_LISTED_COLUMNS) > 0:
        lines[_MAX_LISTED_COLUMNS:] = [f"There are such changes in {format_count(omitted_count, 'more column')}."]
    text = f"The input looks broken, so these predictions may be wrong. {' '.join(lines)}"
    return [Notice("broken_input", text)] if lines else []
