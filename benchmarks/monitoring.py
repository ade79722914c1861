"""How often `score` raises a false alarm, and how often it finds a real change, on generated tables.

python benchmarks/monitoring.py [TRIALS]
"""

import sys

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr

from stackrun.core.predictions import Predictions
from stackrun.core.task import Rows, Targets, Task
from stackrun.inference.input_checks import MIN_ROW_COUNT, FileSample, find_anomalies
from stackrun.metrics import get_metric_class
from stackrun.monitoring.drift import find_drift
from stackrun.monitoring.profiling import compute_mean_group_size, compute_profile
from stackrun.monitoring.scoring import compute_paired_verdict, create_interval_estimator
from stackrun.schema.definition import Column, Schema

KINDS = ("independent", "groups", "time")
GROUP_SIZE, AUTOCORRELATION = 10, 0.9  # the rows of a group; and under time, each row's correlation with the one before
NUMBERS = ("normal", "amount", "count", "mostly zero", "flag", "gappy")
LEVELS = {"few levels": 4, "many levels": 300}
CHANGES = {
    "blanked": lambda x: x * np.nan,
    "x1000": lambda x: x * 1000,
    "/100": lambda x: x / 100,
    "x2.2": lambda x: x * 2.2,
}


def draw_noise(random, kind, rows, width):
    """Standard normal columns. Rows of a group share half of their variance."""
    draws = random.normal(size=(rows, width))
    if kind == "groups":
        return (draws + random.normal(size=(rows // GROUP_SIZE + 1, width))[np.arange(rows) // GROUP_SIZE]) / 2**0.5
    if kind == "time":
        draws[1:] *= (1 - AUTOCORRELATION**2) ** 0.5
        return lfilter([1], [1, -AUTOCORRELATION], draws, axis=0)
    return draws


def make_targets(kind, values, classes=()):
    rows = np.arange(len(values))
    return Targets(
        values, classes, groups=rows // GROUP_SIZE if kind == "groups" else None, times=rows if kind == "time" else None
    )


def draw_table(random, kind, rows):
    z = draw_noise(random, kind, rows, len(NUMBERS) + len(LEVELS) + 1).T
    numbers = [50 + 10 * z[0], np.exp(3 + z[1]), np.floor(np.exp(1 + z[2] / 2)), np.maximum(z[3] - 1, 0), z[4] > 0.5]
    numbers.append(np.where(z[-1] > 0.8, np.nan, z[5]))
    codes = [np.floor(count * ndtr(column) ** 3) for count, column in zip(LEVELS.values(), z[6:], strict=False)]
    return np.column_stack([*numbers, *codes])


def run_drift_trial(random, kind, training_rows, rows, changes=()):
    """Return whether an unchanged file shows drift, and an input anomaly; then whether each change is detected."""
    training, new_data = draw_table(random, kind, training_rows), draw_table(random, kind, rows)
    columns, unseen = [Column(name, "number") for name in NUMBERS], {}
    for index, name in enumerate(LEVELS, len(NUMBERS)):
        levels, training[:, index] = np.unique(training[:, index], return_inverse=True)
        is_known = np.isin(new_data[:, index], levels)
        new_data[:, index], unseen[name] = (
            np.where(is_known, np.searchsorted(levels, new_data[:, index]), np.nan),
            (~is_known).sum(),
        )
        columns.append(Column(name, "category", levels=list(map(str, levels))))
    schema = Schema(columns, "y", [], {})
    task = Task(
        Rows.from_numbers(training, schema.features), schema.features, make_targets(kind, np.zeros(training_rows))
    )
    profile, groups = compute_profile(task, schema, np.arange(training_rows)), make_targets(kind, new_data[:, 0]).groups

    def make_sample(values):
        (sample := FileSample(schema)).add(Rows.from_numbers(values, schema.features))
        return sample

    def find_drifted_columns(values):
        return [
            drift.column
            for drift in find_drift(
                profile, make_sample(values).iter_columns(unseen), rows, compute_mean_group_size(groups)
            )
        ]

    detections = [
        bool(find_drifted_columns(new_data)),
        rows >= MIN_ROW_COUNT and bool(find_anomalies(profile, make_sample(new_data), unseen)),
    ]
    for change in changes:
        changed, index = new_data.copy(), random.integers(2)  # one of the two columns that measure something
        changed[:, index] = CHANGES[change](changed[:, index])
        detections.append(NUMBERS[index] in find_drifted_columns(changed))
    return detections


def run_verdict_trial(random, kind, rows, metric, noise_ratio=1.0):
    """Return the verdict on two models of one signal, where the second has `noise_ratio` times the noise."""
    signal, target_noise, first, second = draw_noise(random, kind, rows, 4).T
    actual, estimates = signal + 0.7 * target_noise, [signal + 0.5 * first, signal + 0.5 * noise_ratio * second]
    if metric in ("rmse", "mae"):
        targets, predictions = (
            make_targets(kind, actual),
            [Predictions(values[:, None], "numbers") for values in estimates],
        )
    else:
        probabilities = [1 / (1 + np.exp(-1.5 * (values - 0.6))) for values in estimates]
        targets = make_targets(kind, (actual > 0.6).astype(int), ("no", "yes"))
        predictions = [Predictions(np.c_[1 - values, values], "probabilities") for values in probabilities]
    verdict = compute_paired_verdict(create_interval_estimator(targets), get_metric_class(metric)(), *predictions)
    return verdict["outcome"] if verdict else None


def main(trials):
    random = np.random.default_rng(0)
    print(f"| Rows | Training rows | Later rows | Drift in an unchanged file | Broken input | {' | '.join(CHANGES)} |")
    for kind in KINDS:
        for sizes in ((100, 20), (100, 20_000), (5000, 1), (5000, 20), (5000, 100), (5000, 1000), (20_000, 50_000)):
            rates = np.mean([run_drift_trial(random, kind, *sizes, CHANGES) for _ in range(trials)], axis=0)
            print(f"| {kind} | {sizes[0]:,} | {sizes[1]:,} | {' | '.join(f'{item:.1%}' for item in rates)} |")
    metrics = ("roc_auc", "accuracy", "f1", "log_loss", "rmse", "mae")
    print(
        f"\n| Rows | Later rows | Equal models differ: {' | '.join(metrics)} | Twice the noise is found, by roc_auc |"
    )
    for kind in KINDS:
        for rows in (30, 200, 2000):
            rates = [
                np.mean(
                    [run_verdict_trial(random, kind, rows, item) in ("better", "worse") for _ in range(10 * trials)]
                )
                for item in metrics
            ]
            rates.append(
                np.mean([run_verdict_trial(random, kind, rows, "roc_auc", 2) == "better" for _ in range(trials)])
            )
            print(f"| {kind} | {rows:,} | {' | '.join(f'{item:.1%}' for item in rates)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
