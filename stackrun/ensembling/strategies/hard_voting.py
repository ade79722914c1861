"""The majority of the members' labels. A tie goes to the first class."""

from stackrun.ensembling.strategies import CombinerInput
from stackrun.model.ensemble import Pool


def fit_combiner(inputs: CombinerInput) -> Pool:
    return Pool("vote", inputs.user_weights)
