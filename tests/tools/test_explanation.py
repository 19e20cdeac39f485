import html
import re
from itertools import compress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from sk_textcnn import Tokenizer, explain, top_phrases
from sk_textcnn.inference import explanation
from sk_textcnn.text.normalization import normalize
from sk_textcnn.text.offsets import find_token_spans

EDGE_CASES = [
    "",
    "  ",
    "ﬁne ＳＯＵＰ… İstanbul’s cafe\u0301",
    "\ufeff这家店的汤很好吃，goal！",
    "x " * 300,
]


def assert_exact(explanations, scores):
    assert_allclose([e.score for e in explanations], scores, atol=1e-4)
    for e in explanations:
        assert e.bias + sum(p.weight for p in e.phrases) == pytest.approx(e.score, abs=1e-9)
        assert all(p.text == e.text[p.start : p.end] != "" for p in e.phrases)
        assert e.phrases == sorted(e.phrases, key=lambda p: -p.weight)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_phrase_weights_sum_to_the_score(make_cnn, texts, labels, activation, monkeypatch):
    monkeypatch.setattr(explanation, "MAX_BLOCK_TEXTS", 50)
    pipe = make_pipeline(Tokenizer(max_length=12), make_cnn(activation=activation))
    pipe.fit(texts[:200], labels[:200])
    new = [*EDGE_CASES, *texts[200:]]
    explanations, scores = explain(pipe, iter(new)), pipe.decision_function(new)
    assert [e.label for e in explanations] == pipe.predict(new).tolist()
    assert_exact(explanations, scores.max(axis=1))
    assert_exact(explain(pipe, new, label="sport"), scores[:, 1])


def test_two_classes_are_explained_as_log_odds(make_cnn, texts, labels):
    model = make_cnn().fit(texts, np.array(labels) == "food")
    assert_exact(explain(model, texts, label=True), model.decision_function(texts))
    assert_exact(explain(model, texts, label=False), -model.decision_function(texts))


def test_multilabel_explanation(make_cnn, texts, labels):
    model = make_cnn().fit(texts, np.array(labels)[:, None] == ["food", "sport"])
    assert_exact(explain(model, texts, label=1), model.decision_function(texts)[:, 1])
    assert set(top_phrases(model, texts, n=2).label) == {0, 1}


@pytest.fixture(scope="module")
def cue_model(make_cnn):
    """Only "not good" and "难吃" make a text negative."""
    rng = np.random.default_rng(0)
    cues = rng.choice(["not good", "难吃", "good not", "好吃", "good", "not"], 600)
    filler = rng.choice(["a", "b", "c", "d", "餐厅"], (600, 6))
    texts = [" ".join([*f[:3], cue, *f[3:]]) for f, cue in zip(filler, cues, strict=True)]
    y = np.where(np.isin(cues, ["not good", "难吃"]), "neg", "pos")
    return make_cnn(filter_sizes=(1, 2), n_filters=16).fit(texts, y), texts


def test_top_phrase_is_the_class_cue(cue_model):
    english, chinese = explain(cue_model[0], ["ﬁ… a b ＮＯＴ  Good c d", "…餐厅难吃，a b"])
    assert english.phrases[0][:3] == ("ＮＯＴ  Good", 7, 16)
    assert chinese.phrases[0].start <= 3 < 5 <= chinese.phrases[0].end


def test_top_phrases_lists_cues_by_class(cue_model):
    table = top_phrases(*cue_model, n=3)
    assert table.label.tolist() == ["neg"] * 3 + ["pos"] * 3
    assert table.phrase[:3].str.contains("not good|难吃").all()
    assert table.weight[:3].is_monotonic_decreasing
    assert top_phrases(cue_model[0], ["not good"], n=1, min_count=1).label.tolist() == ["neg"]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.text(st.sampled_from("aA the e\u0301\u00adİΣﬁ…™'’n好吃店，ｶﾞㄱㅏ각\u200b\ufeff😀\n1²½ก")))
def test_each_id_is_located_in_the_original_text(text):
    tokenizer = Tokenizer(stop_words=["the"], user_words=["a a"]).fit(["好 吃 a", text[:3]])
    (words,) = tokenizer.inverse_transform(ids := tokenizer.transform([text]))
    is_word = ids[0] < tokenizer.encoder_.vocabulary.n_words
    spans = list(compress(find_token_spans(tokenizer.encoder_, text), is_word))
    assert spans == sorted(spans)
    for word, (start, end) in zip(words, spans, strict=True):
        source = " ".join(normalize(text[start:end], True).split())
        assert word in source


@pytest.mark.parametrize("params", [{"stop_words": ["the"]}, {"analyzer": lambda t: t.split()[1:]}])
def test_token_span_is_not_inside_a_dropped_token(params):
    encoder = Tokenizer(**params).fit(["the he"]).encoder_
    assert find_token_spans(encoder, "The he") == [(4, 6)]


def test_html_and_terminal_output_is_escaped(make_cnn):
    text = "<script>alert(1)</script> \x1b[2J &amp; 好"
    explanations = explain(make_cnn().fit([text, "b"], ["<b>", "b"]), [text] * 51, label="<b>")
    page = explanations[0]._repr_html_()
    assert set(re.findall(r"</?(\w+)", page)) == {"p", "b", "span"}
    assert page.count("<b>") == 1
    assert html.unescape(re.sub("<.*?>", "", page)).endswith(text)
    assert explanations._repr_html_() == page * 50 + "<p>... and 1 more</p>"
    assert "\x1b" not in str(explanations)
    assert r"<script>alert(1)</script> \x1b[2J &amp; 好" in str(explanations)


@pytest.mark.parametrize(
    ("params", "X", "label", "message"),
    [
        ({"pooling": "average"}, ["a", "b"], None, "needs pooling='max'"),
        ({}, [[1], [2]], None, "bare ids"),
        ({}, ["a", "b"], "c", r"label must be one of \[0, 1\]; got 'c'"),
        ({"tokenizer": Tokenizer(analyzer=lambda t: [t * 2])}, ["a", "b"], None, "substrings"),
    ],
)
def test_unsupported_model_error_names_the_cause(make_id_cnn, params, X, label, message):
    with pytest.raises(ValueError, match=message):
        explain(make_id_cnn(**params).fit(X, [0, 1]), ["a"], label)


def test_top_phrases_applies_min_count(fitted, texts):
    assert top_phrases(fitted, texts)["count"].min() == 3
    assert top_phrases(fitted, texts, min_count=1)["count"].min() == 1
