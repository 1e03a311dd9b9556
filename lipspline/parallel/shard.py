"""One rank's part of a job that is distributed over devices."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from lipspline.conventions import Progress
from lipspline.errors import InputError


class DeviceError(InputError):
    """The requested devices are unavailable. The data are not at fault."""


@dataclass(frozen=True)
class Shard:
    """Process `rank` of `size`. `progress` takes this rank's counts."""

    rank: int
    size: int
    device: torch.device
    progress: Progress

    def get_slice(self, item_count: int) -> slice:
        """Select this rank's consecutive items, possibly none. The ranks' slices partition the items."""
        start = -(-item_count * self.rank // self.size)
        stop = -(-item_count * (self.rank + 1) // self.size)
        return slice(start, stop)

    def run[Result](self, function: Callable[["Shard"], Result]) -> Result:
        """Call `function(self)` with this rank's device as the current one."""
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            return function(self)
