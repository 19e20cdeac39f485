"""``max_length`` drops the byte ids of OOV tokens before it drops a token."""

import pytest
from numpy.testing import assert_allclose

from sk_textcnn import Tokenizer, explain


@pytest.mark.parametrize(
    ("max_length", "text", "expected"),
    [
        (3, "unheardof good film", ["<unk>", "good", "film"]),
        (3, "ሰላም ነው film", ["<unk>", "<unk>", "film"]),
        (2, "unheardof good film", ["<unk>", "good"]),
        (7, "ox good yak film", ["ox", "good", "<unk>", "film"]),
        (9, "ox good yak film", ["ox", "good", "yak", "film"]),
    ],
)
def test_byte_ids_are_dropped_before_tokens(max_length, text, expected):
    tokenizer = Tokenizer(max_length=max_length).fit(["good film"])
    ids = tokenizer.transform(["", text, "ox"[: max_length - 1], text])
    assert ids.shape == (4, max_length)
    assert tokenizer.inverse_transform(ids)[1::2] == [expected, expected]


def test_fit_transform_keeps_the_tokens_after_a_pruned_word():
    tokenizer = Tokenizer(max_length=3, min_count=2)
    assert tokenizer.fit_transform(["rare good film", "good film"]).tolist()[0] == [1, 3, 2]


def test_edition_3_truncates_byte_ids_like_tokens():
    words = list(Tokenizer().fit(["good film"]).vocabulary_)
    tokenizer = Tokenizer.from_vocabulary(words, edition=3, max_length=3)
    assert tokenizer.inverse_transform(tokenizer.transform(["unheardof good film"])) == [["un"]]


@pytest.mark.parametrize("text", ["unheardof good film", "unheard\u00adof good film"])
def test_raw_text_prediction_and_explain_read_the_last_token(make_cnn, text):
    model = make_cnn(tokenizer=Tokenizer(max_length=4)).fit(
        ["good film", "bad plot"] * 8, [1, 0] * 8
    )
    ids = model.tokenizer_.transform([text])
    assert ids[0].tolist().count(model.tokenizer_.vocabulary_["film"]) == 1
    assert_allclose(model.predict_proba([text]), model.predict_proba(ids), atol=1e-6)
    (explanation,) = explain(model, [text])
    assert max(phrase.end for phrase in explanation.phrases) == len(text)
