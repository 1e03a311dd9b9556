"""A Lightning `Trainer` that leaves the host program as it was. Importing this module takes seconds."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import LambdaCallback

_LOGGER_NAMES = ("lightning", "lightning.fabric", "lightning.pytorch")
_MODIFIED_VARIABLES = ("CUDA_DEVICE_ORDER", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "WORLD_SIZE")


class HostedCUDAAccelerator(CUDAAccelerator):
    """Lightning's accelerator without two side effects on the host program.

    Lightning reads the legacy matmul precision, which raises once `fp32_precision` has been set, and frees
    cuBLAS's workspaces, which the host's CUDA graphs may still use.
    """

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


@contextmanager
def isolate_lightning() -> Iterator[None]:
    """Silence Lightning's banners and tips, and undo its changes to the environment and the thread count."""
    log_levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
    variables = {name: os.environ[name] for name in _MODIFIED_VARIABLES if name in os.environ}
    thread_count = torch.get_num_threads()
    try:
        for logger in log_levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for logger, level in log_levels.items():
            logger.setLevel(level)
        for name in _MODIFIED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)
        torch.set_num_threads(thread_count)


@contextmanager
def open_trainer(device: torch.device, **options: Any) -> Iterator[Trainer]:
    """Yield a `Trainer` on `device`, inside `isolate_lightning`. `options` are the Trainer's arguments.

    By default it uses that one device, whatever launched the process; `devices` and `plugins` override that.
    Ctrl-C raises `KeyboardInterrupt` and SIGTERM keeps its handler. A plain Trainer defers SIGTERM, exits
    with status 0, and ignores Ctrl-C from then on.
    """
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore_handlers(*_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    is_cuda = device.type == "cuda"
    defaults: dict[str, Any] = {
        "accelerator": HostedCUDAAccelerator() if is_cuda else "cpu",
        "devices": [device.index] if is_cuda else 1,
        "plugins": [LightningEnvironment()],
    }
    callback = LambdaCallback(on_test_start=restore_handlers, on_train_start=restore_handlers)
    options["callbacks"] = [*options.get("callbacks", ()), callback]
    with isolate_lightning(), torch.cuda.device(device.index if is_cuda else -1):
        try:
            yield Trainer(**defaults | options)
        except SystemExit as error:
            restore_handlers()
            raise (error.__context__ or error) from None
