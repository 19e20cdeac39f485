"""The naive Bayes component of a model."""

import copy
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from sk_textcnn import TextCNNClassifier, Tokenizer, load, save
from sk_textcnn.export.onnx_graph import build_graph
from sk_textcnn.inference.naive_bayes import Calibration, LogitCombiner
from sk_textcnn.training import naive_bayes
from sk_textcnn.training.dataset import Dataset, TargetType

KNOWN = ["a", "ab", "abab", "영화", "好吃"]
words = st.sampled_from([*KNOWN, "aba", "baa", "aab", "영화가", "é😀a", "a好", "b" * 40])
rows = st.lists(st.lists(words, max_size=9).map(tuple), min_size=1, max_size=9)
tokenizer = Tokenizer(analyzer="whitespace").fit(KNOWN)
encoder, subword_encoder = tokenizer.encoder_, tokenizer.encoder_.vocabulary.subword_encoder


def iter_ngrams(word):
    padded = f" {word[:30]} "
    for index, character in enumerate(word[:30]):
        yield f"#{character}" if character in "好吃" else f"#{padded[index : index + 3]}"
        if character in "영화가😀":
            yield f"#{padded[index : index + 2]}"


def list_features(text):
    """Return the unique words and bigrams, and the n-grams of the unique words."""
    bigrams = {pair for pair in pairwise(text) if set(pair) <= set(KNOWN)}
    return [*set(text), *bigrams], [ngram for word in set(text) for ngram in iter_ngrams(word)]


def count_features(training, matrix, weights, batches, multilabel):
    """Return each feature's count in each class, and then in total."""
    counts = defaultdict(lambda: np.zeros(matrix.shape[1] + 1))
    labels = np.c_[matrix, np.ones(len(matrix))]
    with_unknown = [[word if word in KNOWN else None for word in row] for row in training]
    n_bigrams = [len(set(pairwise(row))) for row in with_unknown]
    lengths = np.add([len(set(row)) for row in training], n_bigrams)
    for batch in filter(len, batches):
        scale = lengths[: batch[-1] + 1].sum() / weights[: batch[-1] + 1].sum()
        batch_counts, texts = Counter(), defaultdict(set)
        for index in batch:
            for feature in list_features(training[index])[0]:
                batch_counts[feature] += labels[index] * weights[index] * scale / lengths[index]
                texts[feature].add(training[index])
        for feature, count in batch_counts.items():
            is_word = isinstance(feature, str)
            is_frequent = feature in KNOWN and counts[feature][-1] > 2.5
            if is_word and len(texts[feature]) == 1 and not is_frequent:
                count = np.r_[count[:-1] == count[:-1].max(), 1] * (not multilabel)
            for key in [feature, *(iter_ngrams(feature) if is_word else ())]:
                counts[key] += count
    return counts


def compute_expected_scores(training, counts, frequencies, text):
    """The formula of docs/design.md, weighting words and bigrams by 1 and n-grams by 0.5."""
    texts_by_feature = defaultdict(set)
    for row in training:
        for feature in chain(*list_features(row)):
            texts_by_feature[feature].add(row)
    seen_words = {word for row in training for word in row if word in KNOWN}
    vocabulary_features = {
        *seen_words,
        *(ngram for word in seen_words for ngram in iter_ngrams(word)),
    }

    def compute_ratio(feature):
        in_class, total = counts[feature][:-1], counts[feature][-1]
        complement = (total - in_class) / np.where(in_class, np.maximum(1 - frequencies, 1e-4), 1)
        return np.log((in_class / frequencies + 0.5) / (complement + 0.5))

    ratios = [
        factor * compute_ratio(f)
        for factor, features in zip([1, 0.5], list_features(text), strict=True)
        for f in features
        if f in vocabulary_features
        or (len(texts_by_feature[f]) > 1 and (f[0] == "#" or isinstance(f, tuple)))
    ]
    return sum(ratios, np.zeros(len(frequencies))) / max(len(text), 1) ** 0.5


def encode_texts(texts):
    return encoder.encode(list(map(" ".join, texts)))


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(rows.filter(any), rows, st.integers(0, 99), st.integers(0, 9), st.sampled_from([2, 16, 17]))
def test_kernels_match_formula_for_any_batch_split(training, new_texts, seed, split, n_classes):
    rng, n_rows = np.random.default_rng(seed), len(training)
    weights = rng.uniform(0.5, 2, n_rows).astype("f4")
    indicator = rng.integers(2, size=(n_rows, n_classes))
    targets, target_type = (
        (indicator, TargetType.MULTILABEL)
        if seed % 2
        else (indicator.argmax(1), TargetType.CLASS_INDICES)
    )
    samples, accumulator = (
        Dataset(encode_texts(training), targets, weights, np.zeros(n_rows), target_type, n_classes),
        naive_bayes.FeatureCountAccumulator.from_model(None, n_classes, subword_encoder, True),
    )
    batches = np.split(np.arange(n_rows), [split])
    for batch in batches:
        accumulator = accumulator.add_samples(samples.take(batch))
    combiner = LogitCombiner(
        accumulator.model, Calibration(0, words=1, ngrams=0.5), np.zeros(n_classes)
    )

    matrix, word_batch = (
        indicator if seed % 2 else np.eye(n_classes)[targets],
        subword_encoder.encode(encode_texts(new_texts)),
    )
    counts = count_features(training, matrix, weights.astype(float), batches, seed % 2)
    frequencies = np.maximum(weights.astype(float) @ matrix / weights.sum(dtype=float), 1e-12)
    expected = np.array(
        [compute_expected_scores(training, counts, frequencies, text) for text in new_texts]
    )
    assert_allclose(
        combiner.combine(np.zeros(expected.shape, "f4"), word_batch), expected, atol=1e-2
    )
    contributions = combiner.compute_contributions(word_batch, np.ones(len(new_texts), int)).sum(
        axis=1
    )
    assert_allclose(
        np.bincount(word_batch.texts.row_indices, contributions, len(new_texts)),
        expected[:, 1],
        atol=1e-2,
    )


@pytest.fixture(scope="module")
def model_and_graph(make_cnn):
    texts = [f"{one} {other}" for one in [*KNOWN, "aba", "é😀a"] for other in [*KNOWN, "a好"]]
    model = (
        make_cnn(tokenizer=tokenizer).partial_fit(texts, np.arange(42) % 5, range(5))._result.model
    )
    model = replace(model, calibration=Calibration(5, 0.3, 0.1, 0.5))
    return model, ReferenceEvaluator(build_graph(model, {}))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(rows, st.integers(1, 60))
def test_onnx_graph_matches_kernels_with_truncated_characters(model_and_graph, new_texts, width):
    (model, graph), ids = model_and_graph, encode_texts(new_texts).truncate(width)
    expected = model.predict_blocks([ids], type(model.classes).compute_probabilities)
    (probabilities,) = graph.run(None, {"ids": ids.to_padded(width).astype(np.int64)})
    assert_allclose(probabilities, expected, atol=1e-5)


def count_parameters(model):
    return model.summary().parameters.iloc[-1]


def test_feature_count_is_sparse_and_bounded(make_id_cnn, monkeypatch):
    ids = np.random.default_rng(0).integers(1, 5000, (4000, 5))
    model = make_id_cnn(max_epochs=1, batch_size=500, calibrate=False)
    assert count_parameters(model.fit(ids, np.arange(4000) % 1000)) <= 4000 * 9
    monkeypatch.setattr(naive_bayes, "MAX_FEATURES", 100)
    monkeypatch.setattr(naive_bayes, "TOKENS_PER_BLOCK", 3000)
    ids[:, 0] = np.arange(4000) % 2 + 1
    assert count_parameters(model.fit(ids, ids[:, 0])) <= 200
    assert {1 << 32, 2 << 32} <= set(model._result.model.naive_bayes.keys)


def test_repeated_sample_is_not_recounted_after_loading(fitted, texts, labels, tmp_path):
    save(fitted, tmp_path / "model")
    for model in copy.deepcopy(fitted), load(tmp_path / "model"):
        model.partial_fit([*texts, "soup goal"], [*labels, "food"])
        assert model._result.model.naive_bayes.n_samples == len(texts) + 1


def test_naive_bayes_can_be_disabled_but_not_in_partial_fit(make_cnn, fitted, texts, labels):
    for model in make_cnn(naive_bayes=False), TextCNNClassifier.kim2014("rand", max_epochs=1):
        assert model.fit(texts, labels).summary().index[-1] == "output"
    with pytest.raises(ValueError, match="naive_bayes was True"):
        copy.deepcopy(fitted).set_params(naive_bayes=False).partial_fit(texts, labels)


def test_naive_bayes_predicts_with_untrained_network(make_cnn, texts, labels):
    untrained = make_cnn(learning_rate=1e-9, max_epochs=1).fit(texts[:240], labels[:240])
    assert untrained.score(texts[240:], labels[240:]) > 0.65
