"""Describe and plot the effect of each column that drives the predictions."""

import calendar
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FuncFormatter, MaxNLocator

from stackrun.report.formatting import SECONDS_PER_DAY, format_amount, format_percent, join_words, quote_label, to_date
from stackrun.report.page.plots import FAINT, INK, Plot, truncate_label
from stackrun.runs.records import Driver, Drivers

_MAX_PLOTS, _MAX_SUMMARY_COLUMNS, _MAX_WORDS = 6, 3, 3
_MONOTONE_SHARE = 0.75  # a curve counts as monotone if its ends differ by this share of its range
_MIN_EXPLAINED = 0.6
_DATE_PART_PREFIXES = {"year": "the year of ", "day": "the day of the month of ", "hour": "the hour of "}


@dataclass(frozen=True)
class Effects:
    drivers: Drivers
    target: str
    colours: dict[str, str]  # by class

    @property
    def columns(self) -> list[Driver]:
        return self.drivers["columns"]

    def list_summaries(self) -> list[tuple[str, str]]:
        return [(column["name"], self.describe_column(column)) for column in self.columns[:_MAX_SUMMARY_COLUMNS]]

    def list_shares(self) -> list[tuple[str, str, float]]:
        """Return each column's name, its formatted share, and its bar's length in percent."""
        shares = [(column["name"], column["share"]) for column in self.columns if "effects" in column]
        if (remainder := 1 - sum(share for _, share in shares)) >= 0.005:
            shares.append(("all other columns", remainder))
        max_share = max(share for _, share in shares)
        return [(name, format_percent(share), round(100 * share / max_share, 1)) for name, share in shares]

    def describe_limits(self) -> str:
        explained = self.drivers["explained"]
        text = (
            f"Together, these effects account for {format_percent(round(explained, 2))} of the differences between "
            "predictions."
        )
        if explained < _MIN_EXPLAINED:
            text += (
                " The rest comes from finer patterns, such as columns that act together, so this is only a rough guide."
            )
        return (
            f"{text} They show what the model has learnt, and do not prove that changing a column would change "
            "the outcome."
        )

    def describe_column(self, column: Driver) -> str:
        """Describe the effect of `column`. With several classes, describe the one that it affects most."""
        label, effects = next(iter(column["effects"].items()))
        return self._describe_effects(column, label, np.array(effects)) if effects else ""

    def _describe_effects(self, column: Driver, label: str, effects: np.ndarray) -> str:
        subject = f"the chance of {quote_label(label)}" if label else f"the predicted {self.target}"
        opening = f"{subject.replace('the', 'The', 1)} is"
        points, high, low = _format_points(column), int(effects.argmax()), int(effects.argmin())
        if column["shape"] == "words":
            words_by_direction = {
                direction: [points[index] for index in np.flatnonzero(sign * effects > 0)[:_MAX_WORDS]]
                for direction, sign in (("higher", 1), ("lower", -1))
            }
            clauses = [
                f"{direction} when it mentions {join_words(words, 'or')}"
                for direction, words in words_by_direction.items()
                if words
            ]
            return f"{opening} {', and '.join(clauses)}."
        effect_range, missing_effect = _format_effect(float(np.ptp(effects)), label), column["blank"].get(label, 0)
        missing_change = f"{_format_effect(abs(missing_effect), label)} {'higher' if missing_effect > 0 else 'lower'}"
        missing_sentence = f"A blank makes {subject} {missing_change} than average."
        if len(points) == 1 or abs(missing_effect) > 3 * np.ptp(effects):
            direction = "higher" if effects[0] > 0 else "lower"
            return missing_sentence if missing_effect else f"{opening} {direction} for {points[0]}."
        rise, name = effects[-1] - effects[0], _DATE_PART_PREFIXES.get(column["part"], "") + column["name"]
        if column["shape"] == "levels":
            preposition = {"month": "in", "weekday": "on"}.get(column["part"], "for")
            return f"{opening} {effect_range} higher {preposition} {points[high]} than {preposition} {points[low]}."
        if column["part"] == "days" and abs(rise) < _MONOTONE_SHARE * np.ptp(effects):
            text = f"{opening} {effect_range} higher around {points[high]} than around {points[low]}."
        elif len(points) > 2 and abs(rise) >= _MONOTONE_SHARE * np.ptp(effects):
            direction, comparative = "higher" if rise > 0 else "lower", "later" if column["part"] else "higher"
            text = (
                f"The {comparative} {name} is, the {direction} {subject}: "
                f"{_format_effect(abs(rise), label)} {direction} at {points[-1]} than at {points[0]}."
            )
        else:
            text = f"{opening} {effect_range} higher when {name} is {points[high]} than when it is {points[low]}."
        return f"{text} {missing_sentence}" if abs(missing_effect) > np.ptp(effects) / 2 else text

    def iter_plots(self) -> Iterator[Plot]:
        columns = [column for column in self.columns[:_MAX_PLOTS] if column["points"]]
        values = [0, *(value for column in columns for effects in column["effects"].values() for value in effects)]
        margin = 0.08 * (np.ptp(values) or 1)
        for column in columns:  # on one scale, so that they can be compared
            draw = partial(self._draw, column, (min(values) - margin, max(values) + margin))
            yield Plot(column["name"], self.describe_column(column), draw, (3.5, 2.6))

    def _draw(self, column: Driver, limits: tuple[float, float], axes: Axes) -> None:
        effects = column["effects"]
        colours = [self.colours.get(label, default) for label, default in zip(effects, (INK, FAINT), strict=False)]
        unit = "change in the prediction" if "" in effects else "change in chance (points)"
        formatter = FuncFormatter(lambda value, _: f"{value * (1 if '' in effects else 100):+z,.6g}" if value else "0")
        if (column["shape"] == "curve" and len(column["points"]) > 2) or column["part"] in ("month", "weekday"):
            handles = _draw_lines(column, colours, axes)
            axes.axhline(0, color=INK, linewidth=0.7)
            axes.set(ylim=limits, ylabel=unit)
            axes.yaxis.set(major_formatter=formatter, major_locator=MaxNLocator(5))
        else:
            handles = _draw_bars(column, colours, axes)
            axes.axvline(0, color=INK, linewidth=0.7)
            axes.set(xlim=limits, xlabel=unit)
            axes.xaxis.set(major_formatter=formatter, major_locator=MaxNLocator(4))
        if len(effects) > 1:
            axes.legend(
                handles, map(truncate_label, effects), loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderpad=0
            )


def _draw_lines(column: Driver, colours: list[str], axes: Axes) -> list[Any]:
    x = np.array(column["points"]) / (SECONDS_PER_DAY if column["part"] == "days" else 1)
    is_skewed = not column["part"] and not 0.15 < (np.median(x) - x[0]) / np.ptp(x) < 0.85
    x = np.arange(len(x)) if is_skewed else x  # even steps, or most points would lie at one edge
    lines = [
        axes.plot(x, effects, color=colour, linewidth=2)[0]
        for effects, colour in zip(column["effects"].values(), colours, strict=True)
    ]
    if column["part"] == "days":
        axes.xaxis.set(
            major_locator=(locator := AutoDateLocator(minticks=2, maxticks=5)),
            major_formatter=ConciseDateFormatter(locator),
        )
    elif column["shape"] == "levels":
        step = 1 + len(x) // 8
        axes.set_xticks(x[::step], [name[:3] for name in _format_points(column)[::step]])
    elif is_skewed:
        step = 1 + len(x) // 6
        axes.set_xticks(x[::-step], _format_points(column)[::-step])
        axes.set(xlabel=f"{truncate_label(column['name'])} (uneven steps)")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=not (x % 1).any()))
        axes.set(xlabel=_DATE_PART_PREFIXES.get(column["part"], "") + truncate_label(column["name"]))
    return lines


def _draw_bars(column: Driver, colours: list[str], axes: Axes) -> list[Any]:
    effects = np.array(list(column["effects"].values()))
    order, height = np.argsort(-effects[0], kind="stable"), 0.7 / len(effects)
    positions = np.arange(len(order))
    bars = [
        axes.barh(
            positions + height * (index - (len(effects) - 1) / 2), class_effects[order], height, color=colours[index]
        )
        for index, class_effects in enumerate(effects)
    ]
    names = _format_points(column)
    axes.set_yticks(positions, [truncate_label(names[point_index].strip("\u201c\u201d"), 24) for point_index in order])
    margin = max(0, 4 - len(order)) / 2
    axes.set(ylim=(len(order) - 0.5 + margin, -0.5 - margin))
    axes.grid(False, axis="y")
    return bars


def _format_points(column: Driver) -> list[str]:
    points, part = column["points"], column["part"]
    if part == "month":
        return [calendar.month_name[point] for point in points]
    if part == "weekday":
        return [calendar.day_name[point - 1] for point in points]
    if column["shape"] != "curve":
        return list(map(quote_label, points))
    return [str(to_date(point)) if part == "days" else format_amount(point) for point in points]


def _format_effect(effect: float, label: str) -> str:
    if not label:
        return format_amount(effect, 2)
    points = format_amount(100 * effect, 1)
    return f"{points} point{'s' * (points != '1')}"
