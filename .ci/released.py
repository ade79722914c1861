"""Compare the working tree with each released commit, under the libraries that are installed now.

Each release is taken from git, fits a set of configs, and predicts a later file with every result. The working tree
must open those runs and give the same predictions. It must also fit the same configs to the same numbers, except
where `EXEMPTIONS` gives a reason and a tolerance.

    python .ci/released.py
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

FORMAT_1, FORMAT_2 = RELEASES = "5c0c17f", "a9078e7"
ROUNDING = 1e-6  # some libraries predict in float32, and their reduced forms in float64
ROOT = Path(__file__).resolve().parents[1]
USER_CLASS = """
from sklearn.linear_model import Ridge

class Mine(Ridge):
    def predict(self, X):
        return super().predict(X) + 0.01
"""


@dataclass(frozen=True)
class Exemption:
    """Results that a config fits differently on purpose. CHANGELOG.md describes each change."""

    releases: tuple[str, ...]
    pattern: str  # matches RUN/RESULT
    tolerance: float  # of the mean absolute difference in the probabilities or numbers
    label_tolerance: float  # of the share of labels that differ
    reason: str


# fmt: off
EXEMPTIONS = [
    Exemption(RELEASES, r".*/hard_voting", 0.25, 0, "Shares of votes are calibrated to probabilities."),
    Exemption(RELEASES, r".*/rank_averaging", 0.1, 0.05, "Ranks are calibrated to probabilities, which decide."),
    Exemption((FORMAT_2,), r".*/naive_stacking", 0.3, 0, "A pool of in-sample predictions is calibrated."),
    Exemption((FORMAT_1,), r".*/naive_stacking", 0.3, 0.2, "It is calibrated, and drops members that add nothing."),
    Exemption((FORMAT_2,), "binary/baseline", 0.6, 0, "The baseline's probabilities are the class shares."),
    Exemption((FORMAT_1,), "binary/baseline", 0, 1, "The baseline predicts the best constant label for F1."),
    Exemption(RELEASES, r"by_group/(?!baseline).*", 0.06, 0.1, "Weights are normalized, and reach target encodings."),
    Exemption((FORMAT_1,), r".*/(cv_stacking|blending|log_pool|linear_pool|second_level)|(?!by_time).*/(nnls|greedy)",
              0.04, 0.12, "Learnt pools drop the members that add nothing."),
    Exemption((FORMAT_1,), r"boosters/(?!baseline).*|many_classes/xgboost", 0.03, 0.1,
              "A booster's text features and ratios of pairs are rounded."),
    Exemption((FORMAT_2,), "boosters/xgboost_slow", 0.02, 0.05, "Text topics differ in rounding, which moves splits."),
    Exemption(RELEASES, "dense_text/net_periodic", 0.005, 0.03, "Quantiles are interpolated on fewer points."),
    Exemption(RELEASES, "dense_text/(svm|net)", 1e-3, 0, "Text topics are rounded as in a shipped file."),
    Exemption(RELEASES, "(multiclass|regression)/passthrough|multiclass/(blending|second_level)", 3e-4, 0,
              "A solver stops at another step, because the members' predictions differ in their last digits."),
    Exemption((FORMAT_1,), "many_classes/svm_tight", 0.1, 0, "The probabilities come from each pair of classes."),
    Exemption((FORMAT_1,), r"by_time/(?!baseline).*", 0.45, 0, "A forecast's models get the calendar, not the date."),
]
# fmt: on


def make_table(task: str, rows: int, seed: int) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    x, shop, hours = random.normal(size=(rows, 3)).round(4), random.integers(120, size=rows), random.random(rows) * 9000
    colour, mood = random.choice(["red", "green", "blue", ""], rows), random.choice(["awful", "lovely"], rows)
    signal = x[:, 0] + x[:, 1] * (x[:, 2] > 0) + (colour == "red") + shop % 2 + (mood == "lovely") - 1.2
    signal += np.sin(hours / 24 * 2 * np.pi) / 2 + random.normal(size=rows) / 2
    moments = (np.datetime64("2022-01-01T00:00") + (hours * 60).astype("timedelta64[m]")).astype(str)
    cuts = {"binary": [0], "multiclass": [-0.7, 0.7]}
    columns = {
        "key": [f"r{seed}-{index}" for index in range(rows)],
        "a": x[:, 0],
        "b": np.where(random.random(rows) < 0.1, np.nan, x[:, 1]),
        "c": x[:, 2],
        "colour": colour,
        "shop": [f"shop {code}" for code in shop],
        "flag": random.random(rows) < 0.5,
        "day": [moment[:10] for moment in moments],
        "at": [f"{moment}:00" for moment in moments],
        "note": [f"a {word} stay in room {random.integers(300)}" for word in mood],
        "person": random.integers(60, size=rows),
        "w": random.integers(1, 4, size=rows),
        "y": np.array(["no", "yes", "maybe"])[np.digitize(signal, cuts[task])] if task in cuts else np.exp(signal / 2),
    }
    return pl.DataFrame(columns).with_columns(pl.col("b").fill_nan(None))


def make_configs() -> dict[str, dict]:
    """Models that have changed since a release are in runs of their own, so that the strategies stay comparable."""

    def add_params(model: str, **params: object) -> dict:
        return {"model": model, "params": params}

    def drop_text(model: str) -> dict:
        return {"model": model, "preprocess": {"drop": ["note"]}}

    def make_config(task: str, models: list, dataset: dict | None = None, **keys: object) -> dict:
        unused = [name for name in ("person", "w") if name not in (dataset or {}).values()]
        dataset = {"path": f"{task}.csv", "target": "y", "id": "key", "drop": unused} | (dataset or {})
        return {"dataset": dataset, "folds": 3, "base_models": models, "strategies": []} | keys

    stacks = [
        "cv_stacking",
        "blending",
        "soft_voting",
        "greedy",
        "nnls",
        {"strategy": "cv_stacking", "name": "passthrough", "passthrough": True},
        {"strategy": "cv_stacking", "name": "by_booster", "meta_model": "lightgbm_shallow"},
        {"strategy": "nnls", "name": "second_level", "models": ["cv_stacking", "greedy"]},
    ]
    on_labels = {"strategy": "blending", "name": "on_labels", "stack_on": "labels"}
    of_classes = [*stacks, "naive_stacking", "hard_voting", "log_pool", on_labels]
    steps = {"scaler": "robust", "select": 12, "steps": ["sklearn.decomposition.PCA"]}
    net_with_text = add_params("net", steps=100)
    net = net_with_text | drop_text("net")
    binary = [add_params("extra_trees_full", n_estimators=10), net, drop_text("svm"), "ridge"]
    multiclass = [drop_text("lightgbm_quick"), "spline_linear", "knn_weighted", net]
    regression = [
        drop_text("lightgbm_random") | {"target_transform": "log"},
        add_params("hist_gradient_boosting", max_iter=10),
        {"model": "knn", "preprocess": steps},
        {"model": "decision_tree", "tune": {"max_depth": [2, 4]}},
        add_params("random_forest_smooth", n_estimators=10),
        net,
        drop_text("svm"),
        drop_text("mine.Mine"),
    ]
    weighted_groups = {"group": "person", "weight": "w"}
    return {
        "binary": make_config("binary", binary, metric="f1", strategies=[*of_classes, "rank_averaging"]),
        "multiclass": make_config("multiclass", multiclass, metric="log_loss", strategies=of_classes),
        "regression": make_config("regression", regression, strategies=[*stacks, "linear_pool"]),
        "boosters": make_config("binary", ["lightgbm_pairs", "xgboost_slow"]),
        "dense_text": make_config("binary", [add_params("net_periodic", steps=100), net_with_text, "svm"]),
        "many_classes": make_config("multiclass", ["svm_tight", add_params("xgboost", n_estimators=10)]),
        "by_time": make_config(
            "regression", [drop_text("lightgbm_coarse"), "ridge"], {"time": "day"}, strategies=["nnls"]
        ),
        "by_group": make_config("binary", ["lightgbm_deep", "logistic_regression"], weighted_groups),
        "of_a_run": make_config(
            "binary", [{"run": "binary", "result": "ridge"}, "naive_bayes"], strategies=["cv_stacking", "soft_voting"]
        ),
    }


def predict_all(runs_dir: str) -> dict[str, np.ndarray]:
    """Return each result's predictions of the later file, by RUN/RESULT, and its labels by RUN/RESULT/labels."""
    import stackrun

    predictions = {}
    for name, config in make_configs().items():
        run, path = stackrun.load(name, runs_dir=runs_dir), f"later_{config['dataset']['path']}"
        for row in run.report["results"]:
            key = f"{name}/{'baseline' if row['kind'] == 'baseline' else row['name']}"
            predictions[key] = (run.predict_proba if run.classes else run.predict)(path, row["name"])
            if run.classes:
                predictions[f"{key}/labels"] = run.predict(path, row["name"]).astype(str)
    return predictions


def fit_all(runs_dir: str) -> None:
    """Runs in a subprocess, with the code that PYTHONPATH names."""
    import stackrun

    assert Path(stackrun.__file__).is_relative_to(os.environ["PYTHONPATH"]), stackrun.__file__
    for name in make_configs():
        report = stackrun.fit(f"{name}.yaml", runs_dir=runs_dir, jobs=1, cache=False).report
        assert report["status"] == "complete", report["failures"]
    np.savez(f"{runs_dir}.npz", **predict_all(runs_dir))


def fit_in_subprocess(version: str) -> dict[str, np.ndarray]:
    code = ROOT
    if version in RELEASES:
        archive_path, code = Path(f"{version}.tar").resolve(), Path(f"code_{version}").resolve()
        subprocess.run(["git", "-C", ROOT, "archive", "-o", archive_path, version], check=True)
        with tarfile.open(archive_path) as archive:
            archive.extractall(code, filter="data")
    subprocess.run([sys.executable, __file__, version], env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return dict(np.load(f"{version}.npz"))


def measure_differences(expected: dict[str, np.ndarray], actual: dict[str, np.ndarray]) -> dict[str, float]:
    """Return, where it is not rounding error, the share of labels that differ or the mean absolute difference."""
    differences = {}
    for key, values in expected.items():
        if key not in actual:
            differences[key] = np.inf
        elif (
            errors := values != actual[key] if values.dtype.kind == "U" else abs(values - actual[key])
        ).max() > ROUNDING:
            differences[key] = float(errors.mean())
    return differences


def check_refits(release: str, differences: dict[str, float]) -> list[str]:
    exemptions, used, problems = [entry for entry in EXEMPTIONS if release in entry.releases], set(), []
    for key, difference in differences.items():
        result, tolerance = key.removesuffix("/labels"), 0.0
        if exemption := next((entry for entry in exemptions if re.fullmatch(entry.pattern, result)), None):
            used.add(exemption)
            tolerance = exemption.tolerance if result == key else exemption.label_tolerance
        if difference > tolerance:
            problems.append(f"{key} differs from {release} by {difference:.3g} (tolerance {tolerance:g}).")
    return problems + [f"{entry.pattern} needs no exemption for {release}." for entry in set(exemptions) - used]


def check_commands(release: str) -> None:
    from stackrun.cli import run_command

    for command in (["report", "multiclass"], ["export", "binary"], ["report", "by_time", "--importance"]):
        assert run_command([*command, "--runs-dir", release]) == 0, command
    paths = [str(path) for runs_dir in (release, "current") for path in Path(runs_dir).iterdir()]
    table = subprocess.check_output([sys.executable, "-m", "stackrun", "compare", *paths, "--format", "json"])
    assert {(row["run_dir"], row["status"]) for row in json.loads(table)} == {(path, "complete") for path in paths}


def main() -> None:
    for task in ("binary", "multiclass", "regression"):
        make_table(task, 300, 0).write_csv(f"{task}.csv")
        make_table(task, 80, 1).drop("y").write_csv(f"later_{task}.csv")
    Path("mine.py").write_text(USER_CLASS)
    for name, config in make_configs().items():
        Path(f"{name}.yaml").write_text(json.dumps(config))
    with ThreadPoolExecutor() as threads:
        current, *released = threads.map(fit_in_subprocess, ("current", *RELEASES))
    Path("mine.py").unlink()
    problems = []
    for release, expected in zip(RELEASES, released, strict=True):
        check_commands(release)
        changed = measure_differences(expected, predict_all(release))
        problems += [f"The stored run of {release} predicts differently: {key}." for key in changed]
        differences = measure_differences(expected, current)
        problems += check_refits(release, differences)
        print(f"{release}: {len(expected) - len(differences)} of {len(expected)} sets of predictions refit exactly.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    if sys.argv[1:]:
        fit_all(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as work_directory:
            os.chdir(work_directory)
            main()
