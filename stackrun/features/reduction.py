"""Reduce fitted scikit-learn transformers to stackrun's own, which load and transform without the library."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
from sklearn import decomposition, feature_selection, impute, pipeline, preprocessing
from sklearn.feature_extraction.text import TfidfVectorizer

from stackrun.features.base import Transformer
from stackrun.features.categories import Lookup
from stackrun.features.group_keys import to_levels
from stackrun.features.quantiles import Quantiles
from stackrun.features.splines import Splines
from stackrun.features.steps import (
    Affine,
    Chain,
    ColumnSelection,
    Concatenation,
    Imputer,
    LevelIndicators,
    Projection,
    Scaler,
)
from stackrun.features.tfidf import Tfidf
from stackrun.model.fit import Encoder


def reduce_transformer(step: Any, dtype: Any = float) -> Transformer | None:
    """Return the equivalent of the fitted `step` for a matrix of `dtype`, or None if it has none."""
    if isinstance(step, Transformer):
        return replace(step) if is_dataclass(step) else step  # without the attributes that scikit-learn gave it
    if step is None or isinstance(step, str):  # "passthrough"
        return Chain([])
    reducer = _REDUCERS.get(type(step))  # a subclass may do anything
    return reducer(step, np.dtype(dtype)) if reducer else None


def fit_step(step: Any, matrix: Any, targets: np.ndarray) -> tuple[Any, Any]:
    """Fit the scikit-learn `step`. Return its reduction, or else `step`, and the output of that for `matrix`."""
    step.fit(matrix if getattr(step, "copy", True) else matrix.copy(), targets)
    fitted = reduce_transformer(step, matrix.dtype) or step
    return fitted, fitted.transform(matrix)


def can_reduce_step(step: Any, previous_steps: Sequence[Any], excluded: Collection[type] = ()) -> bool:
    """Return whether `step` of `Encoder.steps` may be replaced. The user's steps may pass on frames or other types."""
    is_known = type(step) in _STEP_REDUCERS and type(step) not in excluded
    returns_frame = getattr(step, "_sklearn_output_config", {}).get("transform", "default") != "default"
    return is_known and not returns_frame and all(isinstance(other, Transformer) for other in previous_steps)


class StoredEncoder(Encoder):
    """The encoder of a run of format 1 or 2. It becomes an `Encoder` of reduced transformers as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        blocks = [(columns, step and (reduce_transformer(step) or step)) for columns, step in state["blocks"]]
        steps: list[Any] = []
        for step in state["steps"]:
            # The last digits of `Splines` differ from the library's, and a booster could have split on those.
            is_exact = can_reduce_step(step, steps, excluded=[preprocessing.SplineTransformer])
            steps.append((is_exact and reduce_transformer(step, state["dtype"])) or step)
        object.__setattr__(self, "__class__", Encoder)
        vars(self).update(state, blocks=blocks, steps=steps)


def _reduce_all(steps: Sequence[Any], dtype: np.dtype, combine: Callable[[Any], Transformer]) -> Transformer | None:
    reduced = [reduce_transformer(step, dtype) for _, step in steps if step != "drop"]
    return combine(reduced) if all(reduced) else None


def _reduce_union(union: Any, dtype: np.dtype) -> Transformer | None:
    return None if union.transformer_weights else _reduce_all(union.transformer_list, dtype, Concatenation)


def _reduce_standard_scaler(scaler: Any, dtype: np.dtype) -> Scaler:
    center = scaler.mean_.astype(dtype) if scaler.with_mean else None
    return Scaler(center, scaler.scale_.astype(dtype) if scaler.with_std else None)


def _reduce_min_max_scaler(scaler: Any, _: np.dtype) -> Affine:
    low, high = map(float, scaler.feature_range)
    return Affine(scaler.scale_, scaler.min_, (low, high) if scaler.clip else None)


def _reduce_imputer(imputer: Any, dtype: np.dtype) -> Imputer | None:
    fill_values = imputer.statistics_.astype(dtype)
    imputes_nan = isinstance(imputer.missing_values, float) and np.isnan(imputer.missing_values)
    if not imputes_nan or np.isnan(fill_values).any():  # the library drops a column whose fill value is NaN
        return None
    return Imputer(fill_values, imputer.indicator_.features_ if imputer.add_indicator else np.empty(0, int))


def _reduce_quantiles(transformer: Any, _: np.dtype) -> Quantiles:
    return Quantiles(transformer.quantiles_, transformer.references_, transformer.output_distribution == "normal")


def _reduce_splines(transformer: Any, _: np.dtype) -> Splines | None:
    names = ("degree", "knots", "extrapolation", "include_bias", "sparse_output", "handle_missing")
    if " ".join(str(getattr(transformer, name)) for name in names) != "3 uniform constant True False error":
        return None
    first_knots, last_knots = np.array([spline.t[[3, -4]] for spline in transformer.bsplines_], float).T.copy()
    return Splines(first_knots, last_knots, transformer.n_knots - 1)


def _reduce_one_hot(encoder: Any, _: np.dtype) -> Transformer | None:
    if encoder.handle_unknown != "ignore" or encoder.drop is not None:
        return None
    levels = [to_levels(categories.astype(float)) for categories in encoder.categories_]
    if encoder.max_categories is None and encoder.min_frequency is None:
        return LevelIndicators(np.repeat(np.arange(len(levels)), list(map(len, levels))), np.concatenate(levels))
    tables = []
    for column_levels, infrequent in zip(levels, encoder.infrequent_categories_, strict=True):
        is_frequent = ~np.isin(column_levels, [] if infrequent is None else to_levels(infrequent.astype(float)))
        output_indices = np.where(is_frequent, np.cumsum(is_frequent) - 1, is_frequent.sum())
        tables.append(np.append(output_indices, -1)[:, None] == np.arange(output_indices.max() + 1))
    return Lookup("indicator", levels, tables)


def _reduce_target_encoder(encoder: Any, _: np.dtype) -> Lookup:
    levels, means = [to_levels(categories.astype(float)) for categories in encoder.categories_], encoder.target_mean_
    starts = range(0, len(encoder.encodings_), np.size(means))  # it has an array for each column and class
    tables = [np.vstack([np.column_stack(encoder.encodings_[i : i + np.size(means)]), means]) for i in starts]
    return Lookup("mean target", levels, tables)


def _reduce_selector(selector: Any, _: np.dtype) -> ColumnSelection:
    return ColumnSelection(selector.get_support(indices=True))


def _reduce_svd(svd: Any, _: np.dtype) -> Projection:
    variances = svd.explained_variance_
    return Projection(svd.components_.T, bool(variances.min() <= 1e-14 * variances.max()))


def _reduce_pca(pca: Any, dtype: np.dtype) -> Chain:
    deviations = np.sqrt(pca.explained_variance_)
    scale = np.maximum(deviations, np.finfo(deviations.dtype).eps) if pca.whiten else None
    return Chain([_reduce_svd(pca, dtype), Scaler((pca.mean_[None] @ pca.components_.T)[0], scale)])


def _reduce_vectorizer(vectorizer: Any, _: np.dtype) -> Tfidf:
    """Only the recipes of formats 1 and 2 have one, so its other settings are known."""
    idf = vectorizer.idf_.astype(vectorizer.dtype)
    return Tfidf.from_terms(vectorizer.get_feature_names_out(), idf, vectorizer.token_pattern)


Reducer = Callable[[Any, np.dtype], Transformer | None]  # returns None for settings that have no equivalent
# For a dense matrix, each of these returns a dense matrix of the same dtype.
_STEP_REDUCERS: dict[type, Reducer] = {
    impute.SimpleImputer: _reduce_imputer,
    preprocessing.StandardScaler: _reduce_standard_scaler,
    preprocessing.RobustScaler: lambda scaler, _: Scaler(scaler.center_, scaler.scale_),
    preprocessing.MinMaxScaler: _reduce_min_max_scaler,
    preprocessing.MaxAbsScaler: lambda scaler, _: None if scaler.clip else Scaler(None, scaler.scale_),
    preprocessing.QuantileTransformer: _reduce_quantiles,
    preprocessing.SplineTransformer: _reduce_splines,
    feature_selection.SelectKBest: _reduce_selector,
    feature_selection.SelectPercentile: _reduce_selector,
    feature_selection.VarianceThreshold: _reduce_selector,
    decomposition.PCA: _reduce_pca,
    decomposition.TruncatedSVD: _reduce_svd,
}
# The others may return the same numbers in another type of matrix, which only `Encoder.join` and ONNX make uniform.
_REDUCERS: dict[type, Reducer] = _STEP_REDUCERS | {
    pipeline.Pipeline: lambda step, dtype: _reduce_all(step.steps, dtype, Chain),
    pipeline.FeatureUnion: _reduce_union,
    preprocessing.FunctionTransformer: lambda step, _: Chain([]) if step.func is None else None,
    preprocessing.OneHotEncoder: _reduce_one_hot,
    preprocessing.TargetEncoder: _reduce_target_encoder,
    TfidfVectorizer: _reduce_vectorizer,
}
