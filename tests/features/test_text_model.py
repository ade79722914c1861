"""Pretrained text embeddings, with a real small model."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import get_results, read_stored_values

from stackrun import StackClassifier
from stackrun.errors import InputError
from stackrun.features.embeddings import TextModel
from stackrun.features.embeddings.text_model import LIBRARIES

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXPORT = "Xenova/all-MiniLM-L6-v2"  # the same weights, exported to ONNX from PyTorch
TEXTS = [
    "",
    "The room was clean.",
    "Größe: naïve café 東京 привет 😀",
    " a\0b\t[SEP]\n",
    "half a pair \ud83d",
    "x" * 300,
]
POOLING = "1_Pooling/config.json"


@pytest.fixture(scope="module", autouse=True)
def set_download_timeout():
    """Override the environment's value for the download subprocess. A very large one overflows the socket timeout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
        yield


@pytest.fixture(scope="module")
def model():
    return TextModel.open(MINILM)


@pytest.fixture(scope="module")
def export():
    return TextModel.open(EXPORT)


@pytest.fixture(scope="module")
def model_copy(model, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    model.copy_to(model_directory)
    return model_directory


@pytest.fixture
def model_directory(model_copy, tmp_path):
    """A copy to change. Its files are hard links, so they are replaced and never written to."""
    return shutil.copytree(model_copy, tmp_path / "model", copy_function=os.link)


@pytest.fixture(scope="module")
def export_copy(export, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("export")
    export.copy_to(model_directory)
    return model_directory


def edit_file(path, change):
    """A dict changes keys, a list or text is the new content, and None removes the file."""
    if isinstance(change, dict):
        change = json.loads(path.read_bytes()) | change
    path.unlink()
    if change is not None:
        path.write_text(change if isinstance(change, str) else json.dumps(change))


def make_modules(*kinds):
    paths = {"Pooling": "1_Pooling"}
    return [{"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, "")} for kind in kinds]


def run_python(script, **variables):
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def test_safetensors_weights_agree_with_an_independent_export(model, export):
    texts = [*TEXTS, "many different words in a row " * 40]
    vectors, expected = model.embed(texts, 1), export.embed(texts, 1)
    assert (vectors.shape, vectors.dtype, model.width) == ((len(texts), 384), np.float32, 384)
    lengths = np.linalg.norm(expected, axis=1, keepdims=True)
    assert (lengths > 2).all()  # the export's repository does not ask for length one
    np.testing.assert_allclose(vectors, expected / lengths, atol=2e-6)


def test_each_pooling_and_the_text_settings_are_followed(model_directory, export_copy):
    import onnxruntime

    words = ["[CLS]", "query", ":", "the", "room", "was", "[SEP]"]
    vocabulary = json.loads((model_directory / "tokenizer.json").read_bytes())["model"]["vocab"]
    ids = np.array([[vocabulary[word] for word in words]])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(export_copy / "onnx/model.onnx", options)
    tokens = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0][0]
    expected = [tokens[0], tokens.max(0), tokens.sum(0) / 7, tokens.sum(0) / 7**0.5, np.arange(1, 8) @ tokens / 28]

    flags = ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    edit_file(model_directory / POOLING, {f"pooling_mode_{flag}": True for flag in flags})
    edit_file(model_directory / "modules.json", make_modules("Transformer", "Pooling"))
    edit_file(model_directory / "sentence_bert_config.json", {"max_seq_length": 7, "do_lower_case": True})
    edit_file(model_directory / "tokenizer.json", {"normalizer": None})
    encoding = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 2000}
    edit_file(model_directory / "config_sentence_transformers.json", encoding)
    vector = TextModel.open(model_directory).embed(["The ROOM was clean and quiet"], 1)[0]
    np.testing.assert_allclose(vector, np.concatenate([*expected, tokens[-1]])[:2000], atol=5e-5)


def test_a_text_gets_the_same_bits_alone_in_any_batch_and_on_any_cores(model):
    random = np.random.default_rng(0)
    words = ["room", "clean", "noisy", "東京", "not", "unbelievably", "!", "42"]
    texts = [" ".join(random.choice(words, random.integers(12))) for _ in range(40)]
    alone = np.vstack([model.embed([text], 1) for text in texts])
    assert len(np.unique(alone, axis=0)) == len(set(texts))
    for cores in (1, 3):
        rows = random.integers(len(texts), size=150)
        np.testing.assert_array_equal(model.embed([texts[row] for row in rows], cores), alone[rows])
    assert model.embed([], 2).shape == (0, 384)


def test_each_distinct_text_is_computed_once(model, monkeypatch):
    seen, encode = [], model._encoder.encode
    monkeypatch.setattr(model._encoder, "encode", lambda text: seen.append(text) or encode(text))
    model.embed(["a", "b", ""] * 100, 2)
    assert sorted(seen) == ["", "a", "b"]


def test_a_long_text_is_truncated_at_the_token_limit(model):
    huge, full, shorter = model.embed(["word " * count for count in (2_000_000, 254, 253)], 1)  # and two markers
    np.testing.assert_array_equal(huge, full)
    assert not np.array_equal(full, shorter)


def test_a_copy_is_self_contained(model, model_copy, export, export_copy):
    for original, model_directory in ((model, model_copy), (export, export_copy)):
        assert not any(path.is_symlink() for path in model_directory.rglob("*"))
        copy = TextModel.open(str(model_directory))
        assert copy.digest == original.digest
        np.testing.assert_array_equal(copy.embed(TEXTS, 1), original.embed(TEXTS, 1))


def test_the_digest_follows_only_the_files_that_matter(model, model_directory):
    (model_directory / "README.md").write_text("Notes")
    assert TextModel.open(model_directory).digest == model.digest
    edit_file(model_directory / POOLING, {"pooling_mode": "cls"})
    changed = TextModel.open(model_directory)
    assert changed.digest != model.digest
    assert not np.allclose(changed.embed(["a room"], 1), model.embed(["a room"], 1), atol=0.01)


def test_weights_beside_an_onnx_graph_are_copied_with_it(export, export_copy, tmp_path):
    import onnx

    split = shutil.copytree(export_copy, tmp_path / "split", ignore=shutil.ignore_patterns("*.onnx"))
    graph = onnx.load(export_copy / "onnx/model.onnx")
    onnx.save(graph, split / "onnx/model.onnx", save_as_external_data=True, location="weights")
    TextModel.open(split).copy_to(tmp_path / "copy")
    shutil.rmtree(split)
    np.testing.assert_array_equal(TextModel.open(tmp_path / "copy").embed(TEXTS, 1), export.embed(TEXTS, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
@pytest.mark.slow
def test_a_downloaded_model_works_offline_and_leaves_no_threads(model):
    script = f"""
import os, time
from stackrun.features.embeddings import TextModel
model = TextModel.open({MINILM!r})
model.embed([str(number) for number in range(40)], 2)
for _ in range(1000):  # a joined thread takes a moment to leave the list
    if (threads := len(os.listdir("/proc/self/task"))) == 1:
        break
    time.sleep(0.01)
print(model.digest, threads)
"""
    assert run_python(script, HF_HUB_OFFLINE="1").split() == [model.digest, "1"]


@pytest.mark.slow
def test_a_cache_from_hf_hub_download_works_offline(model, model_copy, tmp_path):
    from huggingface_hub import constants

    # hf_hub_download writes refs/ and snapshots/, and no file listing in trees/.
    repository = Path(constants.HF_HUB_CACHE, f"models--{MINILM.replace('/', '--')}")
    cache, commit = tmp_path / repository.name, (repository / "refs/main").read_text()
    shutil.copytree(repository / "refs", cache / "refs")
    snapshot = shutil.copytree(model_copy, cache / "snapshots" / commit, copy_function=os.link)
    script = f"""
from stackrun.errors import InputError
from stackrun.features.embeddings import TextModel
try:
    print(TextModel.open({MINILM!r}).digest)
except InputError as error:
    print(error)
"""
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert run_python(script, **variables).strip() == model.digest

    # A listing shows which files are absent: equivalent weights are optional, and the pooling config is required.
    listing = json.loads((repository / f"trees/{commit}.json").read_bytes())
    listing["files"]["model.onnx"] = listing["files"]["config.json"]
    (cache / "trees").mkdir()
    (cache / f"trees/{commit}.json").write_text(json.dumps(listing))
    assert run_python(script, **variables).strip() == model.digest
    (snapshot / POOLING).unlink()
    assert "could not be downloaded" in run_python(script, **variables)


def test_the_extra_is_needed_only_to_open_a_model():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({LIBRARIES}))
from stackrun.errors import InputError
from stackrun.features.embeddings import TextModel
try:
    TextModel.open("any")
except InputError as error:
    print(error)
"""
    assert "pip install huggingface_hub" in run_python(script)


def test_an_unknown_name_is_rejected(model, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"'nobody/nothing'.*could not be downloaded.*(?i:offline)"):
        TextModel.open("nobody/nothing")


@pytest.mark.parametrize("name", ["", "./absent", "a/b/c", "two words", Path("absent/model"), __file__])
def test_a_missing_directory_is_not_looked_for_on_the_hub(model, name):
    with pytest.raises(InputError, match="no such directory"):
        TextModel.open(name)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", None, "holds no model"),
        ("config.json", "{", "config.json is not valid"),
        ("config.json", {"model_type": "mpnet"}, "model_type is 'mpnet'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"num_hidden_layers": 7}, "has no encoder.layer.6"),
        ("model.safetensors", None, "never read"),
        ("model.safetensors", "cut short", "damaged"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("modules.json", make_modules("Transformer", "Pooling", "Dense"), "lists Transformer, Pooling, Dense"),
        ("modules.json", [{"type": "custom.Transformer"}, *make_modules("Pooling")], "lists custom.Transformer"),
        (POOLING, None, f"has no {POOLING}"),
        (POOLING, {"pooling_mode": "median"}, "'median' pooling"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_a_model_that_cannot_be_run_is_rejected(model_directory, file, change, message):
    edit_file(model_directory / file, change)
    with pytest.raises(InputError, match=message) as caught:
        TextModel.open(model_directory)
    assert str(model_directory) in str(caught.value)


def make_reviews(rows, good, bad):
    random = np.random.default_rng(rows)
    y = random.choice(["no", "yes"], rows)
    things = random.choice(["room", "food", "staff", "view", "pool", "bed"], rows)
    notes = [
        f"the {thing} was {random.choice(good if label == 'yes' else bad)}"
        for thing, label in zip(things, y, strict=True)
    ]
    return pd.DataFrame({"x": random.normal(size=rows), "note": notes, "y": y})


@pytest.mark.slow
def test_embeddings_generalize_to_unseen_words_are_cached_and_stay_in_the_run(project, model, model_copy, monkeypatch):
    train = make_reviews(120, ["great", "lovely", "superb", "very good"], ["awful", "dreadful", "poor", "very bad"])
    test = make_reviews(40, ["excellent", "wonderful", "fantastic"], ["terrible", "horrible", "lousy"])
    shutil.copytree(model_copy, "minilm")
    models = ["ridge", {"model": "logistic_regression", "preprocess": {"embed": "minilm"}}]
    dataset = {"texts": ["note"], "test_path": project.write("test.csv", test)}
    results = get_results(run := project.fit(train, dataset, base_models=models))
    assert results["ridge"]["test"]["accuracy"] < 0.75 < 0.9 < results["logistic_regression"]["test"]["accuracy"]
    with monkeypatch.context() as patch:
        patch.setattr(TextModel, "embed", None)
        assert project.fit(train, dataset, base_models=models).report["fits"]["computed"] == 0
    assert "note" in run.write_html(importance=True, use="logistic_regression").read_text("utf-8")
    shutil.rmtree("minilm")
    stored = read_stored_values(run, "logistic_regression", "test_predictions")
    np.testing.assert_allclose(run.predict_proba(test, "logistic_regression"), stored, atol=1e-9)
    np.testing.assert_allclose(run.predict_proba(test[:1], "logistic_regression"), stored[:1], atol=1e-9)
    assert project.try_fit(train.drop(columns="note"), preprocess={"embed": MINILM}).assert_failed("no text column")


def test_an_estimator_with_embeddings_can_be_pickled(model):
    data = make_reviews(120, ["great", "lovely", "superb", "very good"], ["awful", "dreadful", "poor", "very bad"])
    data["note"] += [f" on day {day}" for day in range(120)]
    stack = StackClassifier(["ridge"], preprocess={"embed": MINILM}, n_jobs=1).fit(data[["note"]], data.y)
    assert pickle.loads(pickle.dumps(stack)).score(data[["note"]], data.y) > 0.9
