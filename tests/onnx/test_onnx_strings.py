"""Texts and categories mean the same to Python and to an ONNX graph."""

import subprocess
import sys
import unicodedata
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from support import LIGHTGBM, get_results

from stackrun.deployment.inputs.categories import CategoryCodes
from stackrun.features import tfidf
from stackrun.features.characters import find_word_spans, split_words
from stackrun.features.reduction import reduce_transformer
from stackrun.features.tensor_rows import LazyMatrix
from stackrun.features.text import TextShape
from stackrun.onnx.characters import Characters
from stackrun.onnx.matrices import to_dense
from stackrun.onnx.segments import sum_segments
from stackrun.onnx.serialization import write_model
from stackrun.onnx.tensors import make_constant, make_input
from stackrun.schema.cells import normalize_cells
from stackrun.schema.definition import Column

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Two vocabularies for each script, which differ only in combining marks or pictographs.
VOCABULARIES = {
    "devanagari": ("दान माल काल बाल", "दिन मेल कील बिल"),
    "tamil": ("கால் பால் மான் தான்", "கோல் பில் மீன் தேன்"),
    "thai": ("ป่า ข่าว ไม่ น่า", "ป้า ข้าว ไม้ น้า"),
    "arabic": ("كَتَبَ عَلَم حَمَل شَعَر", "كُتُب عِلْم حُمِل شِعْر"),
    "emoji": ("😀 👍 🎉 ❤️", "😡 👎 💔 🤮"),
}
CHARACTERS = list("ab_1 .'\t\xa0İΣςéह़ि्นำ้日𠮷😀ـَكᄀ가(ᅡᆨ)\u200b\u200c\u200d\u200f\xad\ufe0f\u0301\u0323\u0302")


def run_graph(outputs, **inputs):
    model = write_model(outputs)
    onnx.checker.check_model(model)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


def generate_texts(count, seed):
    random = np.random.default_rng(seed)
    return np.array(["".join(random.choice(CHARACTERS, random.integers(12))) for _ in range(count)], object)


def iterate_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g.node)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("it's 2 a_b!", ["it", "s", "2", "a", "b"]),
        ("दिन, मेल।", ["दिन", "मेल"]),
        ("می\u200cروم کتـاب\u200f", ["میروم", "کتاب"]),
        ("Silben\xadtrennung zero\u200bwidth", ["Silbentrennung", "zero", "width"]),
        ("ẹ́kọ́ 𠮷野ok", ["ẹ́kọ́", "𠮷", "野", "ok"]),
        ("น้ำดี", ["น้", "ำ", "ดี"]),
        ("ok❤️👍", ["ok", "❤", "👍"]),
        ("?! \u0301", [""]),
    ],
)
def test_split_words(text, expected):
    assert split_words(text) == expected


def test_displayed_words_keep_their_marks_and_joiners():
    words = ["दिन", "it's", "می\u200cروم", "日本"]
    text = ", ".join(words)
    assert [text[start:end] for start, end in find_word_spans(text)] == words


@pytest.mark.parametrize("script", VOCABULARIES)
def test_words_that_differ_only_in_marks_are_learned(project, script):
    random, labels = np.random.default_rng(0), np.arange(120) % 2
    texts = [" ".join(random.choice(VOCABULARIES[script][label].split(), 5)) for label in labels]
    data = pd.DataFrame({"note": texts, "y": labels})
    run = project.fit(data, {"texts": ["note"]}, base_models=[LIGHTGBM, "logistic_regression"], strategies=[], folds=2)
    assert [get_results(run)[name]["cv"]["accuracy"] for name in ("lightgbm", "logistic_regression")] == [1, 1]


@pytest.mark.parametrize("pattern", [None, tfidf._SPACED_PATTERN, tfidf._UNSPACED_PATTERN])
def test_tfidf_graph_matches_current_and_stored_vectorizers(pattern):
    texts = generate_texts(2000, 0)
    tidy_texts = normalize_cells(pl.Series(texts.tolist()))
    options = {"token_pattern": pattern, "tokenizer": None if pattern else split_words}
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, **options).fit(tidy_texts[:500])
    (actual,) = run_graph(
        {"x": to_dense(reduce_transformer(vectorizer).convert_blocks([make_input("texts", object)]))}, texts=texts
    )
    np.testing.assert_allclose(actual, vectorizer.transform(tidy_texts).toarray(), atol=1e-14)


def test_graph_normalizes_texts_to_nfc():
    decompositions = (unicodedata.normalize("NFD", chr(point)) for point in range(0x30000))
    texts = [*(parts for parts in decompositions if len(parts) > 1), "\u212b\u0958", *generate_texts(3000, 1)]
    characters = Characters.from_texts(make_input("texts", object))
    points, rows = run_graph({"points": characters.points, "rows": characters.rows}, texts=np.array(texts, object))
    expected = [f" {text} " for text in normalize_cells(pl.Series(texts))]
    assert "".join(map(chr, points)) == "".join(expected)
    assert np.bincount(rows).tolist() == list(map(len, expected))


def test_segment_sums_do_not_depend_on_earlier_segments():
    values = np.r_[np.full(1000, 1e6 + 0.1), 0.1, 0.2, 0.7][:, None]
    indices = np.r_[np.zeros(1000, int), 2, 2, 3]
    sums = sum_segments(make_input("indices", np.int64), make_input("values", float, 1), make_constant([5]))
    (actual,) = run_graph({"sums": sums}, indices=indices, values=values)
    np.testing.assert_allclose(actual.ravel(), [1e9 + 100, 0, 0.3, 0.7, 0], rtol=1e-15)


def test_category_graph_matches_predict_for_every_spelling():
    missing = ["-999", "Sin Información"]
    levels = {
        "many": ["", *(f"Shop{index}" for index in range(400))],
        "codes": ["00007", "00120", "0", "-3", "2.5", "0.1", "1000", "123456789012345678", "123456789012345679"],
        "ambiguous": ["", "7", "007", "ab", "AB", "NA", "none", "1e3"],
        "accents": ["Émile", "São Paulo", "ΟΔΟΣ", "İzmir", "Việt", "한국", "straße"],
        "flag": ["", "false", "true"],
        "answer": ["No", "Yes"],
        "day": ["2024-01-31", "2024-02-01 10:30:00.500", "08:15:00"],
        "duration": ["PT1H", "P1DT30S"],
    }
    words = [level for column_levels in levels.values() for level in column_levels[:10]]
    words += [
        *missing,
        "-999.0",
        "n/a",
        "NaN",
        "#N/A",
        "T",
        "y",
        "1",
        "0.0",
        "-0",
        "other",
        "Ab",
        "7e0",
        "1.2E+2",
        "+7",
    ]
    words += ["25e-1", ".1", "0.10000000000000001", "2.50", "3", "70", "e", ".", "1e", "--3", "Emile", "Shop 1"]
    words += ["2024-01-31T00:00:00", "2024-01-31 00:00:00.000000", "2024-02-01T10:30:00.5", "1899-12-31 08:15:00"]
    respellings = [str, str.upper, str.lower, str.title, "  {}".format, "{}\xa0\t ".format, "00{}".format]
    respellings += ["{}.00".format, lambda word: word.lstrip("0"), lambda word: unicodedata.normalize("NFD", word)]
    cells = sorted({first(second(word)) for word in words for first in respellings for second in respellings})
    cells += ["0 days 01:00:00", " 3600 seconds", "1 days 00:00:30", "P0DT1H0M0S", "3600000 milliseconds"]
    columns, categories = [Column(name, "category", levels=levels[name]) for name in levels], CategoryCodes(missing)
    outputs = {}
    for column in columns:
        categories.add_columns([(column, make_input(column.name, object))])
        outputs[f"{column.name} codes"] = categories.get_codes(column)
    all_codes = run_graph(outputs, **dict.fromkeys(levels, np.array(cells, object)))
    for column, actual in zip(columns, all_codes, strict=True):
        expected = column.encode_levels(pl.Series(cells), missing)[0]
        is_equal = np.isclose(actual, expected, equal_nan=True)
        assert [cell for cell, matches in zip(cells, is_equal, strict=True) if not matches] == [], column.name
        assert (~np.isnan(expected)).sum() > 3 * min(len(column.levels), 10)


@pytest.mark.slow
def test_shipped_file_with_every_derived_feature(project):
    random, row_count = np.random.default_rng(0), 400
    zip_codes, levels = random.integers(40, size=row_count), random.integers(-2, 3, row_count)
    data = pd.DataFrame(
        {
            "zip": [f"{code:05d}" for code in zip_codes],
            "level": levels / 2,
            "note": generate_texts(row_count, 0),
            "tags": ["|".join(random.choice(["Café", "Sci Fi", "War", "Noir"], 2)) for _ in range(row_count)],
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=row_count), "D"),
            "y": zip_codes % 5 + levels**2 + random.normal(size=row_count),
        }
    )
    models = [LIGHTGBM, "sparse_linear", {"model": "ridge", "preprocess": {"derive": []}}]
    keys = {"base_models": models, "strategies": ["soft_voting"], "folds": 2, "preprocess": {"derive": "all"}}
    run = project.fit(data, {"texts": ["note"], "categories": ["zip", "level"]}, **keys)
    card = run.ship("out", use="soft_voting")
    assert "rows with other spellings" in card["checked"]["rows"]
    data = data.assign(zip=zip_codes.astype(str), level=[f" {level / 2:.2f}" for level in levels])
    data["tags"] = data.tags.str.normalize("NFD").str.upper()
    inputs = {name: data[name].to_numpy(object) for name in ("zip", "level", "note", "tags")}
    inputs["when"] = (data.when - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    session = onnxruntime.InferenceSession("out/model.onnx")
    np.testing.assert_allclose(session.run(None, inputs)[0], run.predict(data, "soft_voting"), atol=1e-4)
    assert session.run(None, {name: cells[:0] for name, cells in inputs.items()})[0].shape == (0,)
    model = onnx.load("out/model.onnx")
    nodes = [node for graph in (model.graph, *model.functions) for node in iterate_nodes(graph.node)]
    assert {len(node.attribute) for node in nodes if node.op_type.startswith("Scatter")} == {0}  # no reduction


MEMORY_SCRIPT = """
import numpy, onnxruntime, psutil
session, process = onnxruntime.InferenceSession("model.onnx"), psutil.Process()
cells = numpy.array(["a b"] * 999 + ["word " * 6000], object)
initial_bytes = process.memory_info().rss
session.run(None, {"texts": cells, "category": cells})
print(process.memory_info().rss - initial_bytes)  # onnxruntime's arena keeps its peak allocation
"""


def test_one_long_cell_does_not_pad_the_other_rows(tmp_path):
    column, categories = Column("category", "category", levels=["a"]), CategoryCodes([])
    categories.add_columns([(column, make_input("category", object))])
    rows = SimpleNamespace(texts=LazyMatrix(lambda _: make_input("texts", object)))
    outputs = {"shape": TextShape(0).to_onnx(rows), "codes": categories.get_codes(column)}
    onnx.save(write_model(outputs), tmp_path / "model.onnx")
    process = subprocess.run([sys.executable, "-c", MEMORY_SCRIPT], cwd=tmp_path, capture_output=True, check=True)
    assert int(process.stdout) < 100e6
