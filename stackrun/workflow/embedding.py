"""Add text embeddings to a run's rows through the cache, and store the embedding models in the run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from stackrun.config.specs import Config
from stackrun.core.task import Dataset
from stackrun.errors import InputError
from stackrun.execution.cache import Cache
from stackrun.execution.keys import compute_digest
from stackrun.features.embeddings import TextModel
from stackrun.features.embeddings.columns import Embeddings

_BATCH_SIZE = 500  # texts per cache write, so that an interrupted run loses few


def add_embedding_columns(config: Config, dataset: Dataset) -> tuple[Dataset, Embeddings]:
    """Load the embedding models of `config`, and allocate the columns that `embed_rows` fills."""
    specs = {spec.embed: spec for spec in config.preprocess_specs if spec.embed}
    embeddings, task = Embeddings({name: name for name in specs}, dataset.task.features), dataset.task
    for name, spec in specs.items():
        if not embeddings.text_features:
            raise spec.make_error("the file has no text column to embed. List one in dataset.texts.", "embed")
        try:
            embeddings.get_model(name)
        except InputError as error:
            raise spec.make_error(str(error), "embed") from None
    task = replace(task, rows=embeddings.allocate_columns(task.rows), features=task.features + embeddings.features)
    test_rows = None if dataset.test_rows is None else embeddings.allocate_columns(dataset.test_rows)
    return replace(dataset, task=task, test_rows=test_rows), embeddings


def embed_rows(dataset: Dataset, embeddings: Embeddings, cores: int, cache: Cache | None = None) -> None:
    for rows in (dataset.task.rows, dataset.test_rows):
        if rows is not None:
            embeddings.fill(rows, partial(_embed_with_cache, cores=cores, cache=cache))


def _embed_with_cache(model: TextModel, texts: Sequence[str], cores: int, cache: Cache | None) -> np.ndarray:
    if cache is None:
        return model.embed(texts, cores)
    encoder_digest = compute_digest(model.digest, metadata.version("onnxruntime"), metadata.version("tokenizers"))
    keys = {text: f"text/{compute_digest(encoder_digest, text)}" for text in dict.fromkeys(texts)}
    with cache.open_transaction():
        vectors = {text: cache.get(key) for text, key in keys.items()}
    missing = [text for text, vector in vectors.items() if vector is None]
    for batch in (missing[start : start + _BATCH_SIZE] for start in range(0, len(missing), _BATCH_SIZE)):
        vectors |= zip(batch, model.embed(batch, cores), strict=True)
        with cache.open_transaction():
            for text in batch:
                cache.put(keys[text], vectors[text])
    return np.array([vectors[text] for text in texts])


def save_embeddings(directory: Path, embeddings: Embeddings) -> dict[str, str]:
    """Copy each model into the run, so that it is self-contained. Return the relative paths, by model name."""
    paths = {name: f"embeddings/{index + 1}" for index, name in enumerate(embeddings.model_locations)}
    for name, path in paths.items():
        embeddings.get_model(name).copy_to(directory / path)
    return paths
