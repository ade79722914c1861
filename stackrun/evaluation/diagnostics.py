"""Model diversity and error statistics, computed from stored predictions."""

import math

import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.scales import compute_scale
from stackrun.core.task import Targets
from stackrun.ensembling.cross_fitting import THRESHOLD_SUFFIX, Result
from stackrun.ensembling.strategies.nnls import compute_weighted_errors, solve_simplex_weights
from stackrun.evaluation.outcome import Outcome
from stackrun.runs.records import Diversity, ErrorDetails

_MAX_CELLS = 400_000  # rows x classes; more would only change digits that are not shown
_MAX_CLASSES = 50  # a larger confusion matrix is unreadable
_RESIDUAL_QUANTILES = {"min": 0, "5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95, "max": 1}


def get_member_weights(result: Result) -> dict[str, float] | None:
    weights = result.ensemble.combiner.weights if result.ensemble.combiner else None
    return None if weights is None else dict(zip(result.members, weights.tolist(), strict=True))


def compute_diversity(outcome: Outcome) -> Diversity | None:
    """Return the correlation of the models' errors, and how the best weighted average scores without each model."""
    folds, metric = outcome.plan.folds, outcome.plan.metric
    models = {
        name: result.out_of_fold
        for name, result in outcome.results.items()
        if result.out_of_fold and result.kind != "baseline" and not (result.members or name.endswith(THRESHOLD_SUFFIX))
    }
    if len(models) < 2:
        return None
    step = math.ceil(len(folds.rows) * max(len(outcome.plan.targets.classes), 1) / _MAX_CELLS)
    fold_samples = [positions[::step] for positions in folds.positions]
    fold_members = [[model[positions] for model in models.values()] for positions in fold_samples]
    sample = np.concatenate(fold_samples)
    errors = compute_weighted_errors([model[sample] for model in models.values()], outcome.cross_fitter.targets[sample])
    fold_ends = np.cumsum([len(positions) for positions in fold_samples])[:-1] * errors.shape[1] // len(sample)
    grams = [fold_errors @ fold_errors.T for fold_errors in np.split(errors, fold_ends, axis=1)]
    scored_splits = range(int(folds.is_forward), len(fold_samples))
    targets = outcome.cross_fitter.targets[np.concatenate([fold_samples[split] for split in scored_splits])]
    training_grams = {
        split: np.sum([grams[fold] for fold in folds.get_training_folds(split)], axis=0) for split in scored_splits
    }

    def score_subset(indices: np.ndarray) -> float:
        blends = []
        for split, gram in training_grams.items():
            weights = zip(indices, solve_simplex_weights(gram[np.ix_(indices, indices)]), strict=True)
            blends.append(sum(weight * fold_members[split][index].values for index, weight in weights if weight))
        return metric.compute_signed_score(targets, Predictions(np.concatenate(blends), fold_members[0][0].kind))

    all_indices = np.arange(len(models))
    full_score = score_subset(all_indices)
    changes = {name: score_subset(np.delete(all_indices, index)) - full_score for index, name in enumerate(models)}
    tolerance = 1e-10 * abs(full_score)
    with np.errstate(invalid="ignore", divide="ignore"):  # a perfect model's errors have no variance
        correlation = np.corrcoef(errors)
    pairwise = correlation[np.triu_indices(len(models), 1)]
    return {
        "models": list(models),
        "error_correlation": correlation.round(4).tolist(),
        "mean_correlation": float(np.nanmean(pairwise)) if np.isfinite(pairwise).any() else None,
        "change_without": {name: 0.0 if abs(change) < tolerance else change for name, change in changes.items()},
    }


def compute_error_details(targets: Targets, predictions: Predictions) -> ErrorDetails:
    if not targets.classes:
        residuals = targets.values - predictions.values[:, 0]
        quantiles = np.quantile(residuals, list(_RESIDUAL_QUANTILES.values())).tolist()
        scale = compute_scale(residuals)
        mean, sd = (float(statistic(residuals / scale)) * scale for statistic in (np.mean, np.std))
        return {"residuals": {"mean": mean, "sd": sd, **dict(zip(_RESIDUAL_QUANTILES, quantiles, strict=True))}}
    class_count = len(targets.classes)
    cells = (targets.values * class_count + predictions.labels)[targets.values >= 0]
    confusion = np.bincount(cells, minlength=class_count**2).reshape(class_count, -1)
    correct, actual = confusion.diagonal(), confusion.sum(axis=1)
    predicted = np.bincount(predictions.labels, minlength=class_count)
    with np.errstate(invalid="ignore"):
        precision, recall, f1 = correct / predicted, correct / actual, 2 * correct / (actual + predicted)
    return {
        "confusion": confusion.tolist() if class_count <= _MAX_CLASSES else None,
        "classes": [
            {"precision": precision[code], "recall": recall[code], "f1": f1[code], "rows": int(actual[code])}
            for code in range(class_count)
        ],
    }
