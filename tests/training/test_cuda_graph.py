"""The step that CUDA graphs record, run eagerly on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sk_textcnn import Tokenizer
from sk_textcnn.training import cuda_graph, net


@pytest.mark.parametrize(
    ("params", "label_sets"),
    [
        ({"variant": "rand", "max_norm": 0.2, "class_weight": {"food": 3}}, False),
        ({"variant": "static", "optimizer": "adadelta"}, False),
        ({"variant": "multichannel", "pooling": "k-max"}, True),
    ],
)
def test_padded_backend_trains_the_same_model(
    make_cnn, texts, labels, vectors, monkeypatch, params, label_sets
):
    texts = ["", " ".join(texts[:4]), " ".join(texts[:40]), *texts[3:]]
    y = np.array(labels)[:, None] == ["food", "sport"] if label_sets else labels
    noiseless = {"dropout": 0, "embedding_dropout": 0, "learning_rate": "auto", "max_epochs": 2}
    tokenizer = Tokenizer(vectors=dict(list(vectors.items())[:800]))
    model = make_cnn(tokenizer=tokenizer, engine="torch", batch_size=30, **noiseless, **params)
    expected = model.fit(texts, y).predict_proba(texts), model.history_[:, "train_loss"]

    sizes = []

    class Counted(cuda_graph.PaddedBackend):
        def launch(self, step, packed, shapes):
            sizes.append(shapes)
            super().launch(step, packed, shapes)

    monkeypatch.setitem(net.BACKENDS, "torch", Counted)
    monkeypatch.setattr(cuda_graph, "MAX_PADDED_POSITIONS", 30 * 128)  # The longest is too long.
    assert_allclose(model.fit(texts, y).predict_proba(texts), expected[0], atol=1e-4)
    assert_allclose(model.history_[:, "train_loss"], expected[1], rtol=1e-4)
    assert 1 < len(set(sizes)) < len(sizes) / 4
