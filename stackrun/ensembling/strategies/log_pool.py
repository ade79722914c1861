"""Non-negative weights on the members' log-probabilities, and a bias for each class.

It is a logistic regression with one weight per member, not one per pair of classes, so it stays small for any number
of classes. With a single member it is a calibrator.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize, nnls

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.ensembling.pruning import Solver, refit_pruned_pool
from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool

# Precisions of the priors, in units of one row's loss. They shrink weights toward equal, and biases toward zero.
_WEIGHT_PRIOR, _CALIBRATION_PRIOR, _BIAS_PRIOR = 4.0, 0.02, 1.0
# Trees and nearest neighbors output 0 for any probability below one in a few hundred.
_COARSE_FLOOR, _FINE_FLOOR = 2e-3, 1e-7


def fit_combiner(inputs: CombinerInput) -> Pool:
    members, targets = inputs.members, inputs.targets
    if len(members) == 1:
        return fit_pool(members, targets)
    pool, solve = _fit_with_solver(members, targets)
    weights = inputs.compute_pruned_weights(solve)
    if np.array_equal(weights != 0, pool.used):
        return pool
    return refit_pruned_pool(weights, lambda indices: fit_pool([members[index] for index in indices], targets))


def create_solver(inputs: CombinerInput) -> Solver:
    return _fit_with_solver(inputs.members, inputs.targets)[1]


def fit_pool(members: Sequence[Predictions], targets: Targets) -> Pool:
    return _minimize_log_loss(*_compute_logits(members), targets)


def _compute_logits(members: Sequence[Predictions]) -> tuple[np.ndarray, np.ndarray]:
    """Return logits of shape (members, classes, rows), for contiguous sums over classes, and each member's floor."""
    floors = np.array([_COARSE_FLOOR if np.mean(member.values == 0) > 0.01 else _FINE_FLOOR for member in members])
    logits = np.empty((len(members), *members[0].values.T.shape), np.float32)
    for index, member in enumerate(members):
        np.log(member.values.T + floors[index], out=logits[index], dtype=np.float32)
    logits -= logits.max(axis=1, keepdims=True)
    return logits, floors


def _normalize_row_weights(targets: Targets) -> np.ndarray:
    return (targets.row_weights / (targets.row_weights.mean() or 1)).astype(np.float32)


def _minimize_log_loss(logits: np.ndarray, floors: np.ndarray, targets: Targets) -> Pool:
    member_count, class_count, rows = len(logits), len(targets.classes), np.arange(len(targets))
    flat_logits, row_weights = logits.reshape(member_count, -1), _normalize_row_weights(targets)
    start = np.r_[np.full(member_count, 1 / member_count), np.zeros(class_count)]  # the weights, then the biases
    weight_prior = _WEIGHT_PRIOR if member_count > 1 else _CALIBRATION_PRIOR
    prior = np.r_[np.full(member_count, weight_prior), np.full(class_count, _BIAS_PRIOR)]

    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, biases = np.split(point.astype(np.float32), [member_count])
        scores = (weights @ flat_logits).reshape(class_count, -1) + biases[:, None]
        scores -= scores.max(axis=0)
        true_scores = scores[targets.values, rows]
        np.exp(scores.clip(-60, out=scores), out=scores)  # smaller values would be slow subnormal floats
        total = scores.sum(axis=0)
        loss = np.sum(row_weights * (np.log(total) - true_scores), dtype=float) + prior @ (point - start) ** 2 / 2
        scores *= row_weights / total
        scores[targets.values, rows] -= row_weights
        gradient = np.r_[flat_logits @ scores.ravel(), scores.sum(axis=1)] + prior * (point - start)
        return loss / len(rows), gradient / len(rows)

    bounds = [(0, None)] * member_count + [(None, None)] * class_count
    options = {"maxiter": 100, "ftol": 1e-7, "gtol": 1e-5, "maxcor": 30}
    best = minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return Pool("log", best[:member_count], best[member_count:], floors)


def _fit_with_solver(members: Sequence[Predictions], targets: Targets) -> tuple[Pool, Solver]:
    """Return the pool, and a solver that uses the quadratic approximation of the log loss at the pool's weights."""
    logits, floors = _compute_logits(members)
    pool = _minimize_log_loss(logits, floors, targets)
    row_weights, rows = _normalize_row_weights(targets), np.arange(len(targets))
    scores = np.tensordot(pool.weights.astype(np.float32), logits, 1) + np.asarray(pool.bias, np.float32)[:, None]
    probabilities = np.exp((scores - scores.max(axis=0)).clip(-30))
    probabilities /= probabilities.sum(axis=0)
    loss = float(-row_weights.astype(float) @ np.log(probabilities[targets.values, rows]))
    logits -= np.einsum("mcr,cr->mr", logits, probabilities)[:, None]
    gradient = -logits[:, targets.values, rows].astype(float) @ row_weights
    mass = probabilities * row_weights
    # The biases are optimized for any weights, so the Hessian of the weights is the Schur complement.
    mixed_hessian = np.einsum("mcr,cr->mc", logits, mass).astype(float)
    bias_hessian = np.diag(mass.sum(axis=1, dtype=float) + _BIAS_PRIOR) - mass.astype(float) @ probabilities.T
    logits *= np.sqrt(mass)
    flat_logits = logits.reshape(len(logits), -1)
    hessian = flat_logits @ flat_logits.T - mixed_hessian @ np.linalg.solve(bias_hessian, mixed_hessian.T)
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    scales = np.sqrt(eigenvalues.clip(1e-6 * max(eigenvalues.max(), 1)))
    design, offset = scales[:, None] * eigenvectors.T, eigenvectors.T @ gradient / scales
    response = design @ pool.weights - offset

    def solve(indices: np.ndarray) -> tuple[np.ndarray, float]:
        count, penalty = len(indices), _WEIGHT_PRIOR**0.5
        system = np.vstack([design[:, indices], penalty * np.eye(count)])
        weights = nnls(system, np.r_[response, np.full(count, penalty / count)], maxiter=100 * count)[0]
        return weights, loss + float(np.sum((design[:, indices] @ weights - response) ** 2) - offset @ offset) / 2

    return pool, solve
