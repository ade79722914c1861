"""Free text: TF-IDF for linear models, its best terms and topics for other models, and counts of character types."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stackrun.core.task import Rows
from stackrun.features import characters as classes
from stackrun.features.base import Block, InputNames, Transformer
from stackrun.features.steps import Chain, Concatenation, Elementwise
from stackrun.features.tfidf import Tfidf

if TYPE_CHECKING:
    from stackrun.features.tensor_rows import TensorRows
    from stackrun.features.training import TrainingSet

_MAX_VOCABULARY_SIZE = 20_000
_BATCH_SIZE = 20_000
# A one-word text gives a float32 weight, which can be exactly half a step of `Rounded`. This offset avoids that tie.
_ROUNDING_OFFSET = 2**0.5 / 8


def fit_blocks(training: TrainingSet) -> Iterator[Block]:
    recipe = training.recipe
    for feature in recipe.get_features("text"):
        index = recipe.get_index(feature)
        derive = () if feature in recipe.constrained else recipe.derive
        if "shape" in derive:
            yield training.build_derived_block(TextShape(index))
        if recipe.style == "sparse" or ("linear" in derive and training.make_splits(2)):
            continue  # the kind `linear` encodes its n-grams
        if recipe.allows_sparse:
            yield Block(index, *_fit_tfidf(training.rows.texts[:, index], np.float32))
        else:
            yield _fit_summary(training, index)


def _fit_tfidf(texts: np.ndarray, dtype: type) -> tuple[Tfidf, Any]:
    """Return the transformer, and its output for `texts`."""
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

    vectorizer = CountVectorizer(
        ngram_range=(1, 2),
        max_features=_MAX_VOCABULARY_SIZE,
        tokenizer=classes.split_words,
        token_pattern=None,
        dtype=dtype,
    )
    counts = sparse.csr_matrix(vectorizer.fit_transform(texts))
    tfidf = Tfidf.from_terms(vectorizer.get_feature_names_out(), TfidfTransformer().fit(counts).idf_.astype(dtype))
    return tfidf, tfidf.apply_weights(counts)


def _fit_summary(training: TrainingSet, index: int) -> Block:
    """Reduce the TF-IDF of the text column `index` to its best terms and its topics."""
    from sklearn.decomposition import TruncatedSVD

    from stackrun.features.recipe import BEST_NGRAM_COUNT, TOPIC_COUNT
    from stackrun.features.reduction import reduce_transformer

    # A booster can split at exactly a training value, so a shipped file must reproduce these numbers exactly.
    is_exact = training.recipe.style == "native"
    tfidf, matrix = _fit_tfidf(training.rows.texts[:, index], np.float64 if is_exact else np.float32)
    summaries = [training.create_selector(min(BEST_NGRAM_COUNT, matrix.shape[1])).fit(matrix, training.targets.values)]
    if min(matrix.shape) > TOPIC_COUNT:
        topics = TruncatedSVD(TOPIC_COUNT, n_iter=2, random_state=training.recipe.seed).fit(matrix)
        topics.components_ = topics.components_.astype(np.float32)  # as in a shipped file
        summaries.append(topics)
    branches: list[Any] = list(map(reduce_transformer, summaries))
    steps = [Concatenation(branches), *[Rounded(_ROUNDING_OFFSET)] * is_exact]
    return Block(index, Chain([tfidf, *steps]), Chain(steps).transform(matrix))


@dataclass
class Rounded(Elementwise):
    """Rounds sums of magnitude near 1, whose last digits differ between engines, so that no tree splits on those."""

    STEP = 2.0**-24
    offset: float = 0.0  # in steps

    def transform(self, numbers: Any) -> np.ndarray:
        return np.rint(numbers / self.STEP + self.offset) * self.STEP


@dataclass
class TextShape(Transformer):
    """The length of a text, and how many characters of each type it has."""

    column_index: int  # in Rows.texts

    def transform(self, rows: Rows) -> np.ndarray:
        texts = rows.texts[:, self.column_index]
        batches = (texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE))
        return np.vstack([self._scale_counts(self._count_characters(batch)) for batch in batches])

    @staticmethod
    def _count_characters(texts: np.ndarray) -> np.ndarray:
        points, rows = classes.to_code_points(list(texts))
        masks = classes.evaluate_predicates(points, list(classes.SHAPE_PREDICATES.values()))
        return np.column_stack([np.bincount(rows[mask], minlength=len(texts)) for mask in masks]).astype(float)

    @staticmethod
    def _scale_counts(counts: np.ndarray) -> np.ndarray:
        """The counts from capitals to symbols become fractions of the length."""
        return np.log1p(np.hstack([counts[:, :2], counts[:, 2:6] / np.maximum(counts[:, :1], 1), counts[:, 6:]]))

    def get_feature_names_out(self, names: InputNames) -> list[str]:
        return [f"{names.texts[self.column_index]}: {name}" for name in classes.SHAPE_PREDICATES]

    def to_onnx(self, rows: TensorRows) -> Any:
        from stackrun.onnx.segments import sum_segments

        characters = classes.to_tensor_characters(rows.texts[:, self.column_index])
        characters = characters.select(~(characters.is_first | characters.is_last))
        masks = np.column_stack([characters.get_property(predicate) for predicate in classes.SHAPE_PREDICATES.values()])
        counts = sum_segments(characters.rows, masks.astype(np.int64), characters.row_count)
        return self._scale_counts(counts.astype(float))
