"""One stack, or four strategies, as users of other libraries write them. `speed.py` times this file."""

import json
import sys
import warnings
from importlib import import_module
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score, train_test_split


def make_models(paths: list[str], rows: int, n_jobs: int) -> list[tuple[str, Any]]:
    models = []
    for path in paths:
        module, _, name = path.rpartition(".")
        model = getattr(import_module(module), name)()
        quiet = {"verbose": -1} if module == "lightgbm" else {}
        seeded = {"random_state": 0} if "random_state" in model.get_params() else {}
        # Where the peer runs one fit at a time, the model gets the cores.
        is_threaded = "n_jobs" in model.get_params() and "linear" not in module and rows > 2000
        threads = (
            {"n_jobs": -1 if n_jobs == 1 and is_threaded else 1}
            if is_threaded or not module.startswith("sklearn")
            else {}
        )
        models.append((name, model.set_params(**quiet, **seeded, **threads)))
    return models


def run_with_shared_predictions(
    models: list[Any], X: np.ndarray, y: np.ndarray, test: np.ndarray, folds: Any, n_jobs: int
) -> None:
    """Four strategies from one cross_val_predict and one full fit for each model, for two classes."""
    out_of_fold = np.column_stack(
        [cross_val_predict(model, X, y, cv=folds, method="predict_proba", n_jobs=n_jobs)[:, 1] for model in models]
    )
    fitted = Parallel(n_jobs)(delayed(model.fit)(X, y) for model in models)
    in_sample, new = (np.column_stack([model.predict_proba(rows)[:, 1] for model in fitted]) for rows in (X, test))
    cross_val_score(LogisticRegression(), out_of_fold, y, cv=folds)
    for rows in (out_of_fold, in_sample):
        LogisticRegression().fit(rows, y).predict(new)
    for votes, new_votes in ((out_of_fold, new), (out_of_fold > 0.5, new > 0.5)):
        print(np.mean((votes.mean(axis=1) > 0.5) == y), np.mean(new_votes.mean(axis=1) > 0.5))


def main(peer: str, jobs: str, data: str, classes: str) -> None:
    warnings.simplefilter("ignore")
    table, n_jobs = np.loadtxt(data, delimiter=",", skiprows=1), int(jobs)
    X, test, y, _ = train_test_split(
        table[:, :-1], table[:, -1].astype(int), test_size=0.2, random_state=0, stratify=table[:, -1]
    )
    models = make_models(json.loads(classes), len(X), n_jobs)
    folds, meta, estimators = (
        StratifiedKFold(5, shuffle=True, random_state=0),
        LogisticRegression(),
        [model for _, model in models],
    )

    if peer == "careful":
        run_with_shared_predictions(estimators, X, y, test, folds, n_jobs)
    elif peer == "vecstack":
        from vecstack import stacking

        train_level, test_level = stacking(
            estimators, X, y, test, regression=False, needs_proba=True, n_folds=5, stratified=True, shuffle=True
        )
        meta.fit(train_level, y).predict(test_level)
    elif peer == "mlxtend":
        from mlxtend.classifier import StackingCVClassifier

        StackingCVClassifier(estimators, meta, use_probas=True, cv=folds, n_jobs=n_jobs).fit(X, y).predict(test)
    else:
        from sklearn.ensemble import StackingClassifier, VotingClassifier

        StackingClassifier(models, meta, cv=folds, n_jobs=n_jobs).fit(X, y).predict(test)
        if peer == "four":
            fitted = [(name, model.fit(X, y)) for name, model in models]
            StackingClassifier(fitted, meta, cv="prefit").fit(X, y).predict(test)
            for voting in ("hard", "soft"):
                cross_val_score(VotingClassifier(models, voting=voting), X, y, cv=folds, n_jobs=n_jobs)
                VotingClassifier(models, voting=voting, n_jobs=n_jobs).fit(X, y).predict(test)


if __name__ == "__main__":
    main(*sys.argv[1:])
