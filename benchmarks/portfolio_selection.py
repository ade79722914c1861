"""Choose `auto`'s portfolio from the store of portfolio_search.py, and write stackrun/search/portfolio.json.

    python benchmarks/portfolio_selection.py STORE

It also replays races on the stored predictions, each with a portfolio that was chosen without the table's source.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from portfolio_space import list_configurations
from portfolio_store import StoredTable, load_tables
from portfolio_tables import STAGES
from timing import print_row

from stackrun.config.registry import MODELS
from stackrun.ensembling.strategies.nnls import solve_simplex_weights
from stackrun.search import racing
from stackrun.search.auto import MANY_CLASSES_FACTOR
from stackrun.search.portfolio import LEARNED_PORTFOLIO_PATH, MANY_CLASSES

PORTFOLIO_SIZE = 36
GAIN_SCALE = 0.1  # larger gains count logarithmically, so that no single table decides
FIRST_NAME, FIRST_GAIN = "lightgbm_quick", 0.15  # the model that must do alone if no other finishes
SKIP_COST, SUBSET_COUNT = 3, 4  # a member with this multiple of the median time is in half of the subsets
ROW_POWER = 0.5  # of a table's weight, since the time limit leaves fewer members to a large table
BUDGETS = (3, 6, 12, 40)  # for each fold, in multiples of the median configuration's time
FOLD_COUNT, GROUP_COUNT, DRAW_COUNT = 5, 5, 3

Portfolio = Mapping[str, tuple[float, float]]  # (prior gain, cost factor) by name


def is_for_regression(name: str) -> bool:
    configuration = list_configurations()[name]
    return "loss" in configuration or "target_transform" in configuration.get("keys", {})


def compute_gains(table: StoredTable, members: list[int]) -> np.ndarray:
    """Return the fall in log squared error from mixing each configuration into the best blend of `members`."""
    losses = table.gram.diagonal()
    weights = solve_simplex_weights(table.gram[np.ix_(members, members)])
    products = weights @ table.gram[members]
    blend_loss = products[members] @ weights
    slopes, distances = blend_loss - products, (1 + 1e-12) * blend_loss - 2 * products + losses
    steps = (slopes / distances).clip(0, 1)
    return -np.log(1 - (2 * steps * slopes - steps**2 * distances) / blend_loss)


def compute_mean_gains(table: StoredTable, members: list[int], random: np.random.Generator) -> np.ndarray:
    """Average over random subsets of `members`, because a race skips the slow ones on a larger table."""
    costs = table.scalars["seconds"][members] / np.median(table.scalars["seconds"])
    masks = random.random((SUBSET_COUNT, len(members))) < SKIP_COST / (costs + SKIP_COST)
    masks[:, 0] = True
    gains = np.mean([compute_gains(table, np.array(members)[mask].tolist()) for mask in masks], axis=0)
    return racing.discount_gains(gains, table.scalars["inference_cost"])


def select_portfolio(tables: Sequence[StoredTable]) -> Portfolio:
    """Greedily add the configuration with the highest mean gain for its cost."""
    names = sorted({name for table in tables for name in table.names})
    # RMSE falls half as fast as the squared error.
    weights = np.array([(0.5 if table.is_synthetic else 1) * (1 if table.class_count else 0.5) for table in tables])
    weights *= np.array([table.row_count for table in tables]) ** ROW_POWER
    indices = [[names.index(name) for name in table.names] for table in tables]

    def sum_over_tables(values: Sequence[np.ndarray | float]) -> np.ndarray:
        total = np.zeros(len(names))
        for table_indices, weight, table_values in zip(indices, weights, values, strict=True):
            total[table_indices] += weight * table_values
        return total

    def compute_geometric_mean(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.exp(sum_over_tables(list(map(np.log, values))) / sum_over_tables([1] * len(tables)))

    scalars = [table.scalars for table in tables]
    costs = compute_geometric_mean([item["seconds"] / np.median(item["seconds"]) for item in scalars])
    cost_factors = compute_geometric_mean([item["seconds"] / item["nominal_seconds"] for item in scalars])
    # `auto` multiplies a gain by the table's `priority`, which is lower where little can be derived.
    mean_priorities = sum_over_tables([item["priority"] for item in scalars]) / sum_over_tables([1] * len(tables))
    # A configuration gains nothing where it was too slow to fit, but an entry for regression is judged on regression.
    regression_weight = weights @ [not table.class_count for table in tables]
    exposures = mean_priorities * [regression_weight if is_for_regression(name) else weights.sum() for name in names]
    portfolio = {FIRST_NAME: (FIRST_GAIN, cost_factors[names.index(FIRST_NAME)])}
    random = np.random.default_rng(0)
    while len(portfolio) < min(PORTFOLIO_SIZE, len(names)):
        table_gains = [compute_mean_gains(table, table.find_indices(portfolio), random) for table in tables]
        gains = sum_over_tables([GAIN_SCALE * np.log1p(gains / GAIN_SCALE) for gains in table_gains]) / exposures
        priorities = racing.compute_priorities(gains * mean_priorities, costs)
        index = int(np.argmax(np.where(np.isin(names, list(portfolio)), -1, priorities)))
        portfolio[names[index]] = (max(gains[index], 1e-6), cost_factors[index])
    return portfolio


class ReplayFitter:
    """A `racing.Fitter` that looks up stored fits, with `fold_rows` as the first fold."""

    worker_count, member_seconds = 1, 0.0

    def __init__(self, table: StoredTable, fold_rows: np.ndarray, gram: np.ndarray, budget: float) -> None:
        self.table, self.errors, self.gram = table, table.errors[:, fold_rows], gram
        self.seconds, self.members = table.scalars["seconds"], list[int]()
        self.seconds_left = budget * FOLD_COUNT * float(np.median(self.seconds))

    def screen(self, names: Sequence[str], next_names: Sequence[str]) -> dict[str, racing.Screening]:
        (index,) = self.table.find_indices(names)
        seconds, max_seconds = self.seconds[index], self.seconds_left / FOLD_COUNT
        self.seconds_left -= min(seconds, max_seconds)  # the scheduler cancels a fit whose other folds cannot finish
        screening = racing.Screening(self.errors[index], seconds, self.table.scalars["inference_cost"][index])
        return {names[0]: screening} if seconds < max_seconds else {}

    def finish(self, names: Sequence[str], next_names: Sequence[str]) -> None:
        self.members += self.table.find_indices(names)
        self.seconds_left -= (FOLD_COUNT - 1) * self.seconds[self.table.find_indices(names)].sum()

    def fit_blend(self) -> racing.Blend | None:
        if not self.members:
            return None
        gram = self.gram[np.ix_(self.members, self.members)]
        weights = solve_simplex_weights(gram)
        return racing.Blend(np.tensordot(weights, self.errors[self.members], 1), weights @ gram @ weights)


def list_contenders(table: StoredTable, portfolio: Portfolio) -> list[racing.Contender]:
    configurations, contenders = list_configurations(), []
    for index in table.find_indices(portfolio):
        name, scalars = table.names[index], {key: values[index] for key, values in table.scalars.items()}
        gain, seconds = np.multiply(portfolio[name], (scalars["priority"], scalars["nominal_seconds"]))
        model = MODELS[configurations[name]["model"]]
        gain *= MANY_CLASSES_FACTOR if table.class_count >= MANY_CLASSES and model.per_class else 1
        contenders.append(racing.Contender(name, gain, seconds, FOLD_COUNT, model.regressor))
    return racing.sort_contenders(contenders)


def fit_in_order(contenders: Sequence[racing.Contender], fitter: ReplayFitter) -> None:
    """The alternative to racing: finish every contender that fits in the remaining time."""
    for contender in contenders:
        if FOLD_COUNT * contender.estimated_seconds < fitter.seconds_left and fitter.screen([contender.name], []):
            fitter.finish([contender.name], [])


def split_rows(table: StoredTable, seed: int) -> list[np.ndarray]:
    """Return a random first fold, and two halves of the other rows."""
    rows = np.random.default_rng(seed).permutation(len(table.targets))
    return [rows[: table.fold_size], rows[table.fold_size :: 2], rows[table.fold_size + 1 :: 2]]


def replay_table(table: StoredTable, portfolio: Portfolio) -> np.ndarray:
    """Return, for each budget, the log errors in order and with racing, and the log optimism of the first fold.

    One half of the rows fits the weights, and the other is scored. The optimism compares racing with fitting in order.
    """
    contenders, results = list_contenders(table, portfolio), np.zeros((3, len(BUDGETS)))
    for seed in range(DRAW_COUNT):
        fold_rows, *halves = split_rows(table, seed)
        for weight_rows, test_rows in (halves, halves[::-1]):
            gram = table.compute_gram(weight_rows[: table.row_count])
            for column, budget in enumerate(BUDGETS):
                for row, policy in enumerate((fit_in_order, racing.run_race)):
                    fitter = ReplayFitter(table, fold_rows, gram, budget)
                    policy(contenders, fitter)
                    members = fitter.members or [int(fitter.seconds.argmin())]
                    log_error = np.log(table.compute_error(members, gram, test_rows))
                    optimism = log_error - np.log(table.compute_error(members, gram, fold_rows) or 1)
                    results[row, column] += log_error
                    results[2, column] += optimism if row else -optimism
    return results / (2 * DRAW_COUNT)


def select_held_out_portfolios(tables: Sequence[StoredTable]) -> list[Portfolio]:
    """Return a portfolio for each table, chosen without its group of sources."""
    sources = sorted({table.source for table in tables})
    groups = [sources.index(table.source) % GROUP_COUNT for table in tables]
    portfolios = {
        held_out: select_portfolio([table for table, group in zip(tables, groups, strict=True) if group != held_out])
        for held_out in set(groups)
    }
    return [portfolios[group] for group in groups]


def write_portfolio(portfolio: Portfolio) -> None:
    configurations = list_configurations()
    entries = {}
    for key, (gain, factor) in portfolio.items():
        name, configuration = key, configurations[key]
        if re.search(r"_r\d+$", key):  # a random configuration is shown to users by its preset and features
            stem = f"{configuration['model']}_{configuration['features']}".removesuffix("_plain")
            name = next(f"{stem}_v{number}" for number in count(2) if f"{stem}_v{number}" not in entries)
        entries[name] = {"priority": float(f"{gain:.3g}"), "cost_factor": float(f"{factor:.2g}")} | configuration
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    LEARNED_PORTFOLIO_PATH.write_text(f"{{\n{lines}\n}}\n", "utf-8")


def main(store: Path) -> None:
    tables = load_tables(store, len(STAGES))
    write_portfolio(select_portfolio(tables))
    pairs = zip(tables, select_held_out_portfolios(tables), strict=True)
    in_order, raced, optimism = np.mean([replay_table(table, portfolio) for table, portfolio in pairs], axis=0)
    print_row("budget", *BUDGETS)
    print_row("error in order, relative", *np.exp(in_order - in_order[0]))
    print_row("error with racing", *np.exp(raced - in_order[0]))
    print_row("optimism of all folds, %", *(100 * optimism / FOLD_COUNT))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
