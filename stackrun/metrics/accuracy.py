import numpy as np

from stackrun.core.predictions import Predictions
from stackrun.core.task import Targets
from stackrun.errors import Notice
from stackrun.metrics.base import CLASSIFICATION, Metric
from stackrun.metrics.measurements import Measurement, measure_mean

_IMBALANCED_FRACTION = 0.85  # of rows in the majority class, from which accuracy is misleading


class Accuracy(Metric):
    name = "accuracy"
    tasks = CLASSIFICATION
    needs = "labels"
    score_range = (0, 1)
    interval_scale = "proportion"

    def evaluate(self, targets: Targets, predictions: Predictions) -> Measurement:
        return measure_mean((predictions.labels == targets.values).astype(float), targets)

    def check_targets(self, targets: Targets) -> list[Notice]:
        fraction = np.bincount(targets.values).max() / len(targets)
        text = (
            f"The classes are very unequal: always predicting the largest one has an accuracy of {fraction:.0%}. "
            "Consider metric: roc_auc, f1 or balanced_accuracy."
        )
        return [Notice("unequal_classes", text)] if fraction >= _IMBALANCED_FRACTION else []
