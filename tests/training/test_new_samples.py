"""The learning rate is scaled by the new samples' share of the total sample weight."""

import copy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tasks import compute_overconfidence, make_classifier, make_topic_dataset

from sk_textcnn import Tokenizer, load

FIXTURES = Path(__file__).parents[1] / "estimators" / "fixtures"
TEST_SET = make_topic_dataset(3000, 6, 0.4, seed=1)
NEW_SAMPLES = make_topic_dataset(300, 6, 0.4, seed=2)


@pytest.fixture(scope="module")
def model():
    return make_classifier().fit(*make_topic_dataset(3000, 6, 0.4))


def train_in_batches(model, X, y, batch_size, **arguments):
    for start in range(0, len(X), batch_size):
        model.partial_fit(X[start : start + batch_size], y[start : start + batch_size], **arguments)
    return model


@pytest.mark.parametrize(
    ("batch_size", "params"), [(1, {}), (4, {}), (4, {"schedule": "constant"})]
)
def test_small_batches_do_not_lower_the_accuracy(model, reload, batch_size, params):
    incremental_model = train_in_batches(
        reload(model).set_params(**params), *NEW_SAMPLES, batch_size
    )
    assert incremental_model.score(*TEST_SET) > model.score(*TEST_SET) - 0.01
    assert incremental_model._result.statistics.n_samples == 3300


def test_single_samples_train_about_as_well_as_minibatches():
    X, y = make_topic_dataset(1500, 6, 0.4)
    network = make_classifier(naive_bayes=False, calibrate=False, tokenizer=Tokenizer().fit(X))
    single, batched = (
        train_in_batches(copy.deepcopy(network), X, y, n, classes=range(6)) for n in (1, 32)
    )
    assert single.score(*TEST_SET) == pytest.approx(batched.score(*TEST_SET), abs=0.12)
    assert single.score(*TEST_SET) > 2 / 6


def test_step_size_is_reduced_below_one_minibatch(fitted, texts, labels):
    def measure_step_size(n_samples):
        new = make_classifier(tokenizer=fitted.tokenizer_, schedule="constant", calibrate=False)
        new.partial_fit(texts[:n_samples], labels[:n_samples], set(labels))
        return np.abs(new._result.model.network.weights["output_bias"]).max()

    assert measure_step_size(2) == pytest.approx(measure_step_size(32) / 4, rel=0.1)


def test_training_is_invariant_to_the_scale_of_sample_weight(make_cnn, texts, labels, reload):
    def train_with_weight(weight):
        first = make_cnn().fit(texts[:200], labels[:200], [weight] * 200)
        return reload(first).partial_fit(texts[200:], labels[200:], sample_weight=[weight] * 120)

    assert_allclose(
        train_with_weight(1000).predict_proba(texts),
        train_with_weight(1).predict_proba(texts),
        atol=1e-6,
    )


@pytest.mark.parametrize("warm_start", [False, True])
def test_higher_sample_weight_gives_a_larger_update(model, warm_start):
    def compute_fraction_learned(weight):
        new = copy.deepcopy(model).set_params(warm_start=warm_start, max_epochs=1)
        train = new.fit if warm_start else new.partial_fit
        return train(NEW_SAMPLES[0], [0] * 300, sample_weight=[weight] * 300).score(
            NEW_SAMPLES[0], [0] * 300
        )

    assert (
        compute_fraction_learned(0.001)
        < compute_fraction_learned(1) - 0.05
        < compute_fraction_learned(10) - 0.1
    )


@pytest.mark.parametrize("word", ["zorblax", "новое", "🦄", "鑫"])
def test_warm_start_learns_an_oov_word_without_affecting_others(model, reload, word):
    updated = (
        reload(model).set_params(warm_start=True).fit(NEW_SAMPLES[0][:60] + f" {word}", [0] * 60)
    )
    for candidate in updated, reload(updated):
        assert candidate.score(TEST_SET[0] + f" {word}", [0] * 3000) > 0.8
    assert updated.score(TEST_SET[0] + " other", TEST_SET[1]) > model.score(*TEST_SET) - 0.02


def test_few_samples_do_not_bias_the_unknown_token():
    no_subwords = make_classifier(subwords=False, warm_start=True).fit(
        *make_topic_dataset(3000, 6, 0.4)
    )
    before = no_subwords.score(TEST_SET[0] + " other", TEST_SET[1])
    no_subwords.fit(NEW_SAMPLES[0][:10] + " new", [0] * 10)
    assert no_subwords.score(TEST_SET[0] + " other", TEST_SET[1]) > before - 0.02


def test_warm_start_stops_at_full_training_accuracy(model):
    corrected = copy.deepcopy(model).set_params(warm_start=True).fit(NEW_SAMPLES[0][:5], [0] * 5)
    assert corrected.score(NEW_SAMPLES[0][:5], [0] * 5) == 1
    assert corrected.n_iter_ - model.n_iter_ < 100


def test_corrections_after_partial_fit_keep_the_accuracy():
    incremental_model = train_in_batches(
        make_classifier(), *make_topic_dataset(3000, 6, 0.4), 500, classes=range(6)
    )
    before = incremental_model.score(*TEST_SET)
    incremental_model.set_params(warm_start=True, max_epochs=50).fit(NEW_SAMPLES[0][:10], [0] * 10)
    assert incremental_model.score(*TEST_SET) > before - 0.03


@pytest.mark.parametrize("method", ["partial_fit", "warm_start"])
def test_model_is_recalibrated_once_its_sample_count_doubles(method):
    model = make_classifier(tokenizer=Tokenizer().fit(TEST_SET[0])).partial_fit(
        *make_topic_dataset(9, 6), range(6)
    )
    model.set_params(warm_start=True).fit(*make_topic_dataset(150, 6, 0.0, seed=3))
    new_samples = make_topic_dataset(3000, 6, 0.4)
    train_in_batches(model, *new_samples, 300) if method == "partial_fit" else model.fit(
        *new_samples
    )
    assert abs(compute_overconfidence(model, *TEST_SET)) < 0.07


def test_one_hot_batches_can_be_followed_by_multilabel_batches():
    X, y = make_topic_dataset(400, 3, 0.9)
    model = make_classifier().partial_fit(X[:300], np.eye(3, dtype=int)[y[:300]])
    assert (
        model.partial_fit(X[300:], np.eye(3, dtype=int)[y[300:]] | [1, 0, 0]).predict(X).ndim == 2
    )


@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_older_file_continues_training_without_forgetting(name, texts, labels, reload):
    old = load(FIXTURES / f"{name}.model")["cnn"]
    before = old.score(texts, labels)
    assert reload(old.partial_fit(texts[-9:], labels[-9:])).score(texts, labels) > before - 0.02
    assert old.set_params(warm_start=True).fit(texts, labels).score(texts, labels) > before + 0.1


def test_warm_start_counts_earlier_batches_as_old_samples():
    def get_filters(model):
        return model._result.model.network.weights["filters"]

    incremental_model = train_in_batches(
        make_classifier(calibrate=False), *make_topic_dataset(3000, 6, 0.4), 500, classes=range(6)
    )
    before = get_filters(incremental_model)
    incremental_model.set_params(warm_start=True, max_epochs=10).fit(
        NEW_SAMPLES[0][:10], NEW_SAMPLES[1][:10]
    )
    assert np.abs(get_filters(incremental_model) - before).max() < 0.002
