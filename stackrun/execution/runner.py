"""Run one job, on any backend."""

import hashlib
import io
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np
from sklearn import config_context

from stackrun.core.task import Dataset, Rows, Targets
from stackrun.core.threads import apply_standard_settings
from stackrun.execution.encodings import Encoding, EncodingCache
from stackrun.execution.jobs import Failure, Fit, Job, format_warnings, load_model
from stackrun.execution.user_models import ModelPickler
from stackrun.features.encoding import fit_encoder
from stackrun.learners.convertibility import find_conversion_obstacle
from stackrun.learners.fitting import EncodedRows, TrainedModel, fit_model
from stackrun.learners.footprint import estimate_model_footprint
from stackrun.learners.output_checks import check_predictions
from stackrun.learners.reduction import reduce_model
from stackrun.model.fit import Encoder, Model
from stackrun.user_code.file_reads import record_file_reads
from stackrun.user_code.pickling import PICKLE_ERRORS
from stackrun.user_code.provenance import get_required_libraries


class JobRunner:
    """Runs jobs on one dataset, and shares each encoding of a fold among the models that use it."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.encodings = EncodingCache()

    def __reduce__(self) -> tuple[type, tuple[Dataset]]:
        return JobRunner, (self.dataset,)  # only the data goes to another machine

    def run(self, job: Job) -> Fit | Failure:
        with job.module_bundle.install():
            outcome = self._try_fit(job)
            if isinstance(outcome, Failure):
                return outcome
            fit, model = outcome
            try:
                if job.keep_model and job.fitted is None:
                    _store_model(model, fit, job)
            except OSError as error:
                return Failure(error.strerror or str(error), is_storage_error=True)
            except PICKLE_ERRORS as error:
                return Failure(f"the fitted model cannot be pickled: {error}")
            return fit

    def _try_fit(self, job: Job) -> tuple[Fit, Model] | Failure:
        # Parameters were checked before any fit. Ensembles would check them again for each tree.
        validation_context = config_context(skip_parameter_validation=not job.candidate.has_unknown_code)
        with warnings.catch_warnings(record=True) as caught, apply_standard_settings(), validation_context:
            warnings.resetwarnings()  # forests also install every filter again for each tree
            warnings.simplefilter("always")
            try:
                with _record_user_file_reads(job) as paths:
                    fit, model = self._fit_and_predict(job)
            except Exception as error:  # a model's own code can raise anything
                return Failure.from_exception(error)
        fit.reads_files |= bool(paths)
        fit.warnings = format_warnings(caught)
        return fit, model

    def _fit_and_predict(self, job: Job) -> tuple[Fit, Model]:
        start_time, fit, encoding_name = time.perf_counter(), Fit({}), None
        if job.fitted:
            model, parts = load_model(job.fitted), job.parts
        else:
            trained, encoding = self._fit(job)
            encoding_name, fit.reads_files = encoding.name, encoding.reads_files
            del encoding  # its matrix may be large
            model, fit.rounds, fit.footprint = trained.model, trained.rounds, estimate_model_footprint(trained.model)
            fit.onnx_obstacle = find_conversion_obstacle(model)
            fit.predictions = {} if trained.held_out is None else {"valid": trained.held_out}
            parts = job.parts | ({} if job.valid is None else {"valid": job.valid})
        timed_parts = [name for name in parts if name not in fit.predictions] or list(parts)
        matrices = {name: self._encode(job, model.encoder, parts[name], encoding_name) for name in timed_parts}
        predict_start_time = time.perf_counter()
        fit.predictions = {name: model.predict_encoded(matrix) for name, matrix in matrices.items()} | fit.predictions
        for name, predictions in fit.predictions.items():
            check_predictions(predictions, matrices[name].shape[0] if name in matrices else None)
        end_time = time.perf_counter()
        fit.seconds = end_time - start_time
        fit.seconds_per_row = (end_time - predict_start_time) / max(
            1, sum(matrix.shape[0] for matrix in matrices.values())
        )
        if job.module_bundle.optional_sources and not parts:  # predict, to record which of them the model imports
            model.predict(self._get_rows(job, job.train[:10]))
        return fit, model

    def _fit(self, job: Job) -> tuple[TrainedModel, Encoding]:
        """Return the model and its encoding. Each use of the targets gets a copy, which it may modify."""

        def get_targets(indices: np.ndarray) -> Targets:
            return self.dataset.task.targets[indices].normalize_weights()

        def encode_training_rows() -> Encoding:
            with _record_user_file_reads(job) as paths:
                encoder, matrix = fit_encoder(
                    job.candidate.recipe, self._get_rows(job, job.train), get_targets(job.train)
                )
            return Encoding(encoder, matrix, bool(paths))

        encoding, held_out = self._get_shared_encoding(job, job.encoding_key, encode_training_rows), None
        if job.valid is not None and job.candidate.stopping_rounds:
            held_out = EncodedRows(
                self._encode(job, encoding.encoder, job.valid, encoding.name), get_targets(job.valid)
            )
        train = EncodedRows(encoding.matrix, get_targets(job.train))
        trained = fit_model(job.candidate, encoding.encoder, train, held_out, job.rounds, job.threads)
        return replace(trained, model=reduce_model(trained.model, train.matrix)), encoding

    def _get_rows(self, job: Job, indices: np.ndarray | None) -> Rows:
        rows = self.dataset.test_rows if indices is None else self.dataset.task.rows[indices]
        assert rows is not None
        return rows.select(job.candidate.recipe.feature_ids)

    def _encode(self, job: Job, encoder: Encoder, indices: np.ndarray | None, encoding_name: str | None) -> Any:
        if encoding_name is None:
            return encoder.transform(self._get_rows(job, indices))
        key = encoding_name + ("test" if indices is None else hashlib.sha256(indices.data).hexdigest()[:32])
        return self._get_shared_encoding(
            job, key, lambda: Encoding(encoder, encoder.transform(self._get_rows(job, indices)))
        ).matrix

    def _get_shared_encoding(self, job: Job, key: str, create: Callable[[], Encoding]) -> Encoding:
        # A step from another fit would hold that fit's copy of the modules, and hide which of them it imports.
        if not job.encoding_key or (job.module_bundle and job.candidate.recipe.steps):
            return create()
        return self.encodings.get_or_create(key, create, job.destination.parent if job.destination else None)


@contextmanager
def _record_user_file_reads(job: Job) -> Iterator[list[str]]:
    """Yield a list that, on exit, holds the data files that the unknown code of `job` has read."""
    if not (job.candidate.has_unknown_code and job.is_self_contained):  # only a run directory has a cache
        yield []
        return
    with record_file_reads() as paths:
        yield paths
    if job.destination:  # its directory holds the shared encodings and the cached models
        paths[:] = [path for path in paths if Path(path).parent != job.destination.parent]


class _HashingWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.hash = file, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self.file.write(data)


def _store_model(model: Model, fit: Fit, job: Job) -> None:
    """Stream the pickle, so that a large model is never in memory twice."""
    with job.destination.open("wb") if job.destination else io.BytesIO() as file:
        sink = _HashingWriter(file)
        if not job.candidate.has_unknown_code:
            pickle.dump(model, sink, protocol=5)
        elif job.is_self_contained:
            pickler = ModelPickler(sink, job.module_bundle.prune_to_imported())
            pickler.dump(model)
            fit.libraries = get_required_libraries(pickler)
        else:  # the caller has the modules, so its classes are pickled by reference
            cloudpickle.dump(model, sink, protocol=5)
        fit.model = file.getvalue() if isinstance(file, io.BytesIO) else job.destination
        fit.digest, fit.size = sink.hash.hexdigest(), file.tell()
