"""The stored transformers, with scikit-learn's as the oracle."""

import pickle
import pickletools
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union

from stackrun.core.task import Feature, Rows, Targets, index_features
from stackrun.features import tfidf
from stackrun.features.base import Transformer
from stackrun.features.characters import split_words
from stackrun.features.encoding import fit_encoder
from stackrun.features.recipe import Recipe
from stackrun.features.reduction import StoredEncoder, reduce_transformer
from stackrun.learners.reduction import reduce_model
from stackrun.model.fit import Encoder, Model
from stackrun.model.form import Form, to_dense
from stackrun.onnx import matrices
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import make_input

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Features .* constant", "ignore:invalid value")
NORMAL_SCORES = preprocessing.QuantileTransformer(n_quantiles=200, output_distribution="normal")
STEPS_FOR_MISSING_VALUES = [
    SimpleImputer(add_indicator=True),
    SimpleImputer(strategy="constant", fill_value=-1),
    preprocessing.StandardScaler(),
    preprocessing.StandardScaler(with_mean=False),
    preprocessing.RobustScaler(),
    preprocessing.MinMaxScaler(),
    preprocessing.MinMaxScaler((-0.1, 0.3), clip=True),
    preprocessing.MaxAbsScaler(),
    preprocessing.QuantileTransformer(n_quantiles=50),
    NORMAL_SCORES,
]
OTHER_STEPS = [SelectKBest(k=3), VarianceThreshold(), PCA(3), PCA(3, whiten=True), TruncatedSVD(2, random_state=0)]
LEVEL_STEPS = [
    preprocessing.OneHotEncoder(handle_unknown="ignore"),
    preprocessing.OneHotEncoder(handle_unknown="ignore", max_categories=4),
    preprocessing.TargetEncoder(),
]


def make_numbers(row_count, seed, has_missing=True):
    """Return columns that are continuous, skewed, tied at zero, binary, constant, tiny, and far from zero."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(7, row_count)) * (1 + seed)
    matrix = np.c_[x[0], np.exp(x[1]), x[2].round(), x[3] > 1, x[4] * seed + 2, x[5] * 1e-7, x[6].round(1) + 1e4]
    matrix[:, ::2][has_missing & (rng.random((row_count, 4)) < 0.1)] = np.nan
    return matrix


def run_in_onnx(transformer, matrix):
    output = matrices.to_dense(transformer.convert_blocks([make_input("matrix", float, matrix.shape[1])]))
    session = onnxruntime.InferenceSession(write_model({"output": output}).SerializeToString())
    return session.run(None, {"matrix": matrix})[0]


def fit_on_numbers(step, dtype=float, class_count=3):
    """Return the fitted `step`, and its training rows followed by rows from a wider distribution."""
    has_missing = any(step is other for other in (*STEPS_FOR_MISSING_VALUES, *LEVEL_STEPS))
    matrix = np.vstack([make_numbers(300, seed, has_missing) for seed in (0, 1)]).astype(dtype)
    return clone(step).fit(matrix[:300], np.arange(300) % class_count), matrix


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("step", STEPS_FOR_MISSING_VALUES + OTHER_STEPS, ids=repr)
def test_reduced_step_equals_the_library_bit_for_bit(step, dtype):
    step, matrix = fit_on_numbers(step, dtype)
    original, reduced = matrix.copy(), reduce_transformer(step, dtype)
    np.testing.assert_array_equal(reduced.transform(matrix), step.transform(matrix), strict=True)
    np.testing.assert_array_equal(matrix, original)
    assert len(reduced.get_feature_names_out(list("abcdefg"))) == len(step.get_feature_names_out())


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("step", LEVEL_STEPS, ids=repr)
def test_reduced_category_encoder_equals_the_library(step, class_count):
    step, matrix = fit_on_numbers(step, class_count=class_count)
    np.testing.assert_array_equal(reduce_transformer(step).transform(matrix), to_dense(step.transform(matrix)))


def test_reduced_splines_match_the_library():
    step, matrix = fit_on_numbers(make_union("passthrough", preprocessing.SplineTransformer(6)))
    np.testing.assert_allclose(reduce_transformer(step).transform(matrix), step.transform(matrix), atol=1e-11)


@pytest.mark.parametrize(
    "step", [*STEPS_FOR_MISSING_VALUES, *OTHER_STEPS, *LEVEL_STEPS, preprocessing.SplineTransformer()], ids=repr
)
def test_onnx_matches_the_library(step):
    step, matrix = fit_on_numbers(step)
    actual = run_in_onnx(reduce_transformer(step), matrix)
    np.testing.assert_allclose(actual, to_dense(step.transform(matrix)), atol=1e-11, rtol=1e-11)


def test_approximate_normal_scores_are_close_and_have_few_points():
    step, matrix = fit_on_numbers(NORMAL_SCORES)
    approximation = reduce_transformer(step).approximate()
    scores = approximation.transform(matrix)
    np.testing.assert_allclose(scores[:300], step.transform(matrix[:300]), atol=0.1)
    np.testing.assert_allclose(run_in_onnx(approximation, matrix), scores, atol=1e-12)
    assert len(approximation.curves[0][0]) < 100


def test_quantiles_of_an_empty_column_are_missing():
    step = clone(NORMAL_SCORES).fit(np.c_[np.arange(300.0), np.full(300, np.nan)])
    matrix, reduced = np.array([[5.0, 1], [np.nan, np.nan]]), reduce_transformer(step)
    for transformer in (reduced, reduced.approximate()):
        for actual in (transformer.transform(matrix), run_in_onnx(transformer, matrix)):
            np.testing.assert_allclose(actual, step.transform(matrix), atol=0.05)


def test_projection_rejects_missing_values():
    step, _ = fit_on_numbers(PCA(2))
    with pytest.raises(ValueError, match="no missing values"):
        reduce_transformer(step).transform(make_numbers(50, 0))


def make_texts(row_count, seed):
    rng = np.random.default_rng(seed)
    words = ["", "!", "Día", "İz", "it's", "a_b", "日本語", "दिन", "😀", *(f"Word{index}" for index in range(40))]
    return np.array([" ".join(rng.choice(words, rng.integers(20))) for _ in range(row_count)], object)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("pattern", [None, tfidf._SPACED_PATTERN, tfidf._UNSPACED_PATTERN], ids=["words", "1", "2"])
def test_reduced_text_pipeline_equals_the_library_bit_for_bit(pattern, dtype, monkeypatch):
    monkeypatch.setattr(tfidf, "_BATCH_SIZE", 70)
    options = {"token_pattern": pattern, "tokenizer": None if pattern else split_words, "dtype": dtype}
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, max_features=500, **options)
    step = make_pipeline(vectorizer, make_union(SelectKBest(k=30), TruncatedSVD(4, random_state=0)))
    texts = np.r_[make_texts(200, 0), ["unseen"]]
    step.fit(texts[:100], np.arange(100) % 2)
    for batch in (texts, texts[-1:]):
        actual = reduce_transformer(step).transform(batch)
        np.testing.assert_array_equal(actual, step.transform(batch).toarray(), strict=True)


class ShiftedScaler(preprocessing.StandardScaler):
    def transform(self, matrix):
        return super().transform(matrix) + 1


@pytest.mark.parametrize(
    ("steps", "reduced_count"),
    [
        ([preprocessing.StandardScaler(copy=False), PCA(3, copy=False)], 2),
        ([preprocessing.MinMaxScaler(), ShiftedScaler(), preprocessing.StandardScaler()], 1),
        ([preprocessing.KBinsDiscretizer(2, strategy="uniform"), preprocessing.MaxAbsScaler()], 0),  # sparse
        ([preprocessing.StandardScaler().set_output(transform="pandas")], 0),
        ([preprocessing.SplineTransformer(degree=2)], 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Feature .* is constant")
def test_user_steps_are_reduced_only_where_the_output_is_the_same(steps, reduced_count):
    matrix = make_numbers(100, 0, has_missing=False)
    rows, targets = Rows.from_numbers(matrix), Targets(matrix[:, 0].copy())
    features = tuple(Feature(name, "number") for name in "abcdefg")
    fitted, encoded = fit_encoder(Recipe("none", features, steps=tuple(steps)), rows, targets)
    oracle = clone(make_pipeline(*steps)).fit(matrix.copy())
    stored = StoredEncoder([(list(range(7)), None)], "float64", False, [step for _, step in oracle.steps])
    loaded, expected = pickle.loads(pickle.dumps(stored)), oracle.transform(matrix.copy())
    assert type(loaded) is Encoder
    for encoder in (fitted, loaded):
        assert sum(isinstance(step, Transformer) for step in encoder.steps) == reduced_count
    for actual in (encoded, fitted.transform(rows), loaded.transform(rows)):
        assert type(actual) is type(expected)
        np.testing.assert_allclose(to_dense(actual), to_dense(expected), atol=1e-12)


def fit_on_mixed_rows(style, has_text=True, level_count=150, **options):
    rng = np.random.default_rng(0)
    values = np.c_[make_numbers(200, 0), rng.integers([3, level_count], size=(200, 2))]
    features = [Feature(name, "number") for name in "abcdefg"]
    features += [Feature("colour", "category", levels=3), Feature("zip", "category", levels=level_count)]
    features += [Feature("note", "text")] * has_text
    rows = Rows(values, make_texts(200, 0)[:, None], index_features(features))
    targets = Targets((values[:, 7] + rng.normal(size=200) > 1).astype(int), ("a", "b"))
    return rows, *fit_encoder(Recipe(style, tuple(features), max_native_levels=10, **options), rows, targets)


STYLES = ["native", "tree", "linear", "scaled", "spline", "smooth"]
OPTIONS = [{"pairs": True, "scaler": "quantile"}, {"select": 30, "scaler": "robust"}, {"scaler": "minmax"}]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("options", OPTIONS, ids=repr)
def test_training_matrix_equals_the_transformed_rows_alone_and_in_a_batch(style, options):
    rows, encoder, matrix = fit_on_mixed_rows(style, level_count=5, **options)  # too few levels for a target encoding
    np.testing.assert_array_equal(to_dense(encoder.transform(rows)), to_dense(matrix), strict=True)
    np.testing.assert_array_equal(to_dense(encoder.transform(rows[7:8])), to_dense(matrix)[7:8])


@pytest.mark.parametrize("style", [*STYLES, "sparse"])
@pytest.mark.parametrize("options", [*OPTIONS[:2], {"derive": ("means", "counts", "shape", "linear")}], ids=repr)
def test_pickled_encoder_has_only_stackrun_and_numpy_globals(style, options):
    _, encoder, _ = fit_on_mixed_rows(style, **options)
    opcodes = pickletools.genops(pickle.dumps(encoder, protocol=3))  # later protocols put the names on the stack
    packages = {argument.split()[0].split(".")[0] for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    assert packages == {"stackrun", "numpy"}


@pytest.mark.slow
@pytest.mark.parametrize(("has_text", "expected"), [(False, set()), (True, {"scipy", "scipy.sparse"})])
def test_transforming_imports_no_training_library(has_text, expected):
    all_options = [*OPTIONS[:2], {"derive": ("means", "counts", "shape", "linear")}]
    fits = [fit_on_mixed_rows(style, has_text, **options)[:2] for style in STYLES[::4] for options in all_options]
    script = "import pickle, sys; [e.transform(rows) for rows, e in pickle.load(sys.stdin.buffer)]; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(fits), capture_output=True, check=True)
    heavy = {"sklearn", "pandas", "onnx", "scipy", "scipy.sparse", "scipy.special", "scipy.stats"}
    assert heavy & set(process.stdout.decode().split()) == expected


def test_a_library_step_is_an_obstacle_to_reduction():
    rows, encoder, matrix = fit_on_mixed_rows("linear", False, steps=(preprocessing.Normalizer(),))
    model = reduce_model(Model(encoder, Ridge().fit(matrix, rows.values[:, 1]), 0, np.empty(0, int), False), matrix)
    assert (isinstance(model.estimator, Form), model.reduction_obstacle) == (True, "Normalizer")
