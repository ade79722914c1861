"""The plots of the HTML report's technical part, and what all plots share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from stackrun.report.wording import format_result_name
from stackrun.runs import Report, ResultRecord, get_score
from stackrun.runs.records import Importance

BLUE, ORANGE, INK, FAINT = "#2563a8", "#d9822b", "#30363d", "#b6bcc4"
PALETTE = (BLUE, ORANGE, "#2f8f5b", "#8250b5", "#c62f3b", "#6b7280")
COLOURS = {"strategy": BLUE, "model": ORANGE, "baseline": "#8a929c"}
Curve = tuple[np.ndarray, np.ndarray]
MAX_NAMES, MAX_POINTS, _MAX_LABELLED_CELLS = 30, 2500, 12


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    draw: Callable[[Axes], None]
    size: tuple[float, float] = (5.2, 4.2)


@dataclass(frozen=True)
class OutOfFoldValues:
    """The out-of-fold predictions of the results whose curves are drawn, best first."""

    target: np.ndarray
    values: dict[str, np.ndarray]
    split_indices: np.ndarray | int = 0  # each row's fold, numbered across the repeats


def iter_technical_plots(report: Report, out_of_fold: OutOfFoldValues, importance: Importance | None) -> Iterator[Plot]:
    results = [result for result in report["results"] if result["cv"] and result["kind"] != "baseline"][:MAX_NAMES]
    metric, best, classes = report["metric"], report["best"], report["data"]["classes"]
    yield Plot(
        "Gain over the best single model",
        f"Cross-validated {metric}, with paired 95% intervals. Right is better; a bar that crosses the line is a tie.",
        lambda axes: _draw_differences(axes, results, metric),
        (10.6, 1.1 + 0.3 * len(results)),
    )
    height = 1.2 + 0.3 * len(results)
    yield Plot(
        "Score against prediction time",
        "Numbers follow the ranking above.",
        lambda axes: _draw_score_against_time(axes, results, report),
    )
    blends = {
        result["name"]: values
        for result in report["results"]
        if (values := result.get("weights")) and not result["leaky"]
    }
    # Prefer learned weights, because the equal weights of a vote are uninformative.
    if blend := min(blends, key=lambda name: len(set(blends[name].values())) == 1, default=None):
        weights = dict(sorted(blends[blend].items(), key=lambda item: -abs(item[1]))[:MAX_NAMES])
        caption = "A member with no weight is not run at prediction time."
        yield Plot(
            f"Weights of {blend}", caption, lambda axes: _draw_bars(axes, weights), (5.2, max(4.2, height / 1.5))
        )
    if diversity := report["diversity"]:
        names = diversity["models"][:MAX_NAMES]
        matrix = np.array(diversity["error_correlation"], float)[: len(names), : len(names)]
        caption = "Members whose errors differ, in lighter cells, have most to gain from each other."
        yield Plot("Correlation of errors", caption, lambda axes: _draw_heatmap(axes, matrix, names, "{:.2f}", 1))
    if not classes:
        yield from _iter_residual_plots(best, out_of_fold)
    else:
        if counts := report["details"]["cv"]["confusion"]:
            caption = "Cross-validated counts. Rows are actual classes, and columns predicted ones."
            yield Plot(
                f"Confusion matrix of {best}", caption, lambda axes: draw_confusion_matrix(axes, counts, classes)
            )
        yield from _iter_curve_plots(report, out_of_fold)
    if importance:
        losses = dict(list(importance["columns"].items())[:20])
        caption = f"How much {metric} worsens on the test rows when one column is shuffled."
        yield Plot(f"Importance for {importance['result']}", caption, lambda axes: _draw_bars(axes, losses))


def truncate_label(name: str, max_length: int = 28) -> str:
    return name if len(name) <= max_length else name[: max_length - 1] + "\u2026"


def _draw_differences(axes: Axes, results: list[ResultRecord], metric: str) -> None:
    for index, result in enumerate(results):
        if None not in result["difference_interval"]:
            axes.plot(
                np.array(result["difference_interval"]),
                [index, index],
                color=COLOURS[result["kind"]],
                linewidth=2,
                alpha=0.55,
            )
    for kind in ("strategy", "model"):
        if points := [(result["difference"], index) for index, result in enumerate(results) if result["kind"] == kind]:
            axes.plot(*zip(*points, strict=True), "o", color=COLOURS[kind], label=kind)
    axes.axvline(0, color=INK, linewidth=0.9)
    axes.set_yticks(
        range(len(results)),
        [f"{index}. {truncate_label(format_result_name(result))}" for index, result in enumerate(results, 1)],
    )
    axes.set(ylim=(len(results) - 0.4, -0.6), xlabel=f"gain in {metric}")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderpad=0)


def _draw_score_against_time(axes: Axes, results: list[ResultRecord], report: Report) -> None:
    for rank, result in enumerate(results, 1):
        point: Any = result["predict_ms"], get_score(result, "cv", report["metric"])
        if point[0] and point[1] is not None:
            axes.scatter(
                point[0], point[1], s=150, color=COLOURS[result["kind"]], edgecolors="white", zorder=100 - rank
            )
            axes.annotate(
                str(rank), point, ha="center", va="center_baseline", color="white", size=7, zorder=100.5 - rank
            )
    if axes.collections:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
    axes.margins(0.08)
    direction = "higher" if report["greater_is_better"] else "lower"
    axes.set(xlabel="milliseconds for 1,000 rows", ylabel=f"{report['metric']} ({direction} is better)")


def _draw_bars(axes: Axes, values: dict[str, float]) -> None:
    bars = axes.barh(range(len(values)), [value or 0 for value in values.values()], 0.6, color=COLOURS["strategy"])
    axes.bar_label(bars, fmt="%.3g", padding=3, size=8)
    axes.set_yticks(range(len(values)), map(truncate_label, values))
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.grid(False, axis="y")


def _draw_heatmap(axes: Axes, matrix: np.ndarray, names: list[str], cell_format: str, max_value: float) -> None:
    low = min(np.nanmin(np.append(matrix, max_value)), 0.5) if max_value == 1 else 0
    axes.pcolormesh(np.arange(len(names)), np.arange(len(names)), matrix, cmap="Blues", vmin=low, vmax=max_value * 1.1)
    labels, is_long = [truncate_label(name) for name in names], max(map(len, names)) > 4
    axes.set_xticks(range(len(names)), labels, rotation=35 * is_long, ha="right" if is_long else "center", size=8)
    axes.set_yticks(range(len(names)), labels, size=8)
    axes.invert_yaxis()
    axes.grid(False)
    for (row, column), value in np.ndenumerate(matrix if len(names) <= _MAX_LABELLED_CELLS else np.empty((0, 0))):
        colour = "white" if value > low + 0.6 * (max_value - low) else "#1c2530"
        axes.text(
            column,
            row,
            cell_format.format(value),
            ha="center",
            va="center",
            color=colour,
            size=7 if len(names) > 6 else 9,
        )


def draw_confusion_matrix(axes: Axes, counts: list[list[int]], classes: list[str]) -> None:
    _draw_heatmap(axes, np.array(counts), classes, "{:,}", max(int(np.max(counts)), 2))
    axes.set(xlabel="predicted", ylabel="actual")


def _iter_curve_plots(report: Report, out_of_fold: OutOfFoldValues) -> Iterator[Plot]:
    classes, kinds = report["data"]["classes"], {result["name"]: result["kind"] for result in report["results"]}
    codes = [report["data"]["positive"]] if len(classes) == 2 else list(range(len(classes)))
    is_positive = (out_of_fold.target[:, None] == codes).ravel()
    scope = f"for the class {classes[codes[0]]}" if len(classes) == 2 else "with every class against the rest, pooled"

    def draw_curves(
        axes: Axes, compute_curve: Callable[[np.ndarray], Any], labels: tuple[str, str], marker: str
    ) -> None:
        axes.plot([0, 1], [0, 1], color=FAINT, linestyle="--", linewidth=1)
        lines = [
            axes.plot(*compute_curve(values[:, codes].ravel()), color=COLOURS[kinds[name]], marker=marker)[0]
            for name, values in out_of_fold.values.items()
        ]
        axes.legend(lines, map(truncate_label, out_of_fold.values), loc="lower right")
        axes.set(xlabel=labels[0], ylabel=labels[1])

    def compute_roc(scores: np.ndarray) -> Any:
        return _compute_mean_roc(
            scores, is_positive, np.broadcast_to(out_of_fold.split_indices, len(out_of_fold.target)).repeat(len(codes))
        )

    def compute_calibration(scores: np.ndarray) -> Any:
        bins = (scores.clip(0, 0.999) * np.clip(len(is_positive) // 100, 5, 10)).astype(int)
        sizes = np.bincount(bins)
        is_reliable = sizes >= min(10, int(sizes.max()))  # the mean of a few rows is noise
        return [np.bincount(bins, values)[is_reliable] / sizes[is_reliable] for values in (scores, is_positive)]

    yield Plot(
        "ROC curve",
        f"Cross-validated, {scope}.",
        lambda axes: draw_curves(axes, compute_roc, ("false positive rate", "true positive rate"), ""),
    )
    yield Plot(
        "Calibration",
        f"Honest probabilities lie on the diagonal. Cross-validated, {scope}.",
        lambda axes: draw_curves(axes, compute_calibration, ("predicted probability", "observed share"), "o"),
    )


def _compute_roc(scores: np.ndarray, is_positive: np.ndarray) -> Curve:
    rank = np.unique(-scores, return_inverse=True)[1]  # importing scikit-learn for this would double the time
    false_positives, true_positives = (
        np.r_[0, np.bincount(rank, indicator).cumsum()] for indicator in (~is_positive, is_positive)
    )
    return false_positives / (false_positives[-1] or 1), true_positives / (true_positives[-1] or 1)


def _compute_mean_roc(scores: np.ndarray, is_positive: np.ndarray, split_indices: np.ndarray) -> Curve:
    """Return the mean of the folds' ROC curves, because ROC AUC compares rows only within a fold."""
    masks = [split_indices == split for split in np.unique(split_indices)]
    folds = [mask for mask in masks if 0 < is_positive[mask].mean() < 1]
    if len(folds) < 2:
        return _compute_roc(scores, is_positive)
    rates = np.linspace(0, 1, MAX_POINTS)
    curves = [np.interp(rates, *_compute_roc(scores[mask], is_positive[mask])) for mask in folds]
    return np.r_[0, rates], np.r_[0, np.average(curves, axis=0, weights=[mask.sum() for mask in folds])]


def _iter_residual_plots(best: str, out_of_fold: OutOfFoldValues) -> Iterator[Plot]:
    predicted = out_of_fold.values[best][:, 0]
    residuals = out_of_fold.target - predicted
    sample = slice(None, None, -(-len(predicted) // MAX_POINTS))

    def draw_scatter(axes: Axes) -> None:
        axes.scatter(predicted[sample], residuals[sample], s=9, alpha=0.4, linewidths=0, color=COLOURS["strategy"])
        axes.axhline(0, color=INK, linewidth=0.9)
        axes.set(xlabel="predicted", ylabel="actual - predicted")

    def draw_histogram(axes: Axes) -> None:
        axes.hist(residuals, bins=40, color=COLOURS["strategy"])
        axes.set(xlabel="actual - predicted", ylabel="rows")

    yield Plot(
        f"Residuals of {best}", "Cross-validated. A curve or a funnel is a pattern that it missed.", draw_scatter
    )
    yield Plot("Spread of the residuals", "Long tails are rows that it gets badly wrong.", draw_histogram)
