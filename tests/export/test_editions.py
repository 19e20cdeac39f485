"""The exported files apply ``max_length`` and ``user_words`` by the model's edition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from sklearn.frozen import FrozenEstimator

from sk_textcnn import Tokenizer, export_onnx
from sk_textcnn.export.tokenizer_json import load_tokenizer

TEXTS = [
    "",
    "其中国际机票",
    "我爱中国",
    "unheardof good film",
    "ox good yak film ox yak",
    "ሰ ሰላም ነው good 餐 film",
    "good " * 11 + "ox film",
    ("𐌰" * 40 + " ") * 11 + "film",
    "unheardof bad " * 200,
]


@pytest.mark.parametrize("edition", [3, 4])
def test_exported_files_match_the_model(make_cnn, tmp_path, edition):
    corpus = ["good film 其中国际机票", "bad plot ox2 我爱中国"] * 8
    words = list(Tokenizer().fit(corpus).vocabulary_)
    tokenizer = Tokenizer.from_vocabulary(
        words, edition=edition, max_length=12, user_words=["中国"]
    )
    model = make_cnn(tokenizer=FrozenEstimator(tokenizer)).fit(corpus, [1, 0] * 8)
    assert model.tokenizer_.encoder_.pre_tokenizer.edition == edition
    graph_path, tokenizer_path = str(tmp_path / "model.onnx"), tmp_path / "tokenizer.json"
    export_onnx(model, graph_path, tokenizer=tokenizer_path)

    encodings = load_tokenizer(tokenizer_path.read_text("utf-8")).encode_batch(TEXTS)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    (probabilities,) = ReferenceEvaluator(graph_path).run(None, {"ids": ids})
    assert_allclose(probabilities, model.predict_proba(TEXTS), atol=1e-5)
