"""Encode one text as a vector for each token, on the calling thread."""

import posixpath
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tokenizers

from stackrun.features.embeddings import bert
from stackrun.features.embeddings.settings import Settings
from stackrun.features.embeddings.source import ModelSource

_GRAPHS = ("onnx/model.onnx", "model.onnx")
_OUTPUTS = ("last_hidden_state", "token_embeddings")
_CHARACTERS_PER_TOKEN = 200  # an upper bound, so that the tokenizer skips the rest of a very long text


class TokenEncoder:
    """Thread-safe."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._settings = settings
        self._session = _create_session(source, settings)
        self._tokenizer = _load_tokenizer(source, settings.max_tokens)
        self._inputs = [node.name for node in self._session.get_inputs()]
        self._outputs = [node.name for node in self._session.get_outputs() if node.name in _OUTPUTS][:1]
        if not self._outputs:
            raise source.make_error(
                f"its ONNX file gives no vectors for tokens: it has no output {' or '.join(_OUTPUTS)}."
            )

    def encode(self, text: str) -> np.ndarray | None:
        """Return an array of shape (tokens, hidden size), or None if `text` has no tokens."""
        text = self._settings.prompt + text.strip()[: self._settings.max_tokens * _CHARACTERS_PER_TOKEN]
        text = text.encode(errors="replace").decode()  # the tokenizer rejects lone surrogates
        tokens = self._tokenizer.encode(text.lower() if self._settings.lowercase else text)
        if not len(tokens):
            return None
        fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        inputs = {name: np.array([values], np.int64) for name, values in fields.items() if name in self._inputs}
        return self._session.run(self._outputs, inputs)[0][0]


def _load_tokenizer(source: ModelSource, max_tokens: int) -> Any:
    """Override the file's padding and truncation, which are training settings and not the model's limits."""
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(source.fetch_file("tokenizer.json")))
    if tokenizers.__version__.startswith("0."):  # which transformers requires, where it is installed too
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        return tokenizer
    tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=max_tokens)
    return tokenizer.compile()


def _create_session(source: ModelSource, settings: Settings) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # so that it starts no threads
    options.enable_mem_pattern = False  # it would cache a memory pattern for each text length
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    model: str | bytes
    weights_file = source.select_file([*_GRAPHS, bert.WEIGHTS])
    if weights_file in _GRAPHS:
        model = _fetch_graph(source, weights_file)
    elif weights_file:
        model, weights = bert.build_graph_and_weights(source, settings.architecture)
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
        options.add_external_initializers(list(weights), values)
    else:
        raise source.make_error(
            f"it has no {_GRAPHS[0]} and no {bert.WEIGHTS}. "
            "Weights in pytorch_model.bin are never read, because loading them can run code."
        )
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _fetch_graph(source: ModelSource, file: str) -> str:
    """Return the path of the graph `file`, after also fetching the files of its external data."""
    path = source.fetch_file(file)
    graph = onnx.load(path, load_external_data=False).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    for location in {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}:
        source.fetch_file(posixpath.normpath(posixpath.join(posixpath.dirname(file), location)))
    return str(path)
