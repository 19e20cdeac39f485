"""OOV words are represented by their character n-grams."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from sk_textcnn import TextCNNClassifier, Tokenizer, explain

SUFFIXES = ["ov", "ini", "sson"]


def generate_surnames(n_rows, seed):
    rng = np.random.default_rng(seed)
    y, stems = rng.integers(3, size=n_rows), rng.choice(list("abdeklmrtu"), (n_rows, 5))
    return ["".join(stem) + SUFFIXES[label] for stem, label in zip(stems, y, strict=True)], y


@pytest.mark.parametrize("with_vectors", [False, True])
@pytest.mark.parametrize("params", [{"naive_bayes": False}, {"learning_rate": 1e-9}])
def test_network_and_naive_bayes_each_classify_oov_words(params, with_vectors):
    (names, y), rng = generate_surnames(400, 0), np.random.default_rng(0)
    vectors = dict(zip(names, rng.normal(size=(400, 9)) + 2 * np.eye(9)[y], strict=True))
    tokenizer = Tokenizer(vectors=vectors if with_vectors else None)
    model = TextCNNClassifier(tokenizer=tokenizer, random_state=0, **params).fit(names, y)
    assert model.score(*generate_surnames(200, 1)) > 0.9


def test_korean_stem_generalizes_to_inflected_forms(make_cnn):
    model = make_cnn().fit(["영화 배송 최악", "음식 가격 최고", "맛 좋다", "질 낮다"], [0, 1, 1, 0])
    inflected = ["영화가 배송은 최악이다", "음식이 가격도 최고다", "맛이", "질이"]
    assert model.predict(inflected).tolist() == [0, 1, 1, 0]


def test_similar_word_scores_below_exact_word():
    fillers = [f"{one} {other}" for one in "abcdefghij" for other in "klmnopqrst"]
    texts = [f"{filler} {word}" for filler in fillers for word in ("terrible", "lovely")]
    model = TextCNNClassifier(random_state=0).fit(texts, [1, 0] * 100)
    known, similar, dissimilar = model.decision_function(
        ["a k terrible", "a k terrific", "a k zzz"]
    )
    assert dissimilar < similar < 0.7 * known


def test_pipeline_matches_raw_texts_with_oov_training_words(make_cnn, texts, labels):
    pipeline = make_pipeline(Tokenizer(min_count=2), make_cnn()).fit(texts[:200], labels[:200])
    raw = make_cnn(tokenizer=Tokenizer(min_count=2)).fit(texts[:200], labels[:200])
    assert_array_equal(pipeline.predict_proba(texts), raw.predict_proba(texts))


def test_oov_word_is_one_phrase_with_exact_score(fitted):
    text = "deliciously soupy"
    (explanation,) = explain(fitted, [text])
    assert {phrase.text for phrase in explanation.phrases} == {text, *text.split()}
    total = explanation.bias + sum(phrase.weight for phrase in explanation.phrases)
    assert_allclose(total, fitted.decision_function([text]).max(), atol=1e-4)


def test_kim2014_maps_all_oov_words_to_one_id(texts, labels):
    model = TextCNNClassifier.kim2014("rand", max_epochs=1).fit(texts, labels)
    first, second = model.predict_proba(["a deliciously b", "a footballers b"])
    assert_array_equal(first, second)


def test_random_and_empty_texts_get_low_confidence(texts, labels):
    model = TextCNNClassifier(random_state=0).fit(texts, labels)
    unrelated_texts = ["", "qzxv", "asdf jkl qwer", "ыэю", "x" * 10**6, "zqj " * 10_000]
    assert model.predict_proba(unrelated_texts).max() < 0.7
