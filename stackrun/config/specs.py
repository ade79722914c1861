"""Every config key, once: the checks and the JSON Schema both come from these definitions."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PrivateAttr,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from stackrun import limits
from stackrun.config import registry
from stackrun.config.document import KeyPath, Locations
from stackrun.config.names import clean_text, parse_finite_float
from stackrun.config.objects import PREFIX, Objects
from stackrun.config.registry import FEATURE_KINDS, FEATURE_SHORTHANDS
from stackrun.errors import InputError


def _validate_name(name: str) -> str:
    if not clean_text(name):
        raise ValueError("a name cannot be empty")
    return clean_text(name)


Name = Annotated[
    str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$"), AfterValidator(_validate_name)
]
Names = Annotated[
    list[str],
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=list[str | float] | str
    ),
]
Label = Annotated[
    str,
    BeforeValidator(
        lambda value: str(value).lower() if isinstance(value, bool) else value,
        json_schema_input_type=str | float | bool,
    ),
]
AUTO = "auto"  # in base_models, and as the family of the models that it finds
if TYPE_CHECKING:
    Derived = str
else:
    Derived = Literal[*FEATURE_KINDS, *FEATURE_SHORTHANDS]
Seconds = Annotated[float, Field(gt=0, le=1e6)]


class Spec(BaseModel):
    """A mapping in the config. It records its source location, so that later checks can name the line."""

    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )
    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for
    _path: KeyPath = PrivateAttr(())
    _locations: Locations = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, dict):
            # A known key with no value means its default.
            return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str | int | float) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        if cls.shorthand is None:
            return schema
        return {"anyOf": [handler.resolve_ref_schema(schema)["properties"][cls.shorthand], schema]}

    def locate(self, locations: Locations, path: KeyPath = ()) -> Self:
        self._locations, self._path = locations, path
        for key, value in self:
            if isinstance(value, Spec):
                value.locate(locations, (*path, key))
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    if isinstance(item, Spec):
                        item.locate(locations, (*path, key, index))
        return self

    def copy_location(self, other: Spec) -> Self:
        """Give a generated spec the location of the user's spec `other`, so that its errors name that line."""
        return self.locate(other._locations, other._path)

    def make_error(self, message: str, *keys: str | int) -> InputError:
        return make_error_at(self._locations, (*self._path, *keys), message)


def make_error_at(locations: Locations, path: KeyPath, message: str) -> InputError:
    location = next((locations[path[:end]] for end in range(len(path), -1, -1) if path[:end] in locations), "config")
    return InputError(": ".join(filter(None, [location, ".".join(map(str, path)), message])))


class DatasetSpec(Spec):
    builtin: Literal["breast_cancer", "diabetes", "digits", "iris", "wine"] | None = Field(
        None, description="A data set that ships in scikit-learn."
    )
    path: str | None = Field(None, description="The training file, relative to the config file.")
    target: Label | None = Field(None, description="The column to predict.")
    task: Literal["auto", "classification", "regression"] = Field("auto", description="What to predict.")
    test_size: float = Field(0.2, ge=0, lt=1, description="The share of rows kept for the test.")
    stratify: bool = Field(True, description="Keep class shares equal across the test split.")
    test_path: str | None = Field(None, description="A test file, instead of test_size.")
    id: Label | None = Field(None, description="Never a feature; copied to predictions.")
    drop: Names = Field([], description="Columns to leave out.")
    group: Label | None = Field(None, description="No value of this column is on both sides of a split.")
    time: Label | None = Field(None, description="Splits train on the past and score on the future.")
    weight: Label | None = Field(None, description="Row weights for every fit and metric.")
    positive: Label | None = Field(
        None,
        description="The positive class. By default: a true label, else the minority under f1 or average_precision.",
    )
    order: Annotated[list[Label], Field(max_length=limits.CLASSES)] = Field(
        [], description="The classes from lowest to highest, for ordinal metrics."
    )
    categories: Names = Field([], description="Columns to read as categories, such as numeric codes.")
    numbers: Names = Field([], description="Columns to read as numbers.")
    texts: Names = Field([], description="Columns to read as free text.")
    dates: Names = Field([], description="Columns to read as dates, such as a spreadsheet's day numbers.")
    missing: Names = Field([], description="Further spellings of a missing value.")
    encoding: str | None = Field(None, description="The text encoding, such as cp949.")
    separator: str | None = Field(None, min_length=1, max_length=1, description="The cell separator.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark.")
    day_first: bool | None = Field(None, description="Whether 03/04/2020 is 3 April.")
    century_start: int | None = Field(
        None, ge=1000, le=2900, description="Two-digit years fall in the hundred years from this one."
    )
    year_first: bool | None = Field(None, description="Whether 24/01/31 is in 2024.")
    header_line: int | None = Field(None, ge=1, le=100, description="The line that holds the column names.")
    footer: int | None = Field(None, ge=0, description="How many lines at the end are notes or totals, not data.")
    header: Names = Field([], description="Column names for a file that has no header.")
    sheet: str | None = Field(None, description="The sheet of an xlsx file; by default the one with the data.")


class FoldsSpec(Spec):
    shorthand = "count"
    count: int = Field(5, ge=2, le=limits.FOLDS, description="The number of folds.")
    shuffle: bool = Field(True, description="Shuffle rows before cutting folds.")
    stratify: bool = Field(True, description="Keep class shares equal across folds.")
    repeats: int = Field(1, ge=1, le=limits.FOLDS, description="Repeat with other shuffles.")
    column: Label | None = Field(None, description="A column that gives each row's fold.")
    splitter: str | None = Field(None, description="The import path of a scikit-learn splitter object.")
    group_duplicates: bool = Field(True, description="Keep copied rows, and rows with one id, in the same split.")


class StepSpec(Spec):
    shorthand = "transformer"
    transformer: str = Field(description="The import path of a scikit-learn transformer.")
    params: dict[str, Any] = Field({}, description="Its parameters.")


class PreprocessSpec(Spec):
    shorthand = "encode"
    encode: Literal["auto", "none", "frame"] = Field(
        "auto", description="auto: what the model needs. none: as is. frame: a pandas frame with your columns."
    )
    columns: Names = Field([], description="Use only these columns.")
    drop: Names = Field([], description="Leave these columns out.")
    scaler: Literal["auto", "none", "standard", "robust", "minmax", "quantile"] = Field(
        "auto", description="How numbers are scaled."
    )
    pairs: bool = Field(False, description="Add ratios, sums and differences of the most informative numbers.")
    derive: Annotated[
        list[Derived],
        BeforeValidator(
            lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=list[Derived] | Derived
        ),
        AfterValidator(lambda names: [kind for name in names for kind in FEATURE_SHORTHANDS.get(name, [name])]),
    ] = Field([], description="Kinds of further features to make in each fold; all, or generated.")
    embed: str | None = Field(None, min_length=1, description="A pretrained model for text: a hub name or a directory.")
    trend: Literal["auto", "none", "level", "linear"] = Field(
        "auto", description="What a forecast gets of the time itself."
    )
    select: int | None = Field(None, ge=1, description="Keep this many features, by F-score.")
    steps: list[StepSpec] = Field([], description="Transformers applied last, in order.")


class RangeSpec(Spec):
    low: int | float
    high: int | float
    log: bool = False


class EstimatorSpec(Spec):
    shorthand = "model"
    model: str | None = Field(
        None,
        description="A registry name, or the import path of a class, an estimator or a function that makes one.",
        examples=[AUTO, *registry.MODELS],
    )
    name: Name | None = Field(None, description="Its name in results.")
    params: dict[str, Any] = Field({}, description="The estimator's parameters.")
    preprocess: PreprocessSpec | None = Field(None, description="Overrides the run's preprocessing.")


class ModelSpec(EstimatorSpec):
    refit: bool | None = Field(None, description="Overrides the run's refit.")
    calibrate: bool = Field(False, description="Calibrate its probabilities, cross-fitted.")
    early_stopping: bool | Annotated[int, Field(ge=0)] | None = Field(
        None, description="Stop after this many rounds without gain; true means 40."
    )
    target_transform: Literal["none", "log"] | None = Field(None, description="log fits log(1 + target).")
    half_life: Annotated[float, Field(ge=0.01)] | None = Field(
        None, description="With dataset.time: the share of the history over which a row's weight halves."
    )
    seeds: int = Field(1, ge=1, le=100, description="Fit it with this many random seeds, and average them.")
    time_limit: Seconds | None = Field(None, description="Seconds after which one fit has failed.")
    tune: dict[str, Any] = Field({}, description="For each parameter, a list or {low, high, log}.")
    trials: int = Field(20, ge=1, le=limits.TRIALS, description="The most settings that tuning tries.")
    run: str | None = Field(None, description="Instead of model: another run's directory.")
    result: str | None = Field(None, description="The result of that run; by default its best.")
    oof: str | None = Field(None, description="Instead of model: a file of out-of-fold predictions.")
    test: str | None = Field(None, description="With oof: a file of predictions for the test rows.")


class StrategySpec(Spec):
    shorthand = "strategy"
    strategy: str = Field(description="How to combine.", examples=list(registry.STRATEGIES))
    name: Name | None = Field(None, description="Its name in results.")
    models: Annotated[Names, AfterValidator(lambda names: list(map(clean_text, names)))] = Field(
        [], description="Its members: models or earlier strategies. Default: all models."
    )
    weights: list[Annotated[float, Field(ge=0)]] | None = Field(None, description="One for each member.")
    meta_model: EstimatorSpec | None = Field(None, description="Overrides the run's meta model.")
    stack_on: Literal["proba", "labels"] = Field("proba", description="What the meta model sees.")
    passthrough: bool = Field(False, description="Also give the meta model the original features.")
    meta_rows: Literal["train", "test"] = Field("train", description="test is the leaky textbook shortcut.")
    calibrate: bool = Field(False, description="Calibrate its probabilities, cross-fitted.")


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _validate_threshold(value: Any) -> bool | float:
    number = None if isinstance(value, bool) else parse_finite_float(str(value))
    if number is not None and 0 < number < 1:
        return number
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    raise ValueError("give true, false, or a probability between 0 and 1")


class Config(Spec):
    """A stackrun experiment."""

    name: Name = Field("run", description="Names the run's directory; by default the config file's stem.")
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds the splits, and models with no random_state.")
    dataset: DatasetSpec = Field(description="The data.")
    features: Names = Field([], description="Your own functions from a pandas frame to a frame, by import path.")
    folds: FoldsSpec = Field(default_factory=lambda: FoldsSpec.model_validate({}), description="The folds.")
    preprocess: PreprocessSpec = Field(
        default_factory=lambda: PreprocessSpec.model_validate({}), description="How features are encoded."
    )
    refit: bool = Field(False, description="Predict by one fit on all training rows, not by the fold models.")
    metric: str | None = Field(
        None, description="Ranks the results: a name, or a scorer's import path.", examples=list(registry.METRICS)
    )
    costs: dict[Label, dict[Label, Annotated[float, Field(ge=-1e100, le=1e100)]]] | None = Field(
        None, description="For metric: cost. True label -> decided label -> cost; all others are 0."
    )
    threshold: Annotated[Any, BeforeValidator(_validate_threshold, json_schema_input_type=bool | float)] = Field(
        True, description="Learn the decision rule that suits the metric, or decide from this probability."
    )
    base_models: Annotated[
        list[ModelSpec],
        Field(min_length=1),
        BeforeValidator(_wrap_string, json_schema_input_type=list[ModelSpec] | Literal["auto"]),
    ] = Field(description="The models to combine. auto, alone or among them, searches for more.")
    meta_model: EstimatorSpec | None = Field(None, description="The meta model of every stack.")
    strategies: list[StrategySpec] | None = Field(None, description="Default: all that need no extra fit.")
    time_limit: Seconds | None = Field(None, description="Seconds for the whole command.")
    evaluation: Literal["cross_fit", "nested"] = Field("cross_fit", description="nested is strict and slow.")

    _objects: Objects = PrivateAttr(default_factory=dict)

    def attach_objects(self, objects: Objects) -> Self:
        self._objects = objects
        return self

    @property
    def objects(self) -> Objects:
        """The Python objects in the config, by name."""
        return self._objects

    @property
    def object_names(self) -> list[str]:
        """The names in the config that refer to Python objects, except the functions in `features`."""
        names = [self.folds.splitter, self.metric, *(spec.model for spec in self.models)]
        return [name for name in names if name and name.startswith(PREFIX)]

    @property
    def models(self) -> list[EstimatorSpec]:
        """The base models and the meta models."""
        metas = [self.meta_model, *(spec.meta_model for spec in self.strategies or [])]
        return [*self.base_models, *filter(None, metas)]

    @property
    def has_auto_search(self) -> bool:
        return any(spec.model == AUTO for spec in self.base_models)

    @property
    def preprocess_specs(self) -> list[PreprocessSpec]:
        """The top-level `preprocess`, and those of the models."""
        return [self.preprocess, *(spec.preprocess for spec in self.models if spec.preprocess)]

    @property
    def uses_frames(self) -> bool:
        return any(spec.encode == "frame" for spec in self.preprocess_specs)

    @property
    def derives_features(self) -> bool:
        presets = [registry.MODELS.get(spec.model or "") for spec in self.base_models]
        return self.has_auto_search or any(spec.derive for spec in (*self.preprocess_specs, *presets) if spec)
