"""The contract between stackrun and a library. The defaults suit any scikit-learn-compatible class."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from stackrun.config.registry import Style
from stackrun.core.footprint import Footprint
from stackrun.core.task import Targets
from stackrun.features.recipe import Recipe
from stackrun.features.target_scale import TargetRule
from stackrun.learners.early_stopping import EarlyStoppingMonitor
from stackrun.model.fit import Link, Model
from stackrun.model.form import Form
from stackrun.user_code.importing import get_module_name

Params = dict[str, Any]
# The value of a parameter that refers to columns: a direction for each column; groups of columns that may interact;
# a number for each column; the categorical columns; the ignored columns; or a value that cannot be translated.
ColumnParamKind = Literal["monotone", "groups", "per_column", "categories", "ignored", "unsupported"]
TEST_FIT_ROUNDS = 2
CHECKED_ROW_COUNT = 64  # on which a form is compared with its library
THREAD_PARAMS = ("n_jobs", "nthread", "nthreads", "num_thread", "num_threads", "thread_count")


@dataclass(frozen=True)
class Sample:
    """Rows in the estimator's input format."""

    matrix: Any
    target: np.ndarray
    weights: np.ndarray | None

    @property
    def weight_options(self) -> Params:
        return {} if self.weights is None else {"sample_weight": self.weights}


class Adapter:
    library: ClassVar[str] = ""  # the import name
    column_params: ClassVar[Mapping[str, ColumnParamKind]] = {}
    # Other parameters that depend on column indices, although their documented types do not say so.
    positional_params: ClassVar[tuple[str, ...]] = ()
    unsupported_params: ClassVar[Mapping[str, str]] = {}  # parameters that cannot work in a run, with the reasons
    # Parameters that refer to the second of two classes. If one is set, the positive class is made the second.
    positive_class_params: ClassVar[tuple[str, ...]] = ("scale_pos_weight",)
    supports_early_stopping: ClassVar[bool] = False  # implements `fit_with_early_stopping` and predicts at any round
    stopping_rounds_param: ClassVar[str | None] = None  # the library's parameter for early stopping
    device_param: ClassVar[str | None] = None  # the parameter that selects a CPU or a GPU
    rounds_param: ClassVar[str] = "n_estimators"
    accepts_validation_set: ClassVar[bool] = False  # stops by itself, on the rows from `split_validation_rows`
    uses_threads: ClassVar[bool] = False  # results do not depend on the thread count, so a fit may use idle cores
    starts_threads: ClassVar[bool] = False  # a fit leaves threads running, even if it is limited to one
    needs_integer_categories: ClassVar[bool] = False  # truncates the values of a categorical column to integers
    needs_integer_dtype: ClassVar[bool] = False  # accepts category codes only in an integer column
    needs_column_names: ClassVar[bool] = False  # `fit` gets the option `column_names`, which is empty if unknown
    max_row_count: ClassVar[int] = sys.maxsize
    max_class_count: ClassVar[int] = sys.maxsize
    drops_zero_weight_classes: ClassVar[bool] = False  # omits a class whose rows all have a weight of zero
    float64_tolerance: ClassVar[float] = 1e-8  # of a form's outputs, relative to their magnitude
    computes_in_float32: ClassVar[bool] = False  # even for a float64 matrix

    def supports_class(self, estimator_class: type) -> bool:
        libraries = (base.__module__.partition(".")[0] for base in estimator_class.__mro__)
        return not self.library or self.library in libraries

    # Construction

    def get_declared_params(self, estimator_class: type) -> Params:
        """Return the constructor's parameters and their defaults, following **kwargs up to the base classes."""
        declared: Params = {}
        for base in estimator_class.__mro__[:-1]:
            if "__init__" in vars(base):
                params = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
                named = [param for param in params if param.kind not in (param.VAR_KEYWORD, param.VAR_POSITIONAL)]
                declared = {param.name: param.default for param in named} | declared
                if not any(param.kind is param.VAR_KEYWORD for param in params):
                    break
        return declared

    def get_aliases(self, estimator_class: type) -> dict[str, str]:
        """Return a mapping from each parameter name that the library accepts to its canonical name."""
        return {name: name for name in self.get_declared_params(estimator_class)}

    def merge_preset(self, preset: Params, user_params: Params) -> Params:
        """Return `user_params`, with those parameters of `preset` that do not conflict with them."""
        return preset | user_params

    def get_overrides(self, estimator_class: type, params: Params) -> Params:
        """Return the parameters to set over `params`, for one thread, no logging and reproducible results."""
        declared = self.get_declared_params(estimator_class)
        return {key: 1 for key in THREAD_PARAMS if key in declared}

    def validate(self, estimator: Any) -> None:
        """Raise ValueError, before any fit, for parameters that cannot work."""

    def get_test_fit_params(self, estimator_class: type, params: Params) -> Params | None:
        """Return `params` reduced to a quick fit of two columns, or None if this process cannot run such a fit."""
        if self.device_param and str(params.get(self.device_param) or "cpu").lower() != "cpu":
            return None  # only the workers may have that device
        # A value that lists columns, as a string or a collection, does not fit the two synthetic columns.
        params = {
            key: value
            for key, value in params.items()
            if key not in self.column_params or isinstance(value, int | float)
        }
        if not all(map(_is_plain_data, params.values())):
            return None
        for key in {self.rounds_param, "max_iter", "steps"} & self.get_declared_params(estimator_class).keys():
            round_count = params.get(key)
            if round_count is None or (isinstance(round_count, int | np.integer) and round_count > TEST_FIT_ROUNDS):
                params[key] = TEST_FIT_ROUNDS
        return params

    def pop_stopping_rounds(self, params: Params, configured: int | None) -> int | None:
        """Remove the library's early stopping parameters from `params`, because the run supplies the validation rows.

        `configured` is the value of the key `early_stopping`. Return the number of rounds without improvement after
        which to stop: 0 for never, True for the default number, and None if neither specifies it. Raise ValueError,
        naming the parameter, for a stopping rule that the run cannot apply.
        """
        key = self.stopping_rounds_param
        if key is None or (round_count := params.pop(key, None)) is None:
            return configured
        if not isinstance(round_count, int | np.integer) or round_count is True:
            raise ValueError(f"{key!r} must be an integer number of rounds, not {round_count!r}.")
        round_count = max(int(round_count), 0)
        if configured not in (None, round_count) and not (configured is True and round_count):
            raise ValueError(f"{key!r} is {round_count}, but early_stopping is {configured}. Keep one of them.")
        return round_count

    def clone(self, estimator: Any) -> Any:
        return clone(estimator)

    # Input requirements

    def get_max_native_levels(self, row_count: int) -> int:
        """Return the most levels that a category may have to be passed as codes. Boosters ignore rare levels."""
        return int(np.clip(row_count // 30, 10, 250))

    def validate_categorical_values(self, estimator: Any, values: np.ndarray, class_count: int) -> None:
        """Raise ValueError if `estimator` cannot treat a column with these distinct `values` as a category."""
        if self.needs_integer_categories and (values % 1).any():
            raise ValueError(f"{self.library} would truncate its values to integers. List it in dataset.categories.")

    def get_categorical_style(self, params: Params) -> Style | None:
        """Return the preprocessing style that `params` require for categories, or None for the registry's style."""
        return None

    def selects_columns_by_name(self, estimator: Any) -> bool:
        """Return whether `estimator` selects columns by name or dtype, and so needs a data frame."""
        return False

    def uses_column_subsets(self, estimator: Any) -> bool:
        """Return whether the estimators nested in `estimator` get random subsets of its columns."""
        return False

    def get_target_rule(self, estimator: Any) -> TargetRule:
        return "none"

    def find_random_holdout_param(self, estimator: Any) -> str | None:
        """Return the parameter with which `estimator` holds out random rows, ignoring groups and time order."""
        return None

    def find_class_label_param(self, estimator: Any) -> str | None:
        """Return the parameter of `estimator` whose value is one class label."""
        return None

    # Fitting

    def prepare_fit(self, estimator: Any, categorical_indices: list[int], column_count: int) -> Params:
        """Declare the columns that contain category codes, and return the options for `fit`."""
        return {}

    def format_column_param(self, kind: ColumnParamKind, value: list[Any]) -> Any:
        """Convert `value`, which refers to the encoded matrix, to the library's format."""
        return value

    def split_validation_rows(self, estimator: Any, targets: Targets, seed: int) -> Sequence[np.ndarray] | None:
        """Return training and validation indices, if `estimator` stops by itself on a validation set that it gets."""
        return None

    def fit(self, estimator: Any, train: Sample, options: Params, validation: Sample | None, threads: int) -> None:
        weights = {} if train.weights is None else {get_weight_param(estimator) or "sample_weight": train.weights}
        estimator.fit(train.matrix, train.target, **weights, **options)

    def finalize_estimator(self, estimator: Any) -> Any:
        """Return the fitted `estimator`, or its form if `fit` builds that directly, as for tabicl."""
        return estimator

    def can_truncate_rounds(self, params: Params) -> bool:
        """Return whether, with `params`, the first rounds of a fit equal a fit of that many rounds."""
        return True

    def fit_with_early_stopping(
        self, estimator: Any, train: Sample, options: Params, halves: Sequence[Sample], monitor: EarlyStoppingMonitor
    ) -> None:
        """Fit, and report the loss on both `halves` to `monitor` after every round, until it says to stop."""
        raise NotImplementedError

    def limit_rounds(self, estimator: Any, round_count: int | None, stopping_rounds: int) -> None:
        """Set the number of rounds for a fit that would stop early, but has no validation rows."""
        max_rounds = estimator.get_params().get(self.rounds_param) or 2 * stopping_rounds
        estimator.set_params(**{self.rounds_param: round_count or min(2 * stopping_rounds, max_rounds)})

    # Prediction

    def get_predict_options(self, round_count: int | None = None) -> Params:
        """Return the options with which predict() and predict_proba() use the first `round_count` rounds, or all."""
        return {}

    def get_link(self, estimator: Any, class_count: int) -> Link:
        return "identity"

    def has_probabilities(self, estimator: Any) -> bool:
        """Return whether `estimator` outputs class probabilities, provided that its `list_output_sources` do."""
        return hasattr(estimator, "predict_proba")

    def list_output_sources(self, estimator: Any) -> list[Any]:
        """Return the nested estimators whose outputs `estimator` averages or returns."""
        return []

    def has_decision_rule(self, estimator: Any) -> bool:
        """Return whether predict() may differ from the most probable class."""
        return not hasattr(estimator, "predict_proba")

    # Reduction

    def reduce(self, model: Model) -> Form | str:
        """Return the form of the fitted `model.estimator`, or describe the class or setting for which it has none.

        The form includes the effects of `predict_options`, `link` and `integer_column_indices`. A user's subclass has
        no form.
        """
        return describe_class(model.estimator)

    def choose_checked_rows(self, estimator: Any, form: Any, sample: Any) -> Any:
        """Return the encoded rows on which to compare `form` with `estimator`, or None for synthetic rows.

        `sample` has some training rows. It is None for a fit from a stored run. A string describes why no rows can
        show that they are equal.
        """
        return sample

    def count_columns(self, estimator: Any) -> int:
        """Return the width of the matrix that `estimator` was fitted on."""
        return estimator.n_features_in_

    # Cost

    def estimate_width_factor(self, recipe: Recipe, row_count: int, class_count: int) -> float:
        """Return the fit time on the matrix of `recipe`, relative to the fit time on 20 columns."""
        width = min(recipe.estimate_width(row_count, class_count), recipe.select or np.inf)
        # On many columns, the split search dominates the time of trees, which then grows linearly.
        return (width / 20) ** 0.7 * (max(width / 100, 1) ** 0.3 if recipe.is_for_trees else 1)

    def estimate_footprint(self, estimator: Any, options: Params) -> Footprint | None:
        """Return the cost of predicting with `options`, or None to sum the arrays and estimators in `estimator`."""
        return None

    def estimate_fitted_bytes(self, estimator: Any, row_count: int, class_count: int) -> int:
        """Return the memory that `estimator` will use once it is fitted, or 0 if that is negligible."""
        return 0

    def stores_training_rows(self, estimator: Any) -> bool:
        """Return whether the fitted `estimator` contains training rows, which an ONNX file would disclose."""
        return False


def is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


def get_class_key(estimator: Any) -> str:
    """Return `library.Name` for the class of `estimator`, without the suffix "Classifier" or "Regressor"."""
    name = type(estimator).__name__.removesuffix("Classifier").removesuffix("Regressor")
    return f"{get_module_name(type(estimator)).partition('.')[0]}.{name}"


def describe_class(instance: Any) -> str:
    is_library_class = get_module_name(type(instance)).partition(".")[0] in ("sklearn", "stackrun")
    return type(instance).__name__ if is_library_class else f"the class {type(instance).__name__}"


def _is_plain_data(value: Any) -> bool:
    """Return whether `value` consists only of numbers and strings, so that it contains no code."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | np.generic | np.ndarray)


def get_weight_param(estimator: Any) -> str | None:
    """Return the parameter of `estimator.fit` that takes row weights. A pipeline passes them to its last step."""
    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        step_param = get_weight_param(last_step)
        return step_param and f"{name}__{step_param}"
    if isinstance(estimator, TransformedTargetRegressor) and estimator.regressor is not None:
        return get_weight_param(estimator.regressor)
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
