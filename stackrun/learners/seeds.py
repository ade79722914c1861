"""`seeds`: copies of a candidate that differ only in their random seed."""

from dataclasses import replace
from typing import Any

from stackrun.config.specs import Config
from stackrun.core.task import Task
from stackrun.learners.candidates import Candidate, make_candidate
from stackrun.learners.construction import SEED_PARAMS


def format_seed_name(name: str, number: int) -> str:
    """Return the copy's name in progress lines and messages. The candidate itself has `number` 1."""
    return f"{name} (seed {number})"


def add_seed_copies(candidate: Candidate, config: Config, task: Task) -> Candidate:
    """Add copies with the seeds after `config.seed`. They share the encoding, so that each fold is encoded once."""
    copies = []
    for index in range(1, candidate.spec.seeds):
        seeded_config = config.model_copy(update={"seed": config.seed + index})
        other = make_candidate(candidate.spec, seeded_config, task, candidate.family)
        if _list_seeds(other) == _list_seeds(candidate):
            raise candidate.spec.make_error(_explain_identical_copies(candidate), "seeds")
        recipe = replace(candidate.recipe, steps=other.recipe.steps)
        name = format_seed_name(candidate.name, index + 1)
        copies.append(replace(candidate, name=name, estimator=other.estimator, recipe=recipe))
    return replace(candidate, seed_copies=tuple(copies))


def _list_seeds(candidate: Candidate) -> list[tuple[str, Any]]:
    estimators = [component for component in candidate.components if hasattr(component, "get_params")]
    param_sets = [estimator.get_params(deep=False) for estimator in estimators]
    return [(key, params[key]) for params in param_sets for key in SEED_PARAMS if isinstance(params.get(key), int)]


def _explain_identical_copies(candidate: Candidate) -> str:
    if fixed_seeds := _list_seeds(candidate):
        key = next((key for key in SEED_PARAMS if key in candidate.spec.params), fixed_seeds[0][0])
        return (
            f"{candidate.name} has a fixed {key}, so every seed would give the same model. "
            f"Remove {key}, or remove seeds."
        )
    return f"{candidate.name} takes no random seed, so every seed would give the same model. Remove seeds."
