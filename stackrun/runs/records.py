"""The types of report.json and baseline.json. docs/runs.md describes what each key means.

They are TypedDicts because the Python API exposes the report as a dict. An undefined or infinite number is None.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

type ScorePart = Literal["cv", "test"]
type VerdictOutcome = Literal["better", "tie", "worse"]
type Bounds = Sequence[float | None]  # lower and upper
type MetricScores = dict[str, float | None]
type MetricIntervals = dict[str, Bounds | None]
type ConfigDump = dict[str, Any]  # config.specs.Config defines the keys, and `dump_config` omits empty ones


class Scores(TypedDict):
    cv: MetricScores | None  # None for a leaky result
    cv_interval: MetricIntervals | None
    test: MetricScores | None  # None without labelled test rows
    test_interval: MetricIntervals | None


class FootprintRecord(TypedDict):
    bytes: int
    nanoseconds: int


class ResultRecord(Scores):
    name: str
    kind: Literal["model", "strategy", "baseline"]
    level: int
    ranked: bool
    leaky: bool
    note: str | None
    fit_seconds: float
    fits: int
    bytes: int
    predict_ms: float
    footprint: FootprintRecord | None
    fold_scores: NotRequired[list[float | None]]  # this key and the next two: unless leaky
    difference: NotRequired[float | None]
    difference_interval: NotRequired[Bounds]
    tuned_from: NotRequired[str]  # this key and the next: for a tuning trial
    tuned: NotRequired[dict[str, Any]]
    members: NotRequired[list[str]]  # this key and the next: for a result that combines others
    weights: NotRequired[dict[str, float] | None]
    threshold: NotRequired[float]  # for a binary decision rule
    onnx_obstacle: str | None
    file: NotRequired[str]  # in a stored run


class Choice(TypedDict):
    best: str
    recommended: str
    onnx_obstacle: NotRequired[str]
    members: NotRequired[list[str]]  # if `recommended` is a slimmed blend
    time_share: NotRequired[float]  # this key and the next: the footprint of `recommended` over that of `best`
    size_share: NotRequired[float]
    is_steady: bool  # `best` is the default blend of a forecast
    outscored_by: NotRequired[str]  # a single model whose lead over `best` is attributed to selection among many


class Finding(TypedDict):
    """The best strategy against the best single model, which is `baseline`."""

    strategy: str
    baseline: str
    difference: float | None
    interval: Bounds
    outcome: VerdictOutcome
    relative_gain: float | None
    beats_constant: bool
    time_ratio: float | None
    size_ratio: float | None
    next_step: str


class Verdict(Finding):
    choice: Choice
    sentence: str


class Diversity(TypedDict):
    models: list[str]
    error_correlation: list[list[float | None]]
    mean_correlation: float | None
    change_without: dict[str, float | None]


class ClassScores(TypedDict):
    precision: float | None
    recall: float | None
    f1: float | None
    rows: int


class ErrorDetails(TypedDict, total=False):
    residuals: dict[str, float]  # for regression; the other keys are for classification
    confusion: list[list[int]] | None
    classes: list[ClassScores]


class FitCounts(TypedDict):
    computed: int
    cached: int


class Summary(TypedDict):
    """The keys that need no run directory. It is the `report_` of the scikit-learn estimators."""

    status: Literal["complete", "incomplete"]
    task: str
    metric: str
    metric_needs: str | None  # None in format 1
    greater_is_better: bool
    evaluation: Literal["cross_fit", "nested"]
    best: str
    recommended: str
    threshold: float | None
    expected_score: float | None
    fits: FitCounts
    results: list[ResultRecord]
    verdict: Verdict | None
    diversity: Diversity | None
    details: dict[ScorePart, ErrorDetails]
    failures: dict[str, str]
    skipped: dict[str, str]
    warnings: list[str]


class ColumnRecord(TypedDict):
    name: str
    role: str
    reason: str | None  # why it is not a feature
    made_by: str | None
    digest: str | None


class DataRecord(TypedDict):
    source: str
    target: str
    classes: list[str]
    positive: int
    training_rows: int
    test_rows: int
    blank_targets: int
    folds: int
    columns: list[ColumnRecord]


class Fingerprint(TypedDict):
    data: str
    rows: str
    files: str | None
    folds: str
    metrics: dict[str, str]


class ColumnEffects(TypedDict, total=False):
    shape: str  # curve, levels or words
    part: str  # of a date, or empty
    points: list[Any]  # numbers, or strings for a category's levels and for words
    effects: dict[str, list[float]]  # by class label, or "" in regression; one value for each point
    blank: dict[str, float]  # the effect of a missing value


class Driver(ColumnEffects):
    """Only the strongest columns have the keys of `ColumnEffects`."""

    name: str
    share: float


class Drivers(TypedDict):
    result: str
    explained: float
    columns: list[Driver]


class Versions(TypedDict):
    stackrun: str
    python: str


class Report(Summary):
    format: int
    fitted_format: int  # lower than `format` after `stackrun migrate`
    name: str
    run_dir: str
    created: str
    data: DataRecord
    fingerprint: Fingerprint
    config: ConfigDump
    drivers: Drivers | None
    embeddings: dict[str, str]
    libraries: dict[str, str]
    versions: Versions
    included: dict[str, str]
    seconds: float


class Importance(TypedDict):
    """Permutation importance, which the HTML report computes on request. It is not stored."""

    result: str
    columns: dict[str, float]
    unscored: int


class Baseline(TypedDict):
    """baseline.json: what a paired comparison with the run's best result needs."""

    format: int
    name: str
    status: str
    metric: str
    evaluation: str
    best: str
    fingerprint: Fingerprint
    merit: float  # the cross-validated score, signed so that greater is better
    multiplier: float  # times the distance between two runs' `blocks`, it is the half-width of a 95% interval
    blocks: list[float]


def get_score(scores: Scores, part: ScorePart, metric: str) -> float | None:
    return (scores[part] or {}).get(metric)


def get_interval(scores: Scores, part: ScorePart, metric: str) -> tuple[float, float] | None:
    """Return the 95% interval of a score, or None if either bound is undefined."""
    intervals = scores["cv_interval" if part == "cv" else "test_interval"] or {}
    low, high = intervals.get(metric) or (None, None)
    return None if low is None or high is None else (low, high)
