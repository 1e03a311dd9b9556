"""Running means over a frame's neighbours: the only dependence of its features on other frames."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import DEFAULT_FPS

MAX_LOOK_AHEAD = 0.25  # seconds: the maximum total look-ahead of any chain of running means
MAX_FRAMES_BACK, MAX_FRAMES_AHEAD = 32, 8  # limits of a window at any frame rate
FILTER_STATE_SIZE = 40  # values a frame, for all the running means of one recipe
_FALLBACK_WEIGHT = 1e-8  # of a frame's own value, which is the result if all neighbours have weight 0


class Window(NamedTuple):
    """Seconds before and after a frame at which a neighbour's weight reaches zero."""

    back: float
    ahead: float = 0.0


class Timeline:
    """The times of T frames among N, and the running means' inputs at the other frames.

    When a recording is processed in chunks, each chunk takes the filter state of the preceding frames as its
    `left_context`. The same sums are then computed in the same order as for the whole recording.

    Args:
        times: `(B, N)` seconds, ascending. Recordings may follow one another, more than a window apart.
        frame_indices: `(T,)` the frames that are being measured.
        left_context: `(B, N, FILTER_STATE_SIZE)`, read at the other frames; None if there are no others.
    """

    def __init__(self, times: Tensor, frame_indices: Tensor, left_context: Tensor | None = None) -> None:
        self.frame_indices, self.left_context = frame_indices, left_context
        offsets = torch.arange(-MAX_FRAMES_BACK, MAX_FRAMES_AHEAD + 1, device=frame_indices.device)
        neighbours = frame_indices[:, None] + offsets
        self._neighbours = neighbours.clamp(0, times.shape[1] - 1)  # (T, W)
        lags = times[:, self._neighbours] - times[:, frame_indices, None]  # (B, T, W)
        self._lags = lags.where(neighbours == self._neighbours, torch.inf)
        self._inputs: list[Tensor] = []

    @classmethod
    def regular(cls, like: Tensor) -> Self:
        """For whole clips `like` `(B, T, ...)`, at the default frame rate."""
        frame_indices = torch.arange(like.shape[1], device=like.device)
        times = frame_indices[None].to(torch.promote_types(like.dtype, torch.float32)) / DEFAULT_FPS
        return cls(times, frame_indices)

    def mean(self, values: Tensor, weights: Tensor, window: Window) -> Tensor:
        """The mean `(B, T, K)` of `values` `(B, T, K)` around each frame, by their `weights` `(B, T)`."""
        weighted = torch.cat([values * weights[..., None], weights[..., None]], -1)
        column = sum([inputs.shape[-1] for inputs in self._inputs])
        self._inputs.append(weighted)
        if self.left_context is not None:
            context = self.left_context.narrow(2, column, weighted.shape[-1]).to(weighted)
            weighted = context.index_copy(1, self.frame_indices, weighted)
        span = slice(None if window.ahead else MAX_FRAMES_BACK + 1)
        lags = self._lags[..., span].to(values)
        distance = (lags / -window.back).maximum(lags / (window.ahead or window.back))
        taps = (1 - distance.square()).clamp_min(0)[..., None]
        # Frames outside the window may be another recording's, whose NaN must not spread.
        sums = (weighted[:, self._neighbours[:, span]].where(taps > 0, 0) * taps).sum(2)
        return torch.add(sums[..., :-1], values, alpha=_FALLBACK_WEIGHT) / (sums[..., -1:] + _FALLBACK_WEIGHT)

    def get_filter_state(self) -> Tensor:
        """Return the inputs `(B, T, FILTER_STATE_SIZE)` of the means so far, for the next chunk."""
        inputs = torch.cat(self._inputs, -1)
        assert inputs.shape[-1] <= FILTER_STATE_SIZE
        return F.pad(inputs, (0, FILTER_STATE_SIZE - inputs.shape[-1]))
