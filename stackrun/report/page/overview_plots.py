"""The plots of the overview, which show non-specialists how well the model works."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from stackrun.report.formatting import SECONDS_PER_DAY, format_amount, format_percent, quote_label
from stackrun.report.page.cases import Cases
from stackrun.report.page.overview import TOP_SHARE, Overview
from stackrun.report.page.plots import (
    BLUE,
    FAINT,
    INK,
    MAX_NAMES,
    MAX_POINTS,
    ORANGE,
    PALETTE,
    Plot,
    draw_confusion_matrix,
    truncate_label,
)

_SHARES = np.linspace(0, 1, 201)
_MAX_PERIODS = 150
_PERIODS = {
    "hour": SECONDS_PER_DAY / 24,
    "day": SECONDS_PER_DAY,
    "week": 7 * SECONDS_PER_DAY,
    "30 days": 30 * SECONDS_PER_DAY,
    "year": 365 * SECONDS_PER_DAY,
}


def iter_overview_plots(overview: Overview) -> Iterator[Plot]:
    scope, target = f"Among the {overview.source_words}.", overview.target
    if overview.cases.times is not None and overview.report["config"]["dataset"].get("time"):
        yield _build_time_plot(overview)
    if not overview.classes:
        yield Plot(
            "Predicted against actual",
            f"Each dot is one of the {overview.source_words}. A perfect prediction lies on the line.",
            partial(_draw_scatter, overview),
        )
        yield Plot(
            "How large the errors are",
            f"The share of the {overview.source_words} that are predicted to within each error.",
            partial(_draw_errors, overview),
        )
        return
    if len(overview.classes) == 2:
        label = overview.label
        yield Plot(
            f"Gains: how quickly it finds the {label} cases",
            "Work down the list from the most likely case. The higher the curve, the less work finds them.",
            partial(_draw_gains, overview),
        )
        yield Plot(
            "Lift: the list in ten equal parts",
            f"The share of each part that really is {label}, and how many times the average that is. {scope}",
            partial(_draw_lift, overview),
        )
        if overview.costs is not None:
            yield Plot(
                "The threshold against cost",
                "A case is flagged when its chance reaches the threshold. "
                "The lowest point of the curve is the cheapest place for it.",
                partial(_draw_cost, overview),
            )
        else:
            yield Plot(
                "Where to set the threshold",
                "A case is flagged when its chance reaches the threshold. "
                f"A lower one finds more, with more false alarms. {scope}",
                partial(_draw_precision_recall, overview),
            )
    else:
        yield Plot(
            "Gains: how quickly it finds each kind",
            f"For each {target}, work down the list from the most likely case. "
            "The higher the curve, the less work finds them.",
            partial(_draw_class_gains, overview),
        )
    if len(overview.classes) <= MAX_NAMES:
        counts = overview.cases.compute_confusion_matrix(len(overview.classes)).tolist()
        yield Plot(
            "Right and wrong answers",
            f"The number of {overview.source_words} by actual and predicted {target}. Those on the diagonal are right.",
            lambda axes: draw_confusion_matrix(axes, counts, overview.classes),
        )


def _list_styled_cases(overview: Overview) -> list[tuple[Cases, dict]]:
    """Return the cases to draw, with line styles: the test cases bold, and the more numerous training cases faint."""
    main = {"color": BLUE, "linewidth": 2, "label": overview.source_words}
    faint = {"color": BLUE, "linewidth": 1, "alpha": 0.45, "label": "training cases, to compare"}
    return [(overview.cases, main), *([(overview.folds, faint)] if overview.test and overview.folds else [])]


def _format_as_percent(*axes: object) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1, decimals=None))  # type: ignore[attr-defined]


def _finish_gains(axes: Axes, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], color=FAINT, linestyle="--", linewidth=1, label="picking at random")
    axes.set(xlabel="share of all cases, most likely first", ylabel=y_label, xlim=(0, 1), ylim=(0, 1.02))
    _format_as_percent(axes.xaxis, axes.yaxis)
    axes.legend(list(axes.lines), [str(line.get_label()) for line in axes.lines], loc="lower right")


def _draw_gains(overview: Overview, axes: Axes) -> None:
    for cases, style in _list_styled_cases(overview):
        axes.plot(_SHARES, cases.compute_gains(overview.positive, _SHARES), **style)
    _finish_gains(axes, f"share of the {truncate_label(overview.label)} cases found")
    top_gain = float(overview.cases.compute_gains(overview.positive, np.array([TOP_SHARE]))[0])
    axes.scatter([TOP_SHARE], [top_gain], color=BLUE, zorder=3)
    axes.annotate(
        f"the first {format_percent(TOP_SHARE)}\nhold {format_percent(top_gain)}",
        (TOP_SHARE, top_gain),
        (8, -18),
        textcoords="offset points",
    )


def _find_most_frequent_classes(cases: Cases, count: int) -> list[int]:
    sizes = np.bincount(cases.actual[cases.actual >= 0])
    return [int(code) for code in np.argsort(-sizes, kind="stable")[:count] if sizes[code]]


def assign_class_colours(overview: Overview) -> dict[str, str]:
    """Return one colour for each class, for all plots. Regression uses the label ""."""
    if len(overview.classes) < 3:
        return dict.fromkeys(overview.classes or [""], BLUE)
    return {
        overview.classes[code]: colour
        for code, colour in zip(_find_most_frequent_classes(overview.cases, len(PALETTE)), PALETTE, strict=False)
    }


def _draw_class_gains(overview: Overview, axes: Axes) -> None:
    for label, colour in assign_class_colours(overview).items():
        if (overview.cases.actual == (code := overview.classes.index(label))).any():
            axes.plot(_SHARES, overview.cases.compute_gains(code, _SHARES), color=colour, label=truncate_label(label))
    _finish_gains(axes, "share of that kind found")


def _draw_lift(overview: Overview, axes: Axes) -> None:
    cases = overview.cases
    lifts, average = (
        10 * np.diff(cases.compute_gains(overview.positive, np.linspace(0, 1, 11))),
        cases.compute_mean(cases.actual == overview.positive) or 0,
    )
    bars = axes.bar(range(1, 11), lifts * average, 0.75, color=BLUE)
    line = axes.axhline(average, color=ORANGE, linestyle="--", linewidth=1.2, zorder=0.9)
    axes.bar_label(
        bars, [f"{lift:.1f}\u00d7" for lift in lifts], padding=3, size=8, bbox={"color": "white", "pad": 0.5}
    )
    axes.legend([line], [f"average: {format_percent(average)}"], loc="upper right")
    axes.set(
        xticks=range(1, 11),
        xlabel="part of the list, most likely first",
        ylabel=f"share that is {truncate_label(overview.label)}",
    )
    axes.margins(y=0.1)
    axes.grid(False, axis="x")
    _format_as_percent(axes.yaxis)


def _make_threshold_grid(overview: Overview) -> np.ndarray:
    """Return thresholds up to just above the largest probability, which is low for a rare class."""
    return _SHARES * min(
        1.0, 1.1 * max(overview.cases.values[:, overview.positive].max(), overview.threshold or 0, 1e-6)
    )


def _finish_thresholds(overview: Overview, axes: Axes) -> None:
    if overview.threshold is not None:
        axes.axvline(
            overview.threshold,
            color=INK,
            linewidth=1,
            linestyle=":",
            label=f"threshold in use: {format_percent(overview.threshold)}",
        )
    axes.set(xlabel="threshold", xlim=(0, _make_threshold_grid(overview)[-1]))
    _format_as_percent(axes.xaxis)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)


def _draw_cost(overview: Overview, axes: Axes) -> None:
    costs, code, thresholds = overview.costs, overview.positive, _make_threshold_grid(overview)
    assert costs is not None
    for cases, style in _list_styled_cases(overview):
        is_known = cases.actual >= 0
        extra = (
            (costs[cases.actual, code] - costs[cases.actual, 1 - code]) * is_known / (cases.compute_mean(is_known) or 1)
        )
        axes.plot(
            thresholds,
            cases.compute_mean_cost(costs, 1 - code) + cases.sum_above_thresholds(code, thresholds, extra),
            **style,
        )
    constant = min(overview.compute_constant_costs())
    axes.axhline(
        constant, color=ORANGE, linestyle="--", linewidth=1.2, label=f"without the model: {format_amount(constant)}"
    )
    axes.set(ylabel="cost per case", ylim=(min(0, axes.get_ylim()[0]), None))
    _finish_thresholds(overview, axes)


def _draw_precision_recall(overview: Overview, axes: Axes) -> None:
    cases, thresholds, label = overview.cases, _make_threshold_grid(overview), truncate_label(overview.label)
    is_positive = cases.actual == overview.positive
    true_positives, flagged = (
        cases.sum_above_thresholds(overview.positive, thresholds, values)
        for values in (is_positive, np.ones(len(cases)))
    )
    is_reliable = flagged >= min(10 / len(cases), 0.2)  # the precision of a few cases is noise
    axes.plot(
        thresholds,
        true_positives / (true_positives[0] or 1),
        color=BLUE,
        linewidth=2,
        label=f"{label} cases that are flagged",
    )
    axes.plot(
        thresholds[is_reliable],
        true_positives[is_reliable] / flagged[is_reliable],
        color=ORANGE,
        linewidth=2,
        label=f"flagged cases that are {label}",
    )
    axes.set(ylim=(0, 1.02))
    _format_as_percent(axes.yaxis)
    _finish_thresholds(overview, axes)


def _draw_scatter(overview: Overview, axes: Axes) -> None:
    sample = slice(None, None, -(-len(overview.cases) // MAX_POINTS))
    actual, predicted = overview.cases.actual[sample], overview.cases.predicted[sample]
    axes.scatter(predicted, actual, s=9, alpha=0.35, linewidths=0, color=BLUE)
    limits = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    axes.plot(limits, limits, color=INK, linewidth=0.9)
    axes.set(xlabel=f"predicted {truncate_label(overview.target)}", ylabel=f"actual {truncate_label(overview.target)}")


def _draw_errors(overview: Overview, axes: Axes) -> None:
    cases, shares = overview.cases, _SHARES[:-4]
    for predicted, colour, label in (
        (cases.predicted, BLUE, "the model"),
        (cases.constant, FAINT, "the same value for every case"),
    ):
        axes.plot(
            cases.compute_quantile(np.abs(predicted - cases.actual), shares),
            shares,
            color=colour,
            linewidth=2,
            label=label,
        )
    axes.set(
        xlabel=f"error in {truncate_label(overview.target)}",
        ylabel="share of cases within that error",
        xlim=(0, None),
        ylim=(0, 1),
    )
    _format_as_percent(axes.yaxis)
    axes.legend(loc="lower right")


def _assign_periods(times: np.ndarray, are_dates: bool) -> tuple[np.ndarray, str]:
    """Return each row's period, and the period's name. There are about `_MAX_PERIODS` at most."""
    distinct, span = np.unique(times), np.ptp(times)
    if len(distinct) <= _MAX_PERIODS:
        return times, "date" if are_dates else "time"
    for name, length in _PERIODS.items() if are_dates else ():
        if span / length <= _MAX_PERIODS:
            return (times - 4 * SECONDS_PER_DAY) // length, name  # weeks begin on Monday
    return (times - distinct[0]) // (span / _MAX_PERIODS * 1.001), "short period"


def _build_time_plot(overview: Overview) -> Plot:
    parts = [cases for cases in (overview.folds, overview.test) if cases and cases.times is not None]
    times = [cases.times for cases in parts if cases.times is not None]
    periods, name = _assign_periods(np.concatenate(times), overview.has_dates)
    code = (
        overview.positive
        if len(overview.classes) == 2
        else _find_most_frequent_classes(overview.cases, 1)[0]
        if overview.classes
        else 0
    )
    y_label = (
        f"share of {truncate_label(quote_label(overview.classes[code]))}"
        if overview.classes
        else f"average {truncate_label(overview.target)}"
    )

    def draw(axes: Axes) -> None:
        for cases, case_times, period in zip(parts, times, np.split(periods, [len(times[0])]), strict=False):
            period_indices = np.unique(period, return_inverse=True)[1]
            weights = np.bincount(period_indices, cases.weights)
            series = (case_times, cases.actual == code if overview.classes else cases.actual, cases.values[:, code])
            x, actual, predicted = (
                np.bincount(period_indices, cases.weights * values)[weights > 0] / weights[weights > 0]
                for values in series
            )
            x = x / SECONDS_PER_DAY if overview.has_dates else x  # matplotlib counts days from 1970
            marker = "o" if len(x) < 15 else ""
            lines = [
                axes.plot(x, values, color=colour, linewidth=1.5, marker=marker, markersize=4)[0]
                for values, colour in ((actual, INK), (predicted, ORANGE))
            ]
        if overview.test and overview.folds:
            limits = np.array([times[-1].min(), times[-1].max()]) / (SECONDS_PER_DAY if overview.has_dates else 1)
            lines.append(axes.axvspan(*limits, color=BLUE, alpha=0.1, linewidth=0))  # type: ignore[arg-type]
        axes.legend(
            lines,
            ["actual", "predicted", "test period"][: len(lines)],
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=3,
            borderpad=0,
        )
        axes.set(ylabel=y_label)
        axes.margins(x=0.01)
        if overview.has_dates:
            axes.xaxis.set(major_locator=(locator := AutoDateLocator()), major_formatter=ConciseDateFormatter(locator))
        else:
            axes.set(xlabel=truncate_label(overview.report["config"]["dataset"]["time"]))
        if overview.classes:
            _format_as_percent(axes.yaxis)

    caption = (
        f"The {y_label} for each {name}. Each stretch was predicted by a model that had learnt only from earlier "
        "cases. The first ones had the least history to learn from."
    )
    return Plot("Actual against predicted over time", caption, draw, (10.6, 3.6))
