"""All iterations of the region fit in one kernel; `lipspline.vision.region_fit` is its reference.

One warp takes one map. The contour is linear in the search parameters, so each side's two ends come from two
copies of the model, one of them turned by a point, and no lane needs its neighbour's values.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lipspline.kernels.sampling import sample_bilinear

NUM_WARPS = 1


@triton.jit
def _load_model_axis(mean, moves, point, parameter, valid_mask, PARAMETERS: tl.constexpr, RING: tl.constexpr):
    """One coordinate of the mean `(16,)` and of the moves `(slots, 16)` at `point`, and 0 where none is."""
    in_model = (parameter < PARAMETERS)[:, None] & valid_mask[None, :]
    offsets = 2 * (parameter[:, None] * RING + point[None, :])
    return tl.load(mean + 2 * point, valid_mask, 0.0), tl.load(moves + offsets, in_model, 0.0)


@triton.jit
def _displace_axis(mean, moves, parameters):
    return mean + tl.sum(moves * parameters[:, None], 0)


@triton.jit(do_not_specialize=["height", "width", "iteration_count"])
def shape_fit_kernel(
    maps, starts, poses, confidences, mean, moves, settings, fitted, points, height, width, iteration_count,
    PARAMETERS: tl.constexpr, SLOTS: tl.constexpr, RING: tl.constexpr,
    LIMIT: tl.constexpr, SIDE_SAMPLES: tl.constexpr, ODDS_EPSILON: tl.constexpr, STEP_DECAY: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0).to(tl.int64)
    plane, pose = maps + frame * height * width, poses + frame * 4
    centre_x, centre_y, cos, sin = tl.load(pose), tl.load(pose + 1), tl.load(pose + 2), tl.load(pose + 3)
    confidence, step, prior_weight = tl.load(confidences + frame), tl.load(settings), tl.load(settings + 1)

    point, parameter = tl.arange(0, 16), tl.arange(0, SLOTS)
    valid_mask, used, following = point < RING, parameter < PARAMETERS, (point + 1) % RING
    mean_x, moves_x = _load_model_axis(mean, moves, point, parameter, valid_mask, PARAMETERS, RING)
    mean_y, moves_y = _load_model_axis(mean + 1, moves + 1, point, parameter, valid_mask, PARAMETERS, RING)
    next_mean_x, next_moves_x = _load_model_axis(
        mean, moves, following, parameter, valid_mask, PARAMETERS, RING
    )
    next_mean_y, next_moves_y = _load_model_axis(
        mean + 1, moves + 1, following, parameter, valid_mask, PARAMETERS, RING
    )
    variances = tl.where(used, tl.sum(moves_x * moves_x + moves_y * moves_y, 1), 1.0)
    along = ((tl.arange(0, SIDE_SAMPLES) + 0.5) / SIDE_SAMPLES)[:, None]

    start = tl.load(starts + frame * PARAMETERS + parameter, used, 0.0)
    parameters = start
    index = 0
    while index < iteration_count:
        x, y = _displace_axis(mean_x, moves_x, parameters), _displace_axis(mean_y, moves_y, parameters)
        side_x = _displace_axis(next_mean_x, next_moves_x, parameters) - x
        side_y = _displace_axis(next_mean_y, next_moves_y, parameters) - y
        at_x, at_y = x[None, :] + along * side_x[None, :], y[None, :] + along * side_y[None, :]
        membership = sample_bilinear(
            plane, centre_x + cos * at_x - sin * at_y, centre_y + sin * at_x + cos * at_y, height, width
        )
        membership = tl.minimum(tl.maximum(membership, 0.0), 1.0)
        log_odds = tl.log((membership + ODDS_EPSILON) / (1 + ODDS_EPSILON - membership)) / SIDE_SAMPLES
        on_first, on_second = tl.sum(log_odds * (1 - along), 0)[None, :], tl.sum(log_odds * along, 0)[None, :]
        push_x = side_y[None, :] * (moves_x * on_first + next_moves_x * on_second)
        push_y = side_x[None, :] * (moves_y * on_first + next_moves_y * on_second)
        rates = step / (1 + STEP_DECAY * index) / variances
        parameters = (
            parameters + rates * (confidence * tl.sum(push_x - push_y, 1) + prior_weight * start)
        ) / (1 + rates * prior_weight)
        parameters = tl.minimum(tl.maximum(parameters, -LIMIT), LIMIT)
        index += 1

    tl.store(fitted + frame * PARAMETERS + parameter, parameters, used)
    last_x, last_y = _displace_axis(mean_x, moves_x, parameters), _displace_axis(mean_y, moves_y, parameters)
    contour = points + 2 * (frame * RING + point)
    tl.store(contour, centre_x + cos * last_x - sin * last_y, valid_mask)
    tl.store(contour + 1, centre_y + sin * last_x + cos * last_y, valid_mask)


def fit_shapes(
    iteration_count: int, inputs: Sequence[Tensor], constants: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Fit to float32 maps. Returns the search parameters `(N, 4 + K)` and their contours `(N, P, 2)`."""
    maps, starts, _, _, mean, _, _ = inputs
    (frames, height, width), count = maps.shape, starts.shape[1]
    fitted, points = maps.new_empty(frames, count), maps.new_empty(frames, *mean.shape)
    tensors = [value.contiguous() for value in (*inputs, fitted, points)]
    sizes = count, triton.next_power_of_2(count), len(mean)
    shape_fit_kernel[(frames,)](
        *tensors,
        height,
        width,
        iteration_count,
        *sizes,
        *constants,
        num_warps=NUM_WARPS,
        enable_fp_fusion=True,
    )
    return fitted, points
