"""The kernels against the torch reference implementation, and that against the paper."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from sk_textcnn.inference import torch_backend
from sk_textcnn.inference.backend import NumbaInference
from sk_textcnn.inference.naive_bayes import Calibration, LogitCombiner
from sk_textcnn.inference.network import (
    ACTIVATIONS,
    POOLINGS,
    Architecture,
    Embedding,
    Network,
    compute_table_gradient,
)
from sk_textcnn.inference.torch_backend import ACTIVATIONS as TORCH_ACTIVATIONS
from sk_textcnn.inference.torch_backend import Dropout, TextCNN, TorchInference
from sk_textcnn.kernels.matmul import multiply_transposed
from sk_textcnn.text.vocabulary import PretrainedVectors, SubwordEncoder
from sk_textcnn.training.backends import NumbaBackend, TorchBackend
from sk_textcnn.training.dataset import Dataset, TargetType
from sk_textcnn.utils.parallel import SERIAL_POOL, ThreadPool
from sk_textcnn.utils.ragged import Ragged

N_IDS = 12
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]

words = st.integers(1, N_IDS - 1)
repeated = st.builds(lambda word, times: [word] * times, words, st.integers(1, 9))
long_rows = st.lists(words, min_size=26, max_size=70)  # These span several blocks of max_pool.
batches = st.lists(st.lists(words, max_size=14) | repeated | long_rows, min_size=1, max_size=7)
architectures = st.builds(
    Architecture,
    filter_sizes=st.lists(st.integers(1, 7), min_size=1, max_size=4).map(
        lambda sizes: tuple(sorted(sizes, reverse=True))
    ),
    n_filters=st.integers(1, 37) | st.just(70),
    n_outputs=st.integers(2, 4),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)


def make_random_network(architecture, dim, seed):
    """Each word has a pretrained vector and two rows, one of them parallel like a subword's."""
    rng = np.random.default_rng(seed)

    def draw_weights(*shape):
        return rng.normal(0, 0.4, shape).astype(np.float32)

    bags = Ragged.from_rows([[]] + [[word, N_IDS + word % 3] for word in range(1, N_IDS)])
    weights = {
        "table": draw_weights(N_IDS + 3, dim),
        "filters": draw_weights(architecture.lag_starts[-1], dim),
        "filter_bias": draw_weights(architecture.total_filters),
        "output": draw_weights(architecture.n_outputs, architecture.n_features),
        "output_bias": draw_weights(architecture.n_outputs),
    }
    pretrained = PretrainedVectors.from_matrix(draw_weights(N_IDS, dim))
    embedding = Embedding(bags, True, pretrained, center=np.zeros(dim, np.float32), scale=1.0)
    return Network(architecture, "non-static", embedding, weights)


def make_backend(backend_class, network, *arguments):
    combiner = LogitCombiner(
        None, Calibration(), np.zeros(network.architecture.n_outputs, np.float32)
    )
    return backend_class(network, combiner, SubwordEncoder(), *arguments)


def compute_vectors(network, ids):
    words = SubwordEncoder().encode(Ragged.from_rows([ids]))
    bags = network.embedding.get_bags(words)
    return network.embedding.compute_vectors(words.ids, bags, network.weights["table"])[
        words.texts.values
    ]


def assert_close(actual, expected):
    scale = max(float(np.abs(expected).max()), 1)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * scale, rtol=0)


def run_step(backend_class, network, rows, seed=0, dropout=0, pool=SERIAL_POOL, device="cpu"):
    """Return the loss, the logits and every gradient. Odd seeds are multi-label."""
    rng, n_outputs = np.random.default_rng(seed), network.architecture.n_outputs
    targets = rng.integers(2, size=(len(rows), n_outputs), dtype=np.int8)
    targets, target_type = (
        (targets, TargetType.MULTILABEL) if seed % 2 else (targets[:, 0], TargetType.CLASS_INDICES)
    )
    weights = rng.random(len(rows), np.float32)
    groups = np.arange(len(rows), dtype=np.uint64)
    batch = Dataset(Ragged.from_rows(rows), targets, weights, groups, target_type, n_outputs)
    module = TextCNN(network, Dropout(dropout, dropout, rng)).to(device)
    backend = backend_class(
        module,
        None,
        SimpleNamespace(label_smoothing=0.1, logit_offsets=np.zeros(n_outputs, "f4")),
        pool,
    )
    results = [*backend.backpropagate(batch), *(p.grad.to_dense() for p in module.parameters())]
    return [result.cpu().numpy() for result in results]


@seeded
@given(batches, architectures, st.integers(2, 50), st.integers(0, 99), st.sampled_from([0, 0.3]))
@example([[]], Architecture((3, 1), 2, 2), 4, 0, 0)
@example([[], [3], [5, 5, 5, 5, 5, 5], []], Architecture((5, 2, 2), 9, 3), 4, 0, 0)
def test_backends_agree_on_outputs_and_gradients(rows, architecture, dim, seed, dropout):
    arguments = make_random_network(architecture, dim, seed), rows, seed, dropout
    for device in DEVICES:
        reference = run_step(TorchBackend, *arguments, device=device)
        for actual, expected in zip(run_step(NumbaBackend, *arguments), reference, strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("dim", [3, 16, 17, 50])
@pytest.mark.parametrize("n_threads", [2, 5])
def test_parallel_step_matches_reference(dim, n_threads, monkeypatch):
    monkeypatch.setattr("sk_textcnn.utils.parallel.MIN_PARALLEL_COST", 1)
    network = make_random_network(Architecture((3, 2), 37, 2), dim, seed=0)
    rows = [[3, 1, 4, 1, 5, 9, 2], [], [6, 11], [7, 8, 10], []]
    with ThreadPool(n_threads) as pool:
        parallel = run_step(NumbaBackend, network, rows, pool=pool)
    for actual, expected in zip(parallel, run_step(TorchBackend, network, rows), strict=True):
        assert_close(actual, expected)


@seeded
@given(batches, architectures, st.integers(1, 19), st.integers(0, 99))
def test_backends_agree_in_prediction(rows, architecture, dim, seed):
    network, texts = make_random_network(architecture, dim, seed), Ragged.from_rows(rows)
    actual = make_backend(NumbaInference, network)
    actual.grow_cache(seed % (3 * N_IDS), n_jobs=1)  # The cache then holds none, some or all words.
    for device in DEVICES:
        assert_close(
            actual.compute_logits(texts),
            make_backend(TorchInference, network, device, None).compute_logits(texts),
        )


@seeded
@given(st.integers(0, 14), st.integers(1, 20), st.integers(1, 140))
def test_matmul_matches_numpy(n_rows, depth, n_columns):
    left, right = (np.random.default_rng(n).random((n, depth), "f4") for n in (n_rows, n_columns))
    np.testing.assert_allclose(multiply_transposed(left, right), left @ right.T, rtol=1e-5)


@seeded
@given(st.lists(words, min_size=1, max_size=14), architectures, st.integers(0, 99))
def test_reference_matches_conv1d_with_max_pooling(row, architecture, seed):
    module = TextCNN(make_random_network(architecture, dim=5, seed=seed))
    unique_vectors, (positions,) = module.build_inputs(Ragged.from_rows([row]))
    vectors = unique_vectors[positions[0]]
    maps = [
        functional.conv1d(
            vectors.T, module.filters[architecture.get_filter_rows(group)].mT, padding=width - 1
        )
        for group, width in enumerate(architecture.filter_sizes)
    ]
    maxima = torch.cat([tensor.max(dim=1).values for tensor in maps]) + module.filter_bias
    results = []
    activate = TORCH_ACTIVATIONS[architecture.activation]
    for features in activate(maxima), module(*module.build_inputs(Ragged.from_rows([row])))[1][0]:
        gradients = torch.autograd.grad(features.sum(), [module.table, module.filters])
        results.append([features.detach(), *(tensor.to_dense() for tensor in gradients)])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual.numpy(), expected.numpy())


def test_embedding_gradient_matches_dense_lookup():
    model = make_random_network(Architecture((1,), 1, 2), dim=5, seed=0)
    ids, upstream = np.array([0, 1, 4, 7, 8], np.int32), torch.arange(25.0).view(5, 5)
    dense = torch.tensor(model.weights["table"], requires_grad=True)
    frozen = torch.tensor(model.embedding.pretrained.matrix[ids])
    expected = (frozen + dense[ids] + dense[N_IDS + ids % 3]) * torch.tensor(ids > 0)[:, None]
    expected.backward(upstream)

    rows, grad_rows = compute_table_gradient(
        model.embedding.bags.take(ids), upstream.numpy(), np.ones(15, np.uint32)
    )
    gradient = np.zeros(dense.shape)
    gradient[rows] = grad_rows

    assert_close(compute_vectors(model, ids), expected.detach().numpy())
    assert_close(gradient, dense.grad.numpy())


def test_backends_define_same_poolings_and_activations():
    assert (set(torch_backend.POOLINGS), set(TORCH_ACTIVATIONS)) == (
        set(POOLINGS),
        set(ACTIVATIONS),
    )


def pool_with_numpy(values, pooling):
    if pooling == "k-max":
        return [*values[np.sort(np.argsort(-values, kind="stable")[:2])], 0][:2]
    if pooling == "local-max":
        return [values[: (len(values) + 1) // 2].max(), values[len(values) // 2 :].max()]
    return {"max": [values.max()], "average": [values.mean()]}[pooling]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_matches_definition_with_padding(pooling):
    architecture = Architecture((3, 1), 2, 2, "tanh", pooling, pool_size=2)
    model, rows = make_random_network(architecture, dim=4, seed=1), [[3, 1, 4, 1, 5, 9, 2], [6], []]
    module = make_backend(TorchInference, model, "cpu", None)

    for row, features in zip(rows, module.compute_features(Ragged.from_rows(rows)), strict=True):
        expected = []
        for group, width in enumerate(architecture.filter_sizes):
            ids = np.array([0] * (width - 1) + row + [0] * width)
            vectors = compute_vectors(model, ids)
            windows = [vectors[t : t + width] for t in range(max(len(row) + width - 1, 1))]
            for index, slices in enumerate(architecture.get_filter_rows(group), group * 2):
                weight, bias = model.weights["filters"][slices], model.weights["filter_bias"][index]
                values = np.tanh([(window * weight).sum() + bias for window in windows])
                expected += pool_with_numpy(values, pooling)
        assert_close(features, np.array(expected))
