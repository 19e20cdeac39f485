"""Adam and Adadelta that update only the rows with a gradient."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sk_textcnn.kernels import training as kernels
from sk_textcnn.kernels.simd import allocate_aligned
from sk_textcnn.training.incremental import OptimizerState
from sk_textcnn.utils.parallel import SERIAL_POOL, ThreadPool

COST_PER_WEIGHT = 4  # In the units of ``ThreadPool.parallel_for``.

_BETA1, _BETA2, _RHO = map(float, (kernels.BETA1, kernels.BETA2, kernels.RHO))


class Gradient(NamedTuple):
    """One parameter's gradient."""

    rows: np.ndarray | None  # int32 indices, or None for a dense gradient.
    values: np.ndarray  # float32, with one row for each index.


class SparseOptimizer(torch.optim.Optimizer):
    """Adadelta equals the dense algorithm. Adam skips the other rows, like ``SparseAdam``."""

    def __init__(
        self, params: Iterable[Any], lr: float, algorithm: str, pool: ThreadPool = SERIAL_POOL
    ) -> None:
        # OneCycleLR and CyclicLR look for "betas", and set the first.
        betas = {"betas": (_BETA1, _BETA2)} if algorithm == "adam" else {}
        super().__init__(params, {"lr": lr, "rule": algorithm, "n_steps": 0, **betas})
        self.pool = pool
        self.scale_learning_rate(np.ones(0), repeat(1))

    def scale_learning_rate(self, by_step: np.ndarray, by_row: Iterable[Any]) -> None:
        """Multiply ``lr`` by one factor for each of the next steps, and by one for each row."""
        self._step_scales = iter(by_step.tolist())
        self._row_scales = {}
        for parameter, scales in zip(self._parameters, by_row, strict=False):
            ones = parameter.new_ones(len(_view_as_matrix(parameter)))
            self._row_scales[parameter] = ones * ones.new_tensor(scales)

    def get_state(self) -> OptimizerState:
        return _convert_state(self.param_groups[0], self.state)

    def set_state(self, state: OptimizerState | None) -> None:
        """Resume a run of the same algorithm. Rows added since then start from zero."""
        (group,) = self.param_groups
        if state is None or state.algorithm != group["rule"]:
            return
        group["n_steps"] = state.n_steps
        for parameter, arrays in zip(self._parameters, state.arrays, strict=True):
            for name, array in arrays.items():
                values = torch.from_numpy(np.require(array, requirements="W"))
                self._get_parameter_state(parameter)[name][: len(array)] = values

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (group,), (saved_group,) = self.param_groups, state_dict["param_groups"]
        self.set_state(_convert_state(saved_group, state_dict["state"]))
        if saved_group["rule"] == group["rule"]:  # Adam would diverge at Adadelta's rate.
            group["lr"] = saved_group["lr"]

    # torch's versions of the next two import its compiler, which adds a second to the first fit.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append({**self.defaults, **param_group})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        if self._parameters[0].is_cpu:
            self.apply_with_numba([_convert_gradient(each.grad) for each in self._parameters])
        else:
            self.apply_with_torch(*self.advance_step())
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # Prevents torch's slow profiler hook.

    def advance_step(self) -> tuple[int, float]:
        """Return the next step's number and its learning rate, with Adam's bias correction."""
        (group,) = self.param_groups
        group["n_steps"] += 1
        step, learning_rate = group["n_steps"], group["lr"] * next(self._step_scales, 1.0)
        if group["rule"] == "adam":
            learning_rate *= (1 - _BETA2**step) ** 0.5 / (1 - group["betas"][0] ** step)
        return step, learning_rate

    def apply_with_numba(self, gradients: Sequence[Gradient | None]) -> None:
        step, learning_rate = self.advance_step()
        use_adam = self._momentum is not None
        scalars = step, np.float32(learning_rate), np.float32(self._momentum or 0)
        calls, n_weights = [], 0
        for gradient, (*state, all_rows) in zip(gradients, self._kernel_arrays, strict=True):
            if gradient:
                rows = all_rows if gradient.rows is None else gradient.rows
                values = gradient.values.reshape(-1, state[0].shape[1])
                calls.append((use_adam, *state, rows, values, *scalars))
                n_weights += values.size
        self.pool.parallel_for(COST_PER_WEIGHT * n_weights, _update_parameters, calls)

    def apply_with_torch(self, step: int | Tensor, learning_rate: float | Tensor) -> None:
        """Apply each parameter's ``grad``. The reference implementation of the kernel."""
        for parameter in self._parameters:
            if (gradient := parameter.grad) is None:
                continue
            rows = gradient._indices()[0] if gradient.is_sparse else slice(None)
            values = gradient._values() if gradient.is_sparse else gradient
            averages, last_steps = self._get_parameter_state(parameter).values()
            moments = averages[rows].unbind(1)
            if self._momentum is not None:
                update, *new_moments = kernels.compute_adam_step(values, *moments, self._momentum)
            else:
                skipped_decay = _RHO ** (step - 1 - last_steps[rows][:, None])
                last_steps[rows] = step
                update, *new_moments = kernels.compute_adadelta_step(
                    values, *moments, skipped_decay
                )
            averages[rows] = torch.stack(new_moments, dim=1)
            row_rates = learning_rate * self._row_scales[parameter][rows][:, None]
            _view_as_matrix(parameter)[rows] -= row_rates * update

    @property
    def _parameters(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    @property
    def _momentum(self) -> float | None:
        return self.param_groups[0].get("betas", [None])[0]  # None for Adadelta.

    @cached_property
    def _kernel_arrays(self) -> list[tuple[np.ndarray, ...]]:
        """For each parameter: the arrays that ``update_rows`` takes, then all row indices."""
        arrays = []
        for parameter in self._parameters:
            weights = _view_as_matrix(parameter)
            averages, last_steps = self._get_parameter_state(parameter).values()
            tensors = weights, averages.flatten(1), last_steps, self._row_scales[parameter]
            all_rows = np.arange(len(weights), dtype=np.int32)
            arrays.append((*(tensor.numpy() for tensor in tensors), all_rows))
        return arrays

    def _get_parameter_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if not self.state[parameter]:
            n_rows, width = _view_as_matrix(parameter).shape
            # NumPy requests huge pages, which make random row access much faster.
            averages = torch.from_numpy(allocate_aligned(n_rows, 2 * width)).zero_()
            self.state[parameter] = {
                "averages": averages.view(n_rows, 2, width).to(parameter.device),
                "last_steps": torch.zeros(n_rows, dtype=torch.int64, device=parameter.device),
            }
        return self.state[parameter]


def _convert_state(group: dict[str, Any], state: Mapping[Any, dict[str, Tensor]]) -> OptimizerState:
    states = [state.get(parameter, {}) for parameter in group["params"]]
    arrays = [{name: value.cpu().numpy() for name, value in each.items()} for each in states]
    return OptimizerState(group["rule"], group["n_steps"], arrays)


def _convert_gradient(gradient: Tensor | None) -> Gradient | None:
    if gradient is None:
        return None
    if not gradient.is_sparse:
        return Gradient(None, gradient.contiguous().numpy())
    return Gradient(gradient._indices()[0].int().numpy(), gradient._values().contiguous().numpy())


def _view_as_matrix(parameter: Tensor) -> Tensor:
    return parameter.detach().view(-1, parameter.shape[-1])


def _update_parameters(calls: list[tuple[Any, ...]], part: int, n_parts: int) -> None:
    for arguments in calls:
        kernels.update_rows(*arguments, part, n_parts)
