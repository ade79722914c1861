"""Fit the configurations of portfolio_space.py, and store their held-out predictions and CPU seconds.

    python benchmarks/portfolio_search.py STORE SUITE...

All run on the first stage's tables, and only the most useful on each later stage's. Stored fits are skipped, so the
search resumes after an interruption or with new configurations. portfolio_selection.py reads the result.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from portfolio_space import NAMED_CONFIGURATIONS, list_configurations
from portfolio_store import TARGETS_FILE, StoredTable, load_tables
from portfolio_tables import STAGES, write_table

from stackrun.config.loading import parse_config
from stackrun.ensembling.strategies.nnls import solve_simplex_weights
from stackrun.execution.jobs import Failure, Job, load_model
from stackrun.execution.runner import JobRunner
from stackrun.learners.candidates import make_candidate
from stackrun.search.plan import Plan
from stackrun.search.portfolio import PortfolioEntry, select_entries
from stackrun.workflow.experiment import prepare_experiment

SURVIVOR_COUNTS = (78, 26)  # of the random configurations, after each stage but the last
MAX_NOMINAL_SECONDS = 8  # of one fit


def fit_entry(plan: Plan, entry: PortfolioEntry, path: Path) -> None:
    """Fit the first fold, and predict its validation rows and the held-out rows."""
    dataset, (train, valid) = plan.dataset, plan.folds.splits[0]
    candidate = make_candidate(entry.spec, plan.config, dataset.task, "auto")
    nominal_seconds = candidate.estimate_seconds(len(train), len(plan.targets.classes))
    if nominal_seconds > MAX_NOMINAL_SECONDS:
        return
    start_time = time.process_time()
    fit = JobRunner(dataset).run(Job(candidate, "", train, valid))
    seconds = time.process_time() - start_time
    if isinstance(fit, Failure):
        raise SystemExit(f"{path}: {fit.reason}")
    predictions = load_model(fit.model).predict(dataset.test_rows.select(candidate.recipe.feature_ids))
    np.savez(
        path,
        valid=fit.predictions["valid"].values.astype(np.float32),
        test=predictions.values.astype(np.float32),
        seconds=seconds,
        nominal_seconds=nominal_seconds,
        inference_cost=fit.footprint.cost * (1 if candidate.refit else len(plan.folds.splits)),
        priority=entry.priority,
    )


def rank_configurations(tables: Sequence[StoredTable]) -> list[str]:
    """Sort by mean weight in blends of random subsets, with a penalty on time. A near copy then ranks as well."""
    random, weights = np.random.default_rng(0), defaultdict(list)
    for table in tables:
        costs = table.scalars["seconds"] / np.median(table.scalars["seconds"]) * table.gram.diagonal().min()
        for _ in range(150):
            subset = random.permutation(len(table.names))[:15]
            penalties = random.choice([0.003, 0.015, 0.05]) * costs[subset]
            gram = table.gram[np.ix_(subset, subset)] + (penalties[:, None] + penalties) / 2
            for index, weight in zip(subset, solve_simplex_weights(gram), strict=True):
                weights[table.names[index]].append(weight)
    return sorted(weights, key=lambda name: -np.mean(weights[name]))


def main(store: Path, *suites: Path) -> None:
    entries = {name: PortfolioEntry(priority=1, **keys) for name, keys in list_configurations().items()}
    for index, stage in enumerate(STAGES):
        if index:
            ranked = [name for name in rank_configurations(load_tables(store, index)) if name in entries]
            survivors = [name for name in ranked if name not in NAMED_CONFIGURATIONS][: SURVIVOR_COUNTS[index - 1]]
            entries = {name: entries[name] for name in (*NAMED_CONFIGURATIONS, *survivors)}
        for source, row_count, quantile in stage:
            table = write_table(source, row_count, quantile, suites, store)
            config = parse_config(table.make_config(base_models="auto", folds=10 if row_count < 5000 else 5))
            plan = prepare_experiment(config, table.directory).plan
            np.savez(
                table.directory / TARGETS_FILE,
                valid=plan.targets.values[plan.folds.splits[0][1]],
                test=plan.dataset.test_targets.values,
                class_count=len(plan.targets.classes),
            )
            (table.directory / "fits").mkdir(exist_ok=True)
            selected = select_entries(entries, config.base_models[0], plan.config, plan.dataset.task, plan.metric)
            for name, entry in selected.items():
                if not (path := table.directory / "fits" / f"{name}.npz").exists():
                    fit_entry(plan, entry, path)
            print(f"{table.name}: {len(selected)} configurations, {time.process_time():.0f} CPU s so far", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
