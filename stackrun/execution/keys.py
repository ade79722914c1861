"""Hash everything that can change a fit, to key it in the cache and in the run directory."""

import hashlib
import pickle
import sys
import uuid
from dataclasses import fields, is_dataclass, replace
from typing import Any

import joblib
import numpy as np

from stackrun.core.task import Dataset, Feature, FeatureId, Rows, Targets
from stackrun.core.versions import compute_source_digest
from stackrun.execution.jobs import Job
from stackrun.execution.user_models import trace_candidates
from stackrun.learners.candidates import Candidate
from stackrun.user_code.provenance import Provenance

# For each of a model's features: its index among them, and a number that it shares with the rest of its column.
Ranks = dict[FeatureId, tuple[int, int]]


def compute_digest(*parts: Any) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode() + b"\0")
    return hasher.hexdigest()[:32]


def hash_targets(targets: Targets) -> str:
    return compute_digest(targets.values, len(targets.classes), targets.weights, targets.groups, targets.times)


def hash_rows(targets: Targets) -> str:
    """Omit the features, so that runs which differ only in their features can be paired."""
    return compute_digest(hash_targets(targets), targets.classes, targets.positive)


class KeyBuilder:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.targets_digest = hash_targets(dataset.task.targets)
        self._column_digests: dict[tuple[Feature, bool], str] = {}
        self._candidate_digests: dict[str, tuple[str, str]] = {}
        self._provenances: dict[str, Provenance] = {}
        self._value_digests: dict[tuple[FeatureId, bool], str] = {}

    def get_fit_key(self, job: Job) -> str:
        """Return its key in this run. Two columns with equal training cells can differ in later rows."""
        return compute_digest(self.get_cache_key(job), job.candidate.recipe.feature_ids)

    def get_cache_key(self, job: Job) -> str:
        """Return the key in the cache, which depends neither on column names nor on unused columns."""
        # The validation rows are in the key because early stopping evaluates them.
        return compute_digest(self._hash_candidate(job.candidate)[1], job.train, job.valid, job.rounds)

    def get_encoding_key(self, job: Job) -> str:
        return compute_digest(self._hash_candidate(job.candidate)[0], job.train, job.candidate.recipe.feature_ids)

    def get_part_key(self, job: Job, name: str) -> str:
        """Return the digest of the rows of `job.parts[name]`."""
        index = job.parts[name]
        if index is not None:
            return compute_digest(index)
        return compute_digest(*(self._hash_values(feature, test=True) for feature in job.candidate.recipe.features))

    def _get_rows(self, test: bool) -> Rows:
        rows = self.dataset.test_rows if test else self.dataset.task.rows
        assert rows is not None
        return rows

    def _hash_values(self, feature: Feature, test: bool = False) -> str:
        if (feature.id, test) not in self._value_digests:
            self._value_digests[feature.id, test] = compute_digest(self._get_rows(test).get_cells(feature))
        return self._value_digests[feature.id, test]

    def hash_columns(self, features: tuple[Feature, ...], test: bool = False) -> str:
        for feature in features:
            if (feature, test) not in self._column_digests:
                rows = self._get_rows(test)
                index, cells = rows.get_index(feature), rows.get_cells(feature)
                self._column_digests[feature, test] = compute_digest(feature.kind, index, feature.levels, cells)
        return compute_digest(*(self._column_digests[feature, test] for feature in features))

    def hash_dataset(self) -> str:
        """Hash the training rows and the labelled test rows, with their targets."""
        task, test_targets = self.dataset.task, self.dataset.test_targets
        features = tuple(feature for feature in task.features if not feature.is_optional)
        test = (self.hash_columns(features, test=True), hash_targets(test_targets)) if test_targets else None
        return compute_digest(hash_rows(task.targets), self.hash_columns(features), test)

    def get_provenance(self, candidate: Candidate) -> Provenance:
        if candidate.name not in self._provenances:
            self._provenances[candidate.name] = trace_candidates([candidate])
        return self._provenances[candidate.name]

    def _hash_candidate(self, candidate: Candidate) -> tuple[str, str]:
        """Return the digests of the preprocessing of `candidate` on this dataset, and of the whole candidate."""
        if candidate.name not in self._candidate_digests:
            provenance = self.get_provenance(candidate)
            ranks = _rank_features(candidate.recipe.features)
            encoding = compute_digest(self.targets_digest, self._describe(candidate.recipe, ranks))
            software = (
                provenance.libraries,
                provenance.sources,
                provenance.variables,
                sys.version_info[:2],
                compute_source_digest(),
            )
            self._candidate_digests[candidate.name] = (
                encoding,
                compute_digest(self.targets_digest, self._describe(candidate, ranks), software),
            )
        return self._candidate_digests[candidate.name]

    def _describe(self, value: Any, ranks: Ranks) -> Any:
        """Convert `value` to plain values that differ if any compared field does, at any depth."""
        if isinstance(value, Feature):  # by its cells, not by its column's name or index
            other_fields = self._describe_fields(replace(value, column=""), ranks)
            return self._hash_values(value), ranks.get(value.id, value.id), other_fields
        if is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "get_params"):
            return type(value).__qualname__, self._describe_fields(value, ranks)
        if isinstance(value, tuple | list):
            return [self._describe(item, ranks) for item in value]
        if isinstance(value, dict):
            return {"items": self._describe(list(value.items()), ranks)}
        return value if value is None or type(value) in (bool, int, float, str) else _hash_object(value)

    def _describe_fields(self, value: Any, ranks: Ranks) -> dict[str, Any]:
        return {
            field.name: self._describe(getattr(value, field.name), ranks) for field in fields(value) if field.compare
        }


def _rank_features(features: tuple[Feature, ...]) -> Ranks:
    columns = {feature.column: index for index, feature in enumerate(features)}
    return {feature.id: (index, columns[feature.column]) for index, feature in enumerate(features)}


def _hash_object(value: Any) -> str:
    try:
        return str(joblib.hash(value, hash_name="sha1"))
    except pickle.PicklingError:  # such as a lambda: a unique digest always misses the cache
        return uuid.uuid4().hex
