"""Iterative solvers: a torch reference, and exact gradients for the kernel that fuses its iterations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lipspline.kernels import can_use_kernels, needs_gradient
from lipspline.kernels.checked import register_fast_path

Tensors = Sequence[Tensor]


class Solver:
    """A solver in torch ops, and the kernel that does the same. Call it outside autocast.

    Args:
        prepare: `(*inputs)` to the first state and the context that the others read.
        advance: `(iteration, state, *context)` to the next state.
        finish: `(state, *context)` to the outputs.
        resume: `(outputs, *context)` to the state that they came from.
        kernel: `(iteration_count, *inputs)` to the outputs.
        batched: how many of the first inputs share their leading dimension.
    """

    def __init__(
        self,
        name: str,
        prepare: Callable[..., tuple[Tensors, Tensors]],
        advance: Callable[..., Tensors],
        finish: Callable[..., Tensors],
        resume: Callable[..., Tensors],
        kernel: Callable[..., Tensors],
        batched: int,
    ) -> None:
        self.prepare, self.advance, self.finish, self.resume = prepare, advance, finish, resume

        def run_reference(rows: list[Tensor], shared: list[Tensor], iteration_count: int) -> list[Tensor]:
            return list(self.run_unrolled(iteration_count, *rows, *shared))

        def run_fast(rows: list[Tensor], shared: list[Tensor], iteration_count: int) -> list[Tensor]:
            return list(kernel(iteration_count, *rows, *shared))

        self._operator = register_fast_path(name, run_reference, run_fast)
        self._batched = batched

    def __call__(self, iteration_count: int, *inputs: Tensor) -> Tensors:
        if not can_use_kernels(inputs[0]):
            return self.run_unrolled(iteration_count, *inputs)
        if not needs_gradient(*inputs):
            return self.run_fused(iteration_count, *inputs)
        if torch.compiler.is_compiling():  # the compiler cannot trace a backward pass that calls autograd
            return self.run_unrolled(iteration_count, *inputs)
        return _Recomputed.apply(self, iteration_count, *inputs)

    def run_unrolled(self, iteration_count: int, *inputs: Tensor) -> Tensors:
        state, context = self.prepare(*inputs)
        for index in range(iteration_count):
            state = self.advance(index, state, *context)
        return self.finish(state, *context)

    def run_fused(self, iteration_count: int, *inputs: Tensor) -> Tensors:
        detached = [tensor.detach() for tensor in inputs]
        return self._operator(detached[: self._batched], detached[self._batched :], iteration_count)


class _Recomputed(torch.autograd.Function):
    """Runs the kernel, and keeps nothing but its inputs.

    The backward pass differentiates the reference one iteration at a time, last to first, and has the kernel
    recompute the state that each iteration began with. So every gradient is that of the unrolled reference,
    in the memory of one iteration.
    """

    @staticmethod
    def forward(ctx: Any, solver: Solver, iteration_count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.solver, ctx.iteration_count = solver, iteration_count
        ctx.save_for_backward(*inputs)
        return tuple(solver.run_fused(iteration_count, *inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        solver, inputs = ctx.solver, ctx.saved_tensors
        with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            leaves = list(map(_make_leaf, inputs, ctx.needs_input_grad[2:]))
            first, context = solver.prepare(*leaves)
            context_leaves = [_make_leaf(value, value.requires_grad) for value in context]

            def compute_state_after(iteration_count: int) -> list[Tensor]:
                return [
                    _make_leaf(tensor)
                    for tensor in solver.resume(solver.run_fused(iteration_count, *inputs), *context_leaves)
                ]

            state = compute_state_after(ctx.iteration_count)
            _backpropagate(solver.finish(state, *context_leaves), output_grads)
            for index in reversed(range(ctx.iteration_count)):
                next_state = state
                state = compute_state_after(index)
                _backpropagate(
                    solver.advance(index, state, *context_leaves), [tensor.grad for tensor in next_state]
                )
            _backpropagate([*first, *context], [tensor.grad for tensor in (*state, *context_leaves)])
        return None, None, *(leaf.grad for leaf in leaves)


def _make_leaf(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _backpropagate(values: Tensors, grads: Sequence[Tensor | None]) -> None:
    pairs = zip(values, grads, strict=True)
    if pairs_with_gradient := [
        (value, grad) for value, grad in pairs if value.requires_grad and grad is not None
    ]:
        torch.autograd.backward(
            [value for value, _ in pairs_with_gradient], [grad for _, grad in pairs_with_gradient]
        )
