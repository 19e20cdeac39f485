"""A saved file must not disclose a single training text."""

from itertools import pairwise

import numpy as np
import pytest

from sk_textcnn import Tokenizer, distill, load, make_baseline, save
from sk_textcnn.persistence import container
from sk_textcnn.utils.ragged import Ragged

SECRET = "zebediah quixley card 4539148803436467"


@pytest.fixture
def get_contents(tmp_path):
    def get_contents(model):
        """Return the saved file's arrays, bigrams and counted n-grams."""
        save(model, path := tmp_path / "model")
        arrays, words = container.read_file(path)[2], list(load(path).tokenizer_.vocabulary_)
        ids = zip(arrays["feature_words"], arrays["feature_next_words"], strict=True)
        bigrams = {(words[first], words[second]) for first, second in ids if second}
        ngrams = {"".join(map(chr, row)) for row in arrays["feature_ngrams"].reshape(-1, 3)}
        return arrays, bigrams, ngrams

    return get_contents


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_bigram_of_one_duplicated_text_is_not_saved(make_cnn, texts, labels, get_contents, method):
    X, y = [SECRET, *texts, SECRET.upper(), SECRET], ["food", *labels, "food", "sport"]
    model = make_cnn(tokenizer=Tokenizer().fit(X))
    for rows in np.array_split(np.arange(len(X)), 9) if method == "partial_fit" else ():
        model.partial_fit(np.take(X, rows), np.take(y, rows), set(y))
    _, bigrams, _ = get_contents(model.fit(X, y) if method == "fit" else model)
    by_text = [
        set(pairwise(row))
        for row in set(
            map(tuple, model.tokenizer_.inverse_transform(model.tokenizer_.transform(X)))
        )
    ]
    assert len(bigrams) > 100
    assert all(sum(bigram in row for row in by_text) > 1 for bigram in bigrams)


def test_bigram_is_saved_after_a_later_batch_repeats_it(make_cnn, get_contents):
    model = make_cnn().partial_fit(["a b c", "d"], [0, 1], [0, 1])
    assert get_contents(model)[1] == set()
    assert get_contents(model.partial_fit(["a b d"], [0]))[1] == {("a", "b")}


def test_integer_arrays_are_independent_of_sample_order(make_cnn, texts, labels, get_contents):
    forward, backward = (
        get_contents(make_cnn().fit(texts[::step], labels[::step]))[0] for step in (1, -1)
    )
    for name, array in forward.items():
        if array.dtype.kind == "u":
            assert np.array_equal(array, backward[name]), name


def test_min_count_excludes_rare_words_and_their_ngrams(make_cnn, texts, labels, get_contents):
    model = make_cnn(tokenizer=Tokenizer(min_count=2)).fit([SECRET, *texts], ["food", *labels])
    arrays, _, ngrams = get_contents(model)
    assert b"4539" not in arrays["words"].tobytes()
    assert "sou" in ngrams
    assert not {"453", "914", "ixl"} & ngrams


@pytest.fixture(scope="module")
def singleton_texts():
    """Return 120 texts of different lengths: common words, and two singleton words in each."""
    rng = np.random.default_rng(0)
    return [
        " ".join([*(f"w{n}" for n in rng.choice(30, 3 + index % 20)), f"x{index}x", f"y{index}y"])
        for index in range(120)
    ]


def get_singleton_scores(model):
    """Return the distinct per-class scores of the singleton words, as prediction computes them."""
    model = model._result.model
    vocabulary = model.encoder.vocabulary
    ids = np.array([index for index, word in enumerate(vocabulary.words) if word[0] in "xy"])
    words = model.subword_encoder.encode(Ragged.from_rows([ids]))
    assert len(words.ids) == 240
    return np.unique(model.combiner.score_words(words), axis=0)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "reload", "distill", "multilabel"])
def test_singleton_word_reveals_at_most_one_class(make_cnn, singleton_texts, reload, method):
    X, y = singleton_texts, np.arange(120) % 3
    weights = np.random.default_rng(0).uniform(0.5, 2, 120)
    model = make_cnn(tokenizer=Tokenizer().fit(X), subwords=False)
    if method == "distill":
        model = distill(model, X[:60], y[:60], unlabelled=X[60:], teacher=make_baseline("lr"))
    elif method == "multilabel":
        model.fit(X, np.unpackbits(np.arange(120, dtype="u1")[:, None], axis=1)[:, 1:])
    elif method == "fit":
        model.fit(X, y, sample_weight=weights)
    else:
        for rows in np.split(np.arange(120), [1, 2, 3, 60, 61]):
            model.partial_fit(np.take(X, rows), y[rows], range(3), sample_weight=weights[rows])
            model = reload(model) if method == "reload" else model
    assert len(get_singleton_scores(reload(model))) == (1 if method == "multilabel" else 3)


def test_ngram_and_update_counts_of_singleton_words_are_integers(
    make_cnn, singleton_texts, get_contents
):
    weights = np.random.default_rng(0).uniform(0.5, 2, 120)
    model = make_cnn().fit(singleton_texts, np.arange(120) % 3, sample_weight=weights)
    arrays = get_contents(model)[0]
    ngrams = arrays["feature_ngrams"].reshape(-1, 3)
    totals = arrays["feature_totals"][: len(ngrams)][(ngrams == ord("x")).any(axis=1)]
    assert len(totals) > 100
    assert not (totals % 1).any()
    assert not (arrays["evidence"] % 1).any()
