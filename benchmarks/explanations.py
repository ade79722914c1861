"""The error and time of `explain`, beside the `shap` package's model-agnostic explainer on the same background.

python benchmarks/explanations.py RUN... [--rows 1000] [--judged 10]

Each run needs a `test_path`. Errors are root mean squares on the first --judged rows, as a share of that of the true
contributions. The truth is shap's exact explainer, up to --exact columns. Past that, each method's error is told from
the distance between two seeds. shap takes the same time for each row, so it is timed on the judged rows alone. Its
squared error falls as one over its permutations, which gives its time at our error.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import shap
from timing import print_machine, print_row, print_target_check

from stackrun.core.task import Rows
from stackrun.explanation.background import choose_background
from stackrun.explanation.column_mixing import RunRows
from stackrun.explanation.explainer import Explainer
from stackrun.explanation.shapley import ShapleyEstimator
from stackrun.inference.predictor import Predictor
from stackrun.schema.table import Table


def compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def make_shap_explainer(explainer: Explainer, run_rows: RunRows, kind: type, **settings: int):
    """Each cell holds the index of its source row, so shap does no parsing and skips equal cells."""
    mixer, background = explainer.mixer, explainer.shapley.background
    pool = RunRows.concatenate([run_rows, background])
    cells = (~mixer.find_differences(pool, pool)).argmax(axis=1).astype(float)

    def predict(source_rows: np.ndarray) -> np.ndarray:
        indices = source_rows.astype(int)
        mixed = [
            Rows(
                np.take_along_axis(rows.values, indices[:, values], 0),
                np.take_along_axis(rows.texts, indices[:, texts], 0),
                rows.feature_indices,
            )
            for (values, texts), rows in zip(mixer.column_indices, pool.rows, strict=True)
        ]
        return mixer.predict(RunRows(mixed))

    peer = kind(predict, shap.maskers.Independent(cells[len(run_rows) :], len(background)), **settings)

    def explain(outputs: np.ndarray, **options: int) -> np.ndarray:
        values = peer(cells[: len(outputs)], silent=True, batch_size=1000, **options).values
        return values.reshape(len(outputs), len(mixer.columns), -1)[np.arange(len(outputs)), :, outputs]

    return explain


def measure(directory: Path, options: argparse.Namespace) -> float:
    predictor = Predictor(directory)
    table: Table = next(predictor.iter_chunks(Path(predictor.report["config"]["dataset"]["test_path"])))
    started = time.process_time()
    explainer = Explainer(predictor, choose_background(predictor))
    (ours,) = explainer.explain(
        predictor.start_session().predict_chunks(table.take(np.arange(options.rows) % len(table)))
    )
    seconds, columns, checked_rows = time.process_time() - started, len(explainer.mixer.columns), slice(options.judged)

    run_rows, outputs, contributions = (
        RunRows.from_chunk(ours.chunk)[checked_rows],
        ours.outputs[checked_rows],
        ours.contributions[checked_rows],
    )
    peers = [make_shap_explainer(explainer, run_rows, shap.PermutationExplainer, seed=seed) for seed in (1, 2)]
    peers[0](outputs[:1], max_evals=2 * columns + 1)  # numba compiles
    started = time.process_time()
    peer_contributions = [peer(outputs, max_evals=2 * columns + 1) for peer in peers]
    peer_seconds = (time.process_time() - started) / 2 * options.rows / options.judged
    if columns <= options.exact:
        exact = make_shap_explainer(explainer, run_rows, shap.ExactExplainer)(outputs)
        error, peer_error = (
            compute_rms(contributions - exact) / compute_rms(exact),
            compute_rms(peer_contributions - exact) / compute_rms(exact),
        )
    else:
        other = ShapleyEstimator(explainer.mixer, explainer.shapley.background, seed=12345)
        reseeded = other.compute_contributions(run_rows, ours.chunk.predictions.values[checked_rows], outputs)
        error, peer_error = (
            compute_rms(a - b) / np.sqrt(2) / compute_rms(contributions)
            for a, b in ((contributions, reseeded), peer_contributions)
        )
    at_our_error = peer_seconds * max(1, (peer_error / max(error, 1e-6)) ** 2)
    truth = "exact" if columns <= options.exact else "seeds"
    print_row(predictor.report["name"], columns, truth, error, seconds, peer_error, peer_seconds, at_our_error)
    return seconds / at_our_error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--judged", type=int, default=10)
    parser.add_argument("--exact", type=int, default=8)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_machine()
    print_row("table", "columns", "truth", "error", "seconds", "shap's error", "its seconds", "at our error")
    time_ratios = [measure(directory, arguments) for directory in arguments.runs]
    print_target_check("Our time over shap's at equal error, at worst", max(time_ratios), 0.1)
