"""The tables on which `auto`'s portfolio is learned: samples of real training rows, and synthetic tables."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from tables import Table, load_suite

MAX_HOLDOUT_ROWS = 3000

# (source, training rows, the quantile at which a numeric target becomes binary), by stage of successive halving.
STAGES: list[list[tuple[str, int, float | None]]] = [
    [("credit_data", 1500, None), ("Computers", 1500, None), ("phoneme", 1500, None), ("smooth", 800, None)],
    [("hpc_job", 1200, None), ("abalone", 1200, None), ("cells", 600, None)],
    [
        *(("star", 3000, None), ("rules", 2500, 0.8), ("california_housing", 2500, None), ("formula", 700, None)),
        *(("wa_churn", 700, None), ("ames", 900, None), ("gss_wages", 1500, None), ("baseball", 3000, 0.8)),
        *(("letter", 1500, None), ("interactions", 5000, 0.5), ("ratios", 3000, 0.85), ("nassCDS", 11_000, None)),
        *(("california_housing", 12_000, None), ("tate_text", 1200, None), ("complete", 2500, None)),
        *(("Wage", 600, None), ("covid_testing", 3000, None), ("Chem97", 11_000, 0.6)),
    ],
]

Sample = tuple[pd.DataFrame, np.ndarray]  # features, and the target


def _make_frame(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values).add_prefix("x")


def _add_noise(signal: np.ndarray, scale: float, random: np.random.Generator) -> np.ndarray:
    return (signal - signal.mean()) / signal.std() + random.normal(0, scale, len(signal))


def generate_smooth(row_count: int, random: np.random.Generator) -> Sample:
    """A draw from a Gaussian process with a length scale for each column, some of them on a grid."""
    values = random.uniform(-1, 1, (row_count, 7))
    values[:, :3] = np.round(values[:, :3] * 3) / 3
    frequencies = random.standard_t(4, (7, 200)) * np.array([1.5, 1, 0.5, 2, 1, 0.3, 0])[:, None]
    signal = np.cos(values @ frequencies + random.uniform(0, 2 * np.pi, 200)) @ random.normal(size=200)
    return _make_frame(values.round(3)), _add_noise(signal, 0.15, random)


def generate_formula(row_count: int, random: np.random.Generator) -> Sample:
    """A sum of saturating power laws of correlated positive columns, with a factor for a category."""
    values = np.exp(0.4 * (random.normal(size=(row_count, 8)) + random.normal(size=(row_count, 1))))
    powers = random.choice([-1, 0, 0, 0, 0.5, 1], (8, 5))
    levels = random.integers(0, 6, row_count)
    signal = np.log1p(np.exp(np.log(values) @ powers)) @ random.normal(size=5) * random.uniform(0.8, 1.2, 6)[levels]
    frame = _make_frame(values.round(2)).assign(kind=[f"k{level}" for level in levels])
    return frame, _add_noise(signal, 0.2, random)


def generate_rules(row_count: int, random: np.random.Generator) -> Sample:
    """A sum of conjunctions of thresholds on single columns."""
    values = random.normal(size=(row_count, 16))
    values[:, :5] = np.round(values[:, :5])
    signal = np.zeros(row_count)
    for _ in range(10):
        columns = random.choice(12, random.integers(2, 4), replace=False)
        margins = (values[:, columns] - random.normal(0, 0.6, len(columns))) * random.choice([-1, 1], len(columns))
        signal += random.normal() * (margins > 0).all(axis=1)
    return _make_frame(values.round(2)), _add_noise(signal, 0.5, random)


def generate_ratios(row_count: int, random: np.random.Generator) -> Sample:
    """Steps in ratios and differences of skewed columns that share a scale, with missing values."""
    values = np.exp(random.normal(size=(row_count, 1)) + 0.5 * random.normal(size=(row_count, 20)))
    signal = np.zeros(row_count)
    for _ in range(5):
        first, second, third = values[:, random.choice(14, 3, replace=False)].T
        ratio = (first - second * random.integers(0, 2)) / third
        signal += random.normal() * np.tanh(3 * (ratio - np.quantile(ratio, random.uniform(0.2, 0.8))))
    values[random.random(values.shape) < 0.02] = np.nan
    return _make_frame(values.round(3)), _add_noise(signal, 0.5, random)


def generate_interactions(row_count: int, random: np.random.Generator) -> Sample:
    """Effects of categories and their pairs, and of an entity that several columns identify together."""
    level_counts = random.choice([2, 3, 5, 8, 20], 14)
    entities = random.integers(0, row_count // 20, row_count)
    codes = random.integers(0, level_counts, (row_count, 14))
    codes[:, :6] = codes[entities, :6]
    signal = random.normal(size=row_count)[entities]
    for _ in range(12):
        first, second = random.choice(14, 2, replace=False)
        signal += 0.4 * random.normal(size=20)[codes[:, first]]
        signal += 0.4 * random.normal(size=(20, 20))[codes[:, first], codes[:, second]]
    return _make_frame(codes).map("v{}".format), _add_noise(signal, 0.6, random)


GENERATORS: dict[str, Callable[[int, np.random.Generator], Sample]] = {
    "smooth": generate_smooth,
    "formula": generate_formula,
    "rules": generate_rules,
    "ratios": generate_ratios,
    "interactions": generate_interactions,
}


def format_table_name(source: str, row_count: int) -> str:
    return f"{source}_{row_count}"


def write_table(source: str, row_count: int, quantile: float | None, suites: Sequence[Path], directory: Path) -> Table:
    """Write `row_count` training rows, and other rows as test rows. The suites' own test rows are never read."""
    name = format_table_name(source, row_count)
    if source in GENERATORS:
        frame, values = GENERATORS[source](row_count + MAX_HOLDOUT_ROWS, np.random.default_rng(row_count))
        frame, target, task = frame.assign(y=values), "y", "regression"
    else:
        table = next(table for suite in suites for table in load_suite(suite) if table.name == source)
        frame = pd.read_csv(table.directory / "train.csv.gz").sample(frac=1, random_state=row_count)
        target, task = table.target, table.task
    if quantile is not None:
        frame[target], task = frame[target] > frame[target].quantile(quantile), "binary"
    (directory / name).mkdir(parents=True, exist_ok=True)
    frame[:row_count].to_csv(directory / name / "train.csv.gz", index=False)
    frame[row_count:][:MAX_HOLDOUT_ROWS].to_csv(directory / name / "test.csv.gz", index=False)
    return Table(name, (directory / name).resolve(), target, task)
