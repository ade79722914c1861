"""Among many models, is it better to choose by the top cross-validated score, or always to choose the blend?

    python benchmarks/selection.py STORE

STORE is from portfolio_search.py. Some of each table's held-out rows choose, and the others score the choice.
"""

import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from portfolio_store import StoredTable, load_tables
from portfolio_tables import STAGES
from timing import print_row

from stackrun.ensembling.strategies.nnls import solve_simplex_weights

FOLD_COUNT, REPEAT_COUNT = 5, 12


def compare_choices(table: StoredTable, model_count: int, row_count: int, seed: int) -> tuple[float, float]:
    """Return the errors on new rows of the result with the top score, and of the blend."""
    random = np.random.default_rng(seed)
    models = random.permutation(len(table.names))[:model_count]
    rows, new_rows = np.split(random.permutation(len(table.targets)), [row_count])
    gram, folds = table.compute_gram(rows), np.array_split(rows, FOLD_COUNT)
    out_of_fold = []
    for fold in folds:
        weights = solve_simplex_weights((gram - table.compute_gram(fold))[np.ix_(models, models)])
        out_of_fold.append(np.tensordot(weights, table.errors[np.ix_(models, fold)], 1))
    model_scores = [table.score_errors(table.errors[model, rows], rows) for model in models]
    blend_error = table.compute_error(models, gram, new_rows)
    if table.score_errors(np.concatenate(out_of_fold), rows) < min(model_scores):
        return blend_error, blend_error
    return table.score_errors(table.errors[models[np.argmin(model_scores)], new_rows], new_rows), blend_error


def main(store: Path) -> None:
    tables = [table for table in load_tables(store, len(STAGES)) if not table.is_synthetic]
    print_row("models", "rows", "tables", "error of the top score over the blend's", "least", "greatest")
    for model_count in (3, 8, 20):
        for row_count in (500, 1500):
            ratios = [
                np.divide(
                    *np.sum([compare_choices(table, model_count, row_count, seed) for seed in range(REPEAT_COUNT)], 0)
                )
                for table in tables
                if row_count < 0.7 * len(table.targets)
            ]
            print_row(model_count, row_count, len(ratios), geometric_mean(ratios), min(ratios), max(ratios))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
