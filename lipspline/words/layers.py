"""Spline layers for sequence models. They have no parameters, and return the dtype that they are given."""

from fractions import Fraction

import torch
from torch import Tensor, nn

from lipspline.checks import check_count, check_positive, check_shape
from lipspline.precision import disable_autocast
from lipspline.words.endpoints import normalise_time
from lipspline.words.sequences import check_features, make_sequences
from lipspline.words.statistics import compute_curve_statistics, solve_least_squares


class SplinePooling(nn.Module):
    """A sequence of any length to the `order + knots` B-spline coefficients of each of its features.

    Args:
        smoothing: the penalty on squared differences between coefficients, beside the frames' squared errors.
        endpoints: whether to trim the silence before and after the movement.

    >>> SplinePooling(order=4, knots=1)(torch.randn(2, 30, 512), torch.tensor([30, 11])).shape
    torch.Size([2, 5, 512])
    """

    def __init__(
        self, order: int = 4, knots: int = 1, smoothing: float = 0.01, endpoints: bool = False
    ) -> None:
        super().__init__()
        check_count("order", order)
        check_count("knots", knots, 0)
        check_positive("smoothing", smoothing)
        self.order, self.knots, self.smoothing, self.endpoints = order, knots, smoothing, endpoints

    def forward(
        self,
        features: Tensor,
        lengths: Tensor | None = None,
        *,
        times: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """(B, T, F) to (B, order + knots, F). The arguments are as for `WordClassifier.fit`."""
        with disable_autocast(features):
            clips = normalise_time(make_sequences(features, lengths, times, weights), self.endpoints)
            statistics, means = compute_curve_statistics(clips, self.order, self.knots)
            return (solve_least_squares(statistics, self.smoothing).mT + means[:, None]).to(features.dtype)


class SplineResampling(nn.Module):
    """Features at `input_rate` frames a second to `output_rate`, by the cubic spline through the frames.

    The spline is Catmull and Rom's, which is local, so the work is linear in the length. Frames lie at
    the centres of their intervals, and the curve is constant beyond a clip's first and last. A clip of n
    frames gives ceil(n × output_rate / input_rate). Nothing is filtered out when the rate goes down.

    >>> audio_rate, lengths = SplineResampling(25, 100)(torch.randn(2, 30, 512), torch.tensor([30, 11]))
    >>> audio_rate.shape, lengths.tolist()
    (torch.Size([2, 120, 512]), [120, 44])
    """

    def __init__(self, input_rate: float = 25.0, output_rate: float = 100.0) -> None:
        super().__init__()
        check_positive("input_rate", input_rate)
        check_positive("output_rate", output_rate)
        # Integers keep lengths exact, and positions accurate however long the clip.
        self.up, self.down = Fraction(output_rate / input_rate).limit_denominator(10**6).as_integer_ratio()

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B, T, F) and (B,) to (B, T', F), zero at the padding, and the new lengths (B,)."""
        check_features(features)
        clip_count, frame_count, feature_count = features.shape
        check_shape("lengths", lengths, (clip_count,))
        device = features.device
        dtype = torch.promote_types(features.dtype, torch.float32)
        if lengths is None:
            lengths = torch.full((clip_count,), frame_count, device=device)
        lengths = lengths.to(device).long().clamp(0, frame_count)
        frame_indices = torch.arange(self._compute_output_length(frame_count), device=device)
        position = (2 * frame_indices + 1) * self.down - self.up  # in input frames, times 2 × up
        last = (lengths[:, None] - 1).clamp_min(0)
        position = position.clamp_min(0).minimum(last * 2 * self.up)  # (B, T')
        before, t = position // (2 * self.up), (position % (2 * self.up)).to(dtype)[..., None] / (2 * self.up)

        # Padding never enters a sum: neighbours are clamped to the clip, and an empty clip is masked.
        taps = (t * ((2 - t) * t - 1), t * t * (3 * t - 5) + 2, t * ((4 - 3 * t) * t + 1), t * t * (t - 1))
        curve = features.new_zeros((), dtype=dtype)
        for step, tap in enumerate(taps, -1):
            neighbour = (before + step).clamp_min(0).minimum(last)
            curve = curve + tap / 2 * features.gather(1, neighbour[..., None].expand(-1, -1, feature_count))
        output_lengths = self._compute_output_length(lengths)
        valid_mask = frame_indices < output_lengths[:, None]
        return curve.where(valid_mask[..., None], 0).to(features.dtype), output_lengths

    def _compute_output_length[Length: (int, Tensor)](self, length: Length) -> Length:
        return (length * self.up + self.down - 1) // self.down
