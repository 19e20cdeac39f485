"""Raw text to probabilities through tokenizer.json and ONNX, in Python and in Node."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from export_agreement import NODE_SCRIPT, predict_in_node, predict_in_python
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from sk_textcnn import Tokenizer, export_onnx, load, save
from sk_textcnn.cli import main
from sk_textcnn.export import files
from sk_textcnn.export.tokenizer_json import build_tokenizer, load_tokenizer
from sk_textcnn.text.vocabulary import BYTE_TOKENS, SPECIAL_TOKENS
from sk_textcnn.utils.ragged import Ragged

ROOT = Path(__file__).parents[2]
MANUAL_PAGE = (ROOT / "docs" / "export.md").read_text("utf-8")
NODE_PACKAGES = NODE_SCRIPT.with_name("node_modules")
needs_node = pytest.mark.skipif(not NODE_PACKAGES.exists(), reason="npm install in tests/node")
needs_onnxruntime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")

FRAGMENTS = [
    *"abnNtTsdmL''’..,,，1123٣_- \n\t\x00\x1c\u3000好吃很的店。…²½₂ΣİßéĐｔ각ㄱกั้あ😀🇺^$\\]™",
    *"\u0301\u200d\u200b\ufe0f\u20e3🏽ـَ",
    "क्ष",
    *["n't", "'ll", "000", "wonder", "new york", "c++", "<pad>", "<0x41>", "x" * 40, "好吃店"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
CORPUS = [*FRAGMENTS, "x" * 41, "好吃 好吃 很好吃"]
SETTINGS = [
    {},
    {"lowercase": False, "max_length": 7},
    {"analyzer": "char"},
    {"strip_accents": "unicode"},
    {"strip_accents": "ascii", "lowercase": False},
    {"analyzer": "whitespace", "stop_words": ["的", "a"]},
    {
        "user_words": ["new york", "c++", "a b", "吃店", "wonder", "a"],
        "stop_words": ["的", "很的", "n't"],
    },
]


@pytest.fixture(scope="module", params=SETTINGS, ids=str)
def tokenizer_pair(request):
    encoder = Tokenizer(**request.param).fit(CORPUS).encoder_
    return encoder, load_tokenizer(build_tokenizer(encoder))


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(TEXTS)
def test_tokenizer_json_matches_the_encoder(tokenizer_pair, text):
    encoder, exported = tokenizer_pair
    ids = Ragged.from_rows([exported.encode(text).ids])
    ids = encoder.truncate_rows(ids, ids.values)  # The graph does this.
    assert ids.values.tolist() == encoder.encode([text]).values.tolist()


@pytest.mark.parametrize("length", [29, 30, 31])
def test_oov_word_that_starts_with_a_known_word_is_encoded_as_bytes(length):
    word = "donaudampfschifffahrtskapitaenin"[:length]
    encoder = Tokenizer().fit([word]).encoder_
    exported = load_tokenizer(build_tokenizer(encoder))
    for text in word, word + "n", word + "nen":
        assert exported.encode(text).ids == encoder.encode([text]).values.tolist()


@pytest.mark.parametrize("character", ["a", "哈"])
def test_many_words_with_a_common_prefix(character):
    words = [character * length for length in range(1, 100, 2)] + [
        chr(0x5000 + i) * 2 for i in range(200)
    ]
    encoder = (
        Tokenizer(analyzer="whitespace", user_words=words[40:45])
        .fit([" ".join(words)] * 3)
        .encoder_
    )
    exported = load_tokenizer(build_tokenizer(encoder))
    for text in *words, *(word + character for word in words), "".join(words[50:]):
        assert exported.encode(text).ids == encoder.encode([text]).values.tolist()


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.text("好吃店", min_size=2, max_size=3), min_size=2, unique=True))
def test_overlapping_chinese_user_words_match_the_encoder(words):
    vocabulary = [*SPECIAL_TOKENS, *words[1:], *BYTE_TOKENS]
    encoder = Tokenizer.from_vocabulary(vocabulary, user_words=words[::2]).encoder_
    text = " ".join(map("".join, product("好吃店", repeat=5)))
    exported = load_tokenizer(build_tokenizer(encoder))
    assert exported.encode(text).ids == encoder.encode([text]).values.tolist()


def test_space_in_an_oov_user_word_adds_only_padding():
    encoder = Tokenizer.from_vocabulary(
        list(Tokenizer().fit(["new"]).vocabulary_), user_words=["new york"]
    ).encoder_
    ids = load_tokenizer(build_tokenizer(encoder)).encode("new york new").ids
    assert list(filter(None, ids)) == encoder.encode(["new york new"]).values.tolist()


def run_export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def exported(make_cnn, texts, labels, vectors, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    tokenizer = Tokenizer(vectors=vectors, max_length=40, **SETTINGS[-1])
    save(make_cnn(tokenizer=tokenizer).fit(texts[:250], labels[:250]), directory / "topics.model")
    assert run_export(directory / "topics.model", directory / "topics").exit_code == 0
    return directory


def run_reference_evaluator(directory, texts):
    encodings = load_tokenizer((directory / "tokenizer.json").read_text("utf-8")).encode_batch(
        texts
    )
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    return ReferenceEvaluator(f"{directory}/model.onnx").run(None, {"ids": ids})[0]


@pytest.mark.parametrize(
    "predict",
    [
        run_reference_evaluator,
        pytest.param(predict_in_python, marks=needs_onnxruntime),
        pytest.param(predict_in_node, marks=needs_node),
        pytest.param(
            partial(predict_in_node, tokenizer="tokenizers"), marks=needs_node, id="native"
        ),
        pytest.param(
            partial(predict_in_node, runtime="onnxruntime-web"), marks=needs_node, id="web"
        ),
    ],
)
def test_exported_files_match_predict_proba(exported, texts, predict):
    rng = np.random.default_rng(0)
    texts = ["", *texts, *("".join(row) for row in rng.choice(FRAGMENTS, (300, 12)))]
    expected = load(exported / "topics.model").predict_proba(texts)
    assert_allclose(predict(exported / "topics", texts), expected, atol=1e-4)


@needs_node
def test_documented_node_example_runs(exported):
    (exported / "node_modules").symlink_to(NODE_PACKAGES)
    (exported / "classify.mjs").write_text(
        re.search(r"```js\n(.*?)```", MANUAL_PAGE, re.S)[1], "utf-8"
    )
    output = subprocess.check_output(["node", "classify.mjs"], cwd=exported, text=True)
    assert output.split()[0] == "food"


def test_export_does_not_require_onnxruntime(exported, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run_export(exported / "topics.model", tmp_path).exit_code == 0
    assert {path.name for path in tmp_path.iterdir()} == set(files.FILES)


def test_config_lists_the_labels(exported):
    config = json.loads((exported / "topics" / "config.json").read_text())
    assert config["id2label"] == {"0": "food", "1": "sport", "2": "technology", "3": "travel"}
    assert config["decision_threshold"] is None


@pytest.mark.parametrize(
    ("y", "threshold", "expected"),
    [([3, 7], 0.2, 0.2), ([{"x"}, {"x", "y"}], {"y": 0.3, "x": 0.6}, [0.6, 0.3])],
)
def test_config_has_the_decision_threshold(make_cnn, tmp_path, y, threshold, expected):
    files.export_directory(make_cnn(decision_threshold=threshold).fit(["a", "b"], y), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["decision_threshold"] == expected


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (Tokenizer(analyzer=str.split), "callable"),
        (Tokenizer(segmenter="jieba"), "segmenter='jieba'"),
    ],
)
def test_unsupported_tokenizer_is_rejected(make_cnn, tmp_path, tokenizer, message):
    model = make_cnn(tokenizer=tokenizer).fit(["a", "b"], [0, 1])
    with pytest.raises(ValueError, match=f"{message}.* Train it again"):
        export_onnx(model, tmp_path / "model.onnx", tokenizer=tmp_path / "tokenizer.json")
    assert not list(tmp_path.iterdir())


def test_older_edition_is_rejected_without_creating_a_directory(tmp_path):
    result = run_export(ROOT / "tests/estimators/fixtures/version_2.model", tmp_path / "out")
    assert "older release's tokenization rules" in result.stderr
    assert not list(tmp_path.iterdir())


def test_files_that_disagree_with_the_model_are_not_written(fitted, tmp_path, monkeypatch):
    def build_without_normalizer(encoder):
        return json.dumps(json.loads(build_tokenizer(encoder)) | {"normalizer": None})

    monkeypatch.setattr(files, "build_tokenizer", build_without_normalizer)
    with pytest.raises(ValueError, match="differ from the model"):
        files.export_directory(fitted, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_new", [False, True])
def test_failed_write_preserves_the_directory(exported, fitted, tmp_path, monkeypatch, is_new):
    def read_contents():
        return {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")}

    if not is_new:
        shutil.copytree(exported / "topics", tmp_path / "out")
    before = read_contents()
    monkeypatch.setattr(files, "_serialize_both", lambda steps: [b"graph", "not bytes"])
    with pytest.raises(TypeError):
        files.export_directory(fitted, tmp_path / "out")
    assert read_contents() == before


@pytest.mark.parametrize(
    ("name", "message"), [("model.onnx", "an input"), ("config.json", "another program's")]
)
def test_input_and_unrelated_files_are_not_overwritten(exported, tmp_path, name, message):
    shutil.copy(model := exported / "topics.model", tmp_path / name)
    assert message in run_export(tmp_path / name if "input" in message else model, tmp_path).stderr
    assert (tmp_path / name).read_bytes() == model.read_bytes()
