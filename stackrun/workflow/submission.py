"""The predictions for an unlabelled test file, in a competition's format."""

import polars as pl

from stackrun.ensembling.cross_fitting import Result
from stackrun.evaluation.outcome import Outcome
from stackrun.inference import prediction_tables as tables
from stackrun.io.dataset import DataSource


def build_submission(outcome: Outcome, source: DataSource, best: Result) -> pl.DataFrame:
    assert best.new_predictions is not None and source.test_ids is not None
    plan, name = outcome.plan, outcome.plan.config.dataset.id
    ids = source.test_ids.alias(name) if name else None
    return tables.build_submission_table(
        best.new_predictions, source.schema, ids, plan.metric.needs, plan.targets.positive
    )
