"""A pretrained model that turns each text into a vector."""

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from stackrun.core.extras import import_extra
from stackrun.errors import InputError, get_first_line
from stackrun.features.embeddings.source import ModelSource, make_model_error

LIBRARIES = ("huggingface_hub", "onnx", "onnxruntime", "safetensors", "tokenizers")
_TEXTS_PER_TASK = 16


class TextModel:
    """Each text is encoded alone on one thread, so its vector is bit-identical for any batch or number of cores."""

    def __init__(self, source: ModelSource) -> None:
        from stackrun.features.embeddings.encoder import TokenEncoder
        from stackrun.features.embeddings.settings import Settings

        self._source = source
        self._settings = Settings.read(source)
        self._encoder = TokenEncoder(source, self._settings)
        probe = self._encoder.encode("a trial")
        if probe is None:
            raise source.make_error("its tokenizer finds no tokens in plain text.")
        self.width = len(self._settings.apply_pooling(probe))

    @classmethod
    def open(cls, name: str | Path) -> TextModel:
        """`name` is a directory, or else a model on the Hugging Face hub. A Path is always a directory."""
        from stackrun.features.embeddings.settings import FILES  # its pydantic models are slow to define

        import_extra("text", LIBRARIES, "text embeddings")
        try:
            return cls(ModelSource.find(name, FILES))
        except InputError:
            raise
        except Exception as error:  # the libraries' errors for a damaged file have no more specific base class
            cause = get_first_line(error).rstrip(".")
            raise make_model_error(
                name, f"its files are damaged, or of a kind that stackrun cannot run ({cause})."
            ) from None

    def embed(self, texts: Sequence[str], cores: int) -> np.ndarray:
        """Return a float32 array of shape (len(texts), width). A long text is truncated to the model's token limit."""
        vectors = np.zeros((len(texts), self.width), np.float32)
        first_rows: dict[str, int] = {}
        for row, text in enumerate(texts):
            first_rows.setdefault(text, row)
        distinct = list(first_rows)

        def fill(start: int) -> None:
            for text in distinct[start : start + _TEXTS_PER_TASK]:
                if (tokens := self._encoder.encode(text)) is not None:
                    vectors[first_rows[text]] = self._settings.apply_pooling(tokens)

        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(fill, range(0, len(distinct), _TEXTS_PER_TASK)))
        for row, text in enumerate(texts):
            vectors[row] = vectors[first_rows[text]]
        return vectors

    @cached_property
    def digest(self) -> str:
        """A hash of the files that determine the vectors. It does not depend on their location."""
        total = hashlib.sha256()
        for name in sorted(self._source.used_files):
            with (self._source.directory / name).open("rb") as file:
                total.update(name.encode() + b"\0" + hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()

    def copy_to(self, directory: Path) -> None:
        """Copy the model's files to `directory`, which must hold no other model, so that `open` can load it."""
        for name in self._source.used_files:
            target = Path(directory, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._source.directory / name, target)
