"""Checks of arguments, with errors that give what was expected and what was received."""

import math

from torch import Tensor

from lipspline.errors import InputError

MAX_MODEL_SIZE = 100  # of a word model; bounds the run time after a mistyped option


def check_count(name: str, value: object, minimum: int = 1, maximum: float = MAX_MODEL_SIZE) -> None:
    """Reject a `value` that is not an integer from `minimum` to `maximum`."""
    if not isinstance(value, int) or value < minimum:
        raise InputError(f"{name}: expected a whole number of at least {minimum}, got {value!r}")
    if value > maximum:
        raise InputError(f"{name}: at most {maximum}, got {value}")


def check_positive(name: str, value: object) -> None:
    """Reject a `value` that is not a finite number above 0."""
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name}: expected a number above 0, got {value!r}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Reject a `tensor` that is given and has another shape."""
    if tensor is not None and tensor.shape != shape:
        raise InputError(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
