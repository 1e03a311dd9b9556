"""Modules whose constructors load weights, inside models that are built on the meta device or reinitialised.

transformers does both: `post_init` draws random weights for every layer, and `from_pretrained` builds on the
meta device, then replaces each tensor with a trainable one from the checkpoint, or with uninitialised memory.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_INITIALISED_FLAG = "_is_hf_initialized"  # set by transformers on the modules and tensors that it has filled


class PretrainedModule(nn.Module):
    """Keeps the constructor's values in every tensor that no checkpoint supplies, and `requires_grad`."""

    # If built on the meta device: each tensor's placeholder and initial value, until a checkpoint is loaded.
    _deferred_tensors: dict[str, tuple[Tensor, Tensor]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__init__ = _wrap_constructor(cls.__init__)  # type: ignore[method-assign]

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers reads this after loading a checkpoint, where it would initialise the module."""
        self._restore_tensors(lambda _, tensor: getattr(tensor, _INITIALISED_FLAG, False))
        return True

    def _restore_tensors(self, is_loaded: Callable[[str, Tensor], bool]) -> None:
        if not self._deferred_tensors or (device := next(self.parameters()).device).type == "meta":
            return
        tensors = _get_tensors(self)
        for name, (placeholder, initial_value) in self._deferred_tensors.items():
            tensor = tensors[name].requires_grad_(placeholder.requires_grad)
            if not is_loaded(name, tensor) and not initial_value.is_meta:
                owner_name, _, attribute = name.rpartition(".")
                value = initial_value.to(device if tensor.is_meta else tensor.device, tensor.dtype)
                value = (
                    nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                )
                setattr(self.get_submodule(owner_name), attribute, value)
        self._deferred_tensors = {}


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _restore_unsaved_buffers(module: Any, _: Any) -> None:
    saved_names = module.state_dict().keys()
    module._restore_tensors(lambda name, _: name in saved_names)


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(self: PretrainedModule, *arguments: Any, **options: Any) -> None:
        device = torch.get_default_device()
        if device.type == "meta":  # moving to meta would erase the modules that the caller passed
            arguments, options = deepcopy((arguments, options))
        with torch.device("cpu"):
            constructor(self, *arguments, **options)
        for module in self.modules():
            vars(module)[_INITIALISED_FLAG] = True
        values, self._deferred_tensors = _get_tensors(self), {}
        if device.type != "cpu":
            self.to(device)
        if device.type == "meta":
            placeholders = _get_tensors(self)
            self._deferred_tensors = {name: (placeholders[name], values[name].detach()) for name in values}
            self.register_load_state_dict_post_hook(_restore_unsaved_buffers)

    return construct
