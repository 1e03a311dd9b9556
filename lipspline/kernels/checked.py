"""Fast paths that are compared with their reference implementations on first use, and dropped on failure."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

TOLERANCE = 5e-3  # of `compute_relative_error`; float16 rounds by a tenth of that
_MIN_CHANNEL_SCALE = 0.05  # a channel near zero is compared on this scale
_CHECKED_ROW_COUNT = 16  # the reference may need far more memory than the fast path
_COMPILATION_NOTICE_SECONDS = 3.0  # a kernel from Triton's cache loads sooner
_LIBRARY = torch.library.Library("lipspline", "DEF")
_LOGGER = logging.getLogger("lipspline")
_checked_variants: set[tuple[Any, ...]] = set()
_failed_paths: set[tuple[str, torch.device]] = set()
_reported_causes: set[str] = set()

type Operator = Callable[..., list[Tensor]]


class CheckResult(NamedTuple):
    error: float  # the largest `compute_relative_error` of any check so far
    failure: str | None = None  # why the reference runs instead


class MismatchError(RuntimeError):
    """A fast path's result differs from its reference's."""


check_results: dict[str, CheckResult] = {}  # by name, for the kernels and graphs that have been used


def reset_checks() -> None:
    """Check every kernel again at its next use, even one that has failed."""
    for record in (_checked_variants, _failed_paths, _reported_causes, check_results):
        record.clear()


def compute_relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Compute the largest RMS error of any channel (last dimension), relative to that channel's RMS."""
    errors = []
    for actual_values, expected_values in zip(actual, expected, strict=True):
        finite_mask = expected_values.isfinite()
        reference = torch.atleast_2d(expected_values.double().where(finite_mask, 0)).flatten(0, -2)
        difference = actual_values.double().where(finite_mask, 0).reshape_as(reference) - reference
        scale = reference.square().mean(0).sqrt() + _MIN_CHANNEL_SCALE
        if (
            actual_values.dtype == torch.float16
        ):  # rounded inputs leave an error on the scale of the whole layer
            scale = scale + reference.square().mean().sqrt()
        errors.append(difference.square().mean(0).sqrt() / scale)
    return float(torch.cat(errors).nan_to_num(torch.inf).max())


def require_agreement(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    error = compute_relative_error(actual, expected)
    previous = check_results.get(name, CheckResult(0.0))
    check_results[name] = previous._replace(error=max(error, previous.error))
    if error > TOLERANCE:
        raise MismatchError(f"a channel differs from the reference by {error:.1%}")


def report_fallback(name: str, error: Exception) -> None:
    lines = (str(error).strip() or type(error).__name__).splitlines()
    cause = lines[0] if lines[0].startswith("CUDA") else lines[-1]  # CUDA ends with advice; compilers do not
    check_results[name] = check_results.get(name, CheckResult(0.0))._replace(failure=cause)
    if cause not in _reported_causes:  # a missing compiler stops every kernel, and needs one line
        _reported_causes.add(cause)
        _LOGGER.warning("lipspline: the fast path of %s failed, so plain torch ops run: %.200s", name, cause)


@cache
def _log_compilation() -> None:
    """Explain the delay once: on a terminal as a warning, and otherwise only to a configured logger."""
    level = logging.WARNING if sys.stderr and sys.stderr.isatty() else logging.INFO
    _LOGGER.log(level, "lipspline: compiling GPU kernels, which are then cached on disk")


@contextmanager
def _announce_compilation() -> Iterator[None]:
    timer = threading.Timer(_COMPILATION_NOTICE_SECONDS, _log_compilation)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def register_fast_path(
    name: str, reference: Operator, fast: Operator, dtype: torch.dtype | None = None
) -> Operator:
    """Define the operator `torch.ops.lipspline.NAME`, which runs `fast` as long as that matches `reference`.

    Both take the same annotated arguments: a list of tensors that share their leading dimension, a list of
    other tensors, and then numbers. Neither is differentiated. As an operator, the call stays whole under
    `torch.compile`. Its outputs have `dtype`, if that is given.
    """

    def run_reference(*arguments: Any) -> list[Tensor]:
        outputs = reference(*arguments)
        return [x.to(dtype or x.dtype, copy=True, memory_format=torch.contiguous_format) for x in outputs]

    def run_operator(batched: list[Tensor], shared: list[Tensor], *numbers: float) -> list[Tensor]:
        first = batched[0]
        # Everything that may select another build of the kernel
        shapes = (len(batched), first.shape[1:][-1:], *(tensor.shape for tensor in shared))
        variant = (name, first.device, first.dtype, numbers, shapes)
        is_checked = variant in _checked_variants
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False), torch.cuda.device_of(first):
            # A check synchronises, which a graph capture cannot.
            must_defer = not is_checked and first.is_cuda and torch.cuda.is_current_stream_capturing()
            if must_defer or (name, first.device) in _failed_paths:
                return run_reference(batched, shared, *numbers)
            sample = [tensor[:_CHECKED_ROW_COUNT] for tensor in batched if not is_checked]
            expected = [] if is_checked else reference(sample, shared, *numbers)
            try:
                if not is_checked:
                    with _announce_compilation():
                        require_agreement(name, fast(sample, shared, *numbers), expected)
                    _checked_variants.add(variant)
                return [output.contiguous() for output in fast(batched, shared, *numbers)]
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers raise errors of many types
                outputs = run_reference(batched, shared, *numbers)  # raises if the arguments are at fault
                _failed_paths.add((name, first.device))
                report_fallback(name, error)
                return outputs

    _LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=()))
    _LIBRARY.impl(name, run_operator, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lipspline::{name}", run_reference, lib=_LIBRARY)
    return getattr(torch.ops.lipspline, name).default
