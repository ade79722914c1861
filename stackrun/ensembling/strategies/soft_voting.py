"""The weighted mean of the members' predictions."""

from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool


def fit_combiner(inputs: CombinerInput) -> Pool:
    return Pool("mean", inputs.user_weights / inputs.user_weights.sum())
