"""Parameter handling that the adapters of the gradient boosting libraries share."""

from collections.abc import Sequence
from typing import Any

from stackrun.learners.adapter import Params


def check_objective(key: str, objective: object, supported: Sequence[str], estimator: Any) -> None:
    """Raise ValueError unless `objective` is one of `supported`, the library's default, or a user's function."""
    if isinstance(objective, str) and objective not in supported:
        output = "class probabilities" if hasattr(estimator, "predict_proba") else "single estimate of the target"
        raise ValueError(
            f"with the {key!r} {objective!r}, {type(estimator).__name__} gives no {output} that stackrun supports. "
            f"Use one of: {', '.join(supported)}."
        )


def build_alias_table(groups: Sequence[Sequence[str]], declared: Params) -> dict[str, str]:
    """Map the names in each of `groups` to the first one that is in `declared`, or else to the group's first."""
    table = {name: name for name in declared}
    for group in groups:
        table |= dict.fromkeys(group, next((name for name in group if name in declared), group[0]))
    return table


def merge_without_early_stopping(preset: Params, user_params: Params) -> Params:
    """Merge the parameters, and reduce the preset's rounds, which assume early stopping, to suit the learning rate."""
    params = preset | user_params
    rate = params.get("learning_rate")
    if "learning_rate" in preset and "n_estimators" not in user_params and isinstance(rate, float | int):
        params["n_estimators"] = min(preset["n_estimators"], round(20 / max(rate, 0.02)))
    return params
