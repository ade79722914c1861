"""A model's text preprocessing and token pooling, from the files that sentence-transformers writes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, PositiveInt, RootModel, ValidationError

from stackrun.features.embeddings.source import ModelSource

FILES = [
    "config.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
    "1_Pooling/config.json",
]
# Each reduces (tokens, hidden size) to one vector. Several are concatenated in this order.
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}
_DEFAULT_MAX_TOKENS = 512  # for a model that states no limit


class Architecture(BaseModel):
    """config.json, with BERT's defaults."""

    model_type: str = "unknown"
    max_position_embeddings: int | None = None
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_size: PositiveInt = 768
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False


class _Module(BaseModel):
    type: str
    path: str = ""


class _Modules(RootModel[list[_Module]]):
    root: list[_Module] = []


class _Pooling(BaseModel):
    pooling_mode: str | list[str] | None = None  # newer files have this instead of the flags
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    include_prompt: bool = True

    def get_modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flags = [value for key, value in self if key.startswith("pooling_mode_")]
        return [mode for mode, is_on in zip(_POOLINGS, flags, strict=True) if is_on] or ["mean"]


class _Transformer(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class _Tokenizer(BaseModel):
    model_max_length: float | None = None  # about 1e30 where there is no limit


class _Encoding(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


@dataclass(frozen=True)
class Settings:
    architecture: Architecture
    max_tokens: int
    lowercase: bool
    prompt: str
    poolings: list[str]
    normalize: bool
    max_width: int | None

    @classmethod
    def read(cls, source: ModelSource) -> Settings:
        if not source.has_file("config.json"):
            raise source.make_error("it holds no model, since it has no config.json.")
        architecture = _read_config(source, "config.json", Architecture)
        transformer = _read_config(source, "sentence_bert_config.json", _Transformer)
        encoding = _read_config(source, "config_sentence_transformers.json", _Encoding)
        max_length = (
            transformer.max_seq_length or _read_config(source, "tokenizer_config.json", _Tokenizer).model_max_length
        )
        limits = [
            int(limit) for limit in (max_length, architecture.max_position_embeddings) if limit and 0 < limit < 1e9
        ]
        pooling, normalize = _read_modules(source)
        prompt = encoding.prompts.get(encoding.default_prompt_name or "") or ""
        if prompt and not pooling.include_prompt:
            raise source.make_error("it leaves its prompt out of the pooling, which stackrun cannot do.")
        return cls(
            architecture=architecture,
            max_tokens=min(limits, default=_DEFAULT_MAX_TOKENS),
            lowercase=transformer.do_lower_case,
            prompt=prompt,
            poolings=pooling.get_modes(),
            normalize=normalize,
            max_width=encoding.truncate_dim,
        )

    def apply_pooling(self, tokens: np.ndarray) -> np.ndarray:
        """Reduce `tokens`, of shape (tokens, hidden size), to the text's vector."""
        tokens = tokens.astype(np.float64)
        vector = np.concatenate([_POOLINGS[mode](tokens) for mode in self.poolings])
        if self.normalize:
            vector /= max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector[: self.max_width]


def _read_modules(source: ModelSource) -> tuple[_Pooling, bool]:
    """Return the pooling config, and whether its output is normalized to unit length."""
    modules = _read_config(source, "modules.json", _Modules).root
    if not modules:
        return _Pooling(), False
    kinds = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        for module in modules
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise source.make_error(
            f"its modules.json lists {', '.join(kinds)}. "
            "stackrun can apply only Transformer, then Pooling, and then optionally Normalize."
        )
    if modules[0].path:
        raise source.make_error(
            f"its transformer is in {modules[0].path}, and must be in the directory of modules.json."
        )
    file = f"{modules[1].path}/config.json"
    source.fetch_file(file)  # raises if it is absent
    pooling = _read_config(source, file, _Pooling)
    for mode in set(pooling.get_modes()) - _POOLINGS.keys():
        raise source.make_error(f"{file} asks for {mode!r} pooling, which stackrun cannot do.")
    return pooling, "Normalize" in kinds


def _read_config[Schema: BaseModel](source: ModelSource, file: str, schema: type[Schema]) -> Schema:
    """Return the defaults of `schema` if `file` is absent."""
    try:
        return schema.model_validate_json(source.fetch_file(file).read_bytes()) if source.has_file(file) else schema()
    except ValidationError as error:
        first = error.errors()[0]
        raise source.make_error(
            f"{file} is not valid ({': '.join(map(str, [*first['loc'], first['msg']]))})."
        ) from None
