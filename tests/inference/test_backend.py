"""The fused kernel for raw texts, against encoding followed by prediction from ids."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sk_textcnn.inference.backend import WORKSPACE_CAPACITY, WORKSPACE_TEXTS, NumbaInference
from sk_textcnn.text.scanner import get_text_lengths

PARTS = [
    *"ab1'.,… \n\x00ßİｔ각あ好吃店😀\u0301\u200d\ud800",
    *["the ", "soup ", "soups", "isn't", "加热时间", "x" * 40],
]
any_texts = st.lists(st.sampled_from(PARTS), max_size=20).map("".join) | st.text()


def assert_paths_agree(model, texts, n_tokens_before, max_length=None):
    encoder = replace(model.encoder, max_length=max_length)
    expected = model.numba_backend.compute_logits(encoder.encode(texts))
    backend = NumbaInference(model.network, model.combiner, model.subword_encoder)
    backend.grow_cache(n_tokens_before, 1)
    assert_allclose(
        backend.score_texts(encoder, texts, get_text_lengths(texts)), expected, atol=1e-4
    )
    assert_allclose(backend.score_text(encoder, texts[0]), expected[:1], atol=1e-4)


@pytest.fixture(scope="module")
def model(fitted):
    return fitted._result.model


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(any_texts, min_size=1, max_size=5),
    st.sampled_from([0, 50, 10**6]),
    st.sampled_from([None, 3]),
)
def test_fused_kernel_matches_on_any_text(model, batch, n_tokens_before, max_length):
    assert_paths_agree(model, batch, n_tokens_before, max_length)


@pytest.mark.parametrize(
    "size",
    [*(3 * WORKSPACE_CAPACITY // 4 + extra for extra in (-2, -1, 0)), 3 * WORKSPACE_CAPACITY],
)
@pytest.mark.parametrize(
    ("first", "count"), [(0x21, 15), (0x61, 26), (0x20000, 9999), (0x1F600, 60)]
)
def test_oov_tokens_that_fill_workspace(model, size, first, count):
    codes = np.random.default_rng(0).integers(first, first + count + count // 5, size)
    text = "".join(chr(code) if code < first + count else " " for code in codes)
    assert_paths_agree(model, [text, "the soup", text], 0)


def test_more_texts_than_workspace_capacity(model):
    assert_paths_agree(model, ["", "soup", ""] * WORKSPACE_TEXTS, 0)


def test_fused_kernel_resumes_after_new_code_points(model):
    texts = [f"the soup was good, the service slow {index}" for index in range(3000)]
    for index in (0, 700, 701, 2000):
        texts[index] += chr(0xF0000 + index)
    texts[2500] += "\u0600"  # Needs the reference implementation.
    backend, lengths = model.numba_backend, get_text_lengths(texts)
    actual = backend.score_texts(model.encoder, texts, lengths)
    assert_allclose(actual, backend.compute_logits(model.encoder.encode(texts)), atol=1e-4)
