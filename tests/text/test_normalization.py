"""``strip_accents``."""

import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.feature_extraction.text import CountVectorizer

from sk_textcnn import Tokenizer, explain


@pytest.mark.parametrize("strip_accents", ["unicode", "ascii"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_strip_accents_matches_scikit_learn(strip_accents, form):
    text = unicodedata.normalize(form, "Rất Tệ naïve façade ёлка İzmir Łódź क्षमा")
    expected = CountVectorizer(strip_accents=strip_accents).build_preprocessor()(text).split()
    assert Tokenizer(strip_accents=strip_accents).tokenize(text) == expected


@pytest.mark.parametrize(
    ("params", "text", "expected"),
    [
        ({}, "Đẹp đấy", ["dep", "day"]),
        ({"lowercase": False}, "Đẹp", ["Dep"]),
        ({}, "한국어 好吃", ["한국어", "好吃"]),
        ({"stop_words": ["và"], "user_words": ["Hà Nội"]}, "va ha nội", ["ha noi"]),
    ],
)
def test_strip_accents_applies_to_texts_and_word_lists(params, text, expected):
    assert Tokenizer(strip_accents="unicode", **params).tokenize(text) == expected


def test_strip_accents_is_saved_and_explained(make_cnn, reload):
    model = make_cnn(tokenizer=Tokenizer(strip_accents="unicode")).fit(
        ["rất đẹp", "quá tệ"], [1, 0]
    )
    loaded = reload(model)
    assert loaded.tokenizer_.strip_accents == "unicode"
    assert_array_equal(loaded.predict_proba(["rat dep"]), model.predict_proba(["rất đẹp"]))
    assert "đẹp" in {phrase.text for phrase in explain(loaded, ["rất đẹp"])[0].phrases}


def test_stripped_word_gets_the_vector_of_its_accented_form():
    vectors = {"đẹp": np.ones(2), "tệ": -np.ones(2)}
    tokenizer = Tokenizer(strip_accents="unicode", vectors=vectors).fit(["đẹp"])
    ids = tokenizer.transform(["dep te"])[0]
    assert np.sign(tokenizer.vectors_[ids]).tolist() == [[1, 1], [-1, -1]]
