from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sk_textcnn.training import trainer
from sk_textcnn.training.optimizers import SparseOptimizer


class TorchOptimizer(SparseOptimizer):
    def step(self):
        self.apply_with_torch(*self.advance_step())


def run(make_optimizer, sparse, row_fraction):
    rng = np.random.default_rng(0)
    weight = torch.nn.Parameter(torch.tensor(rng.normal(size=(9, 21)), dtype=torch.float32))
    optimizer = make_optimizer([weight])
    for _ in range(40):
        gradient = rng.normal(size=(9, 21)) * (rng.random((9, 1)) < row_fraction)
        gradient = torch.tensor(gradient, dtype=torch.float32)
        weight.grad = gradient.to_sparse(1) if sparse else gradient
        optimizer.step()
    return weight.detach().numpy()


@pytest.mark.parametrize("kind", [SparseOptimizer, TorchOptimizer])
@pytest.mark.parametrize(
    ("rule", "lr", "sparse", "reference", "reference_sparse"),
    [
        ("adam", 0.01, False, torch.optim.SparseAdam, True),
        ("adam", 0.01, True, torch.optim.SparseAdam, True),
        ("adadelta", 1.0, False, partial(torch.optim.Adadelta, rho=0.95), False),
        ("adadelta", 1.0, True, partial(torch.optim.Adadelta, rho=0.95), False),
    ],
)
def test_updates_match_torch(rule, lr, sparse, reference, reference_sparse, kind):
    share = 0.3 if sparse else 1
    ours = run(lambda p: kind(p, lr, rule), sparse, share)
    eps = {"adam": 1e-5, "adadelta": 1e-6}[rule]
    expected = run(lambda p: reference(p, lr=lr, eps=eps), reference_sparse, share)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_linear_schedule_warms_up_then_decays_without_a_zero_step():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, positions = SparseOptimizer([weight], 1.0, "adam"), [0.0]
    config = SimpleNamespace(batch_size=1, is_partial_fit=False, schedule="linear")
    optimizer.scale_learning_rate(trainer._schedule_learning_rate([range(99)], config, 0), [1])
    for _ in range(99):
        weight.grad = torch.ones(1)  # Under a constant gradient Adam's step is its rate.
        optimizer.step()
        positions.append(weight.item())
    rates = -np.diff(positions)
    np.testing.assert_allclose(rates[[0, 9, 54, 98]], [0.1, 1, 0.5, 1 / 90], atol=1e-3)
