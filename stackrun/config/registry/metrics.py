"""The metric names that a config accepts. The metric NAME is defined in `stackrun.metrics.NAME`."""

from dataclasses import dataclass

POOLED = "pooled"  # the fingerprint of a metric in a run that records none


@dataclass(frozen=True)
class MetricEntry:
    """What reports need to know about a metric without importing numpy."""

    class_name: str
    display_name: str
    greater_is_better: bool


METRICS: dict[str, MetricEntry] = {
    "accuracy": MetricEntry("Accuracy", "accuracy", True),
    "balanced_accuracy": MetricEntry("BalancedAccuracy", "balanced accuracy", True),
    "f1": MetricEntry("F1", "F1", True),
    "mcc": MetricEntry("MatthewsCorrelation", "MCC", True),
    "quadratic_kappa": MetricEntry("QuadraticKappa", "quadratic kappa", True),
    "cost": MetricEntry("Cost", "cost", False),
    "roc_auc": MetricEntry("RocAuc", "ROC AUC", True),
    "average_precision": MetricEntry("AveragePrecision", "average precision", True),
    "log_loss": MetricEntry("LogLoss", "log loss", False),
    "rmse": MetricEntry("RootMeanSquaredError", "RMSE", False),
    "mae": MetricEntry("MeanAbsoluteError", "MAE", False),
    "r2": MetricEntry("R2", "R2", True),
    "rmsle": MetricEntry("RootMeanSquaredLogError", "RMSLE", False),
}
