"""Fine-tune one of the tracker's two networks on the faces that may be trained on.

    python scripts/train_tracker.py $LIPSPLINE_DATA build/labelled.npz trace

This rebuilds the tracing network in `lipspline/weights/`, starting from the one in its directory `0.2.0`. The
searching network ships as it was there. `label_with_mediapipe.py` writes `labelled.npz`.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from false_mouths import sample_false_mouths
from safetensors.torch import load_file, save_file
from synthetic_mouths import CANVAS, compute_edges, synthesise
from torch import Tensor, nn
from torch.nn import functional as F
from training_faces import Faces, compute_opening, load_faces
from training_views import blur, degrade, mirror, sample_mouth_views

from lipspline.conventions import RING_POINT_COUNT
from lipspline.parallel.forks import keep_freed_memory
from lipspline.vision.contours import View, compute_mouth_pose, compute_norm, map_to_patch, sample_patches
from lipspline.vision.network import PointNetwork
from lipspline.vision.tracker import NETWORKS, LipTracker, get_weights_path

STEP_COUNT = 5000
INITIAL_WEIGHTS_DIRECTORY = get_weights_path("trace").parent / "0.2.0"
LEARNING_RATE = 7e-4
POSITIVE_COUNT, NEGATIVE_COUNT = 44, 6  # patches a step
POOL_SIZE, VIEW_COUNT = 1056, 8  # synthetic mouths in memory, and the views sampled of each
SET_FRACTIONS = {"lips-london": 0.48, "lips-london-smiling": 0.28, "grid-sentences": 0.24}
OPEN_THRESHOLD = 6  # pixels of the canvas between the lips of an open mouth
OPEN_ODDS = 2  # of such a frame of speech against another: only they show a real tongue and lower teeth
CONFIDENCE_MIDPOINT = 0.09  # mean point distance, in mouth widths, at which the target confidence is 0.5
OPENING_WEIGHT = 2.0
DISTILLATION_THRESHOLD = 0.035  # mouth widths: a teacher's outer ring with less error replaces the label
ADAMW_LAYERS = ("stem", "vote", "judge")  # the first and last layers
REPORT_STEPS = 1000

Batch = tuple[Tensor, Tensor]


def iter_batches(faces: Faces, view: View, is_search: bool, held_out: bool = False) -> Iterator[Batch]:
    """Endless patches, of which the first `POSITIVE_COUNT` show a mouth, and the points of those.

    They show the people who are trained on, or else only those who are `held_out`.
    """
    pose = compute_mouth_pose(faces.shapes[:, :RING_POINT_COUNT])
    aligned, shapes = (
        sample_patches(faces.images / 255, pose, CANVAS),
        map_to_patch(faces.shapes, pose, CANVAS),
    )
    aligned = torch.lerp(aligned, blur(aligned), -0.8).clamp(0, 1)  # each resampling softens the image
    is_open = compute_edges(shapes).diff(dim=1)[:, 1].amax(1) > OPEN_THRESHOLD
    odds = torch.zeros(len(shapes))
    for directory, fraction in SET_FRACTIONS.items():
        in_set = torch.tensor([name.startswith(f"{directory}/") for name in faces.names])
        set_odds = in_set * torch.where(is_open & (directory == "grid-sentences"), OPEN_ODDS, 1)
        odds += fraction * set_odds / set_odds.sum().clamp_min(1)
    odds *= faces.held_out == held_out

    def sample_positives() -> Batch:
        indices, donor = odds.multinomial(16, True), (odds * is_open).multinomial(16, True)
        images, points = synthesise(aligned[indices], shapes[indices], aligned[donor], shapes[donor])
        return F.avg_pool2d(images, 2) if is_search else images, points

    search = None if is_search else LipTracker().search

    def sample_negatives() -> Tensor:
        chosen = odds.multinomial(16, True)
        return sample_false_mouths(faces.images[chosen] / 255, faces.shapes[chosen], view, search)

    while True:
        images, points = map(
            torch.cat, zip(*(sample_positives() for _ in range(POOL_SIZE // 16)), strict=True)
        )
        negatives = torch.cat([sample_negatives() for _ in range(POOL_SIZE // 64)])
        cached_batches = []
        for _ in range(VIEW_COUNT):
            for chosen in torch.randperm(POOL_SIZE).split(POSITIVE_COUNT):
                patches, targets = sample_mouth_views(images[chosen], points[chosen], view, is_search)
                patches = torch.cat([patches, negatives[torch.randint(len(negatives), (NEGATIVE_COUNT,))]])
                cached_batches.append((degrade(patches), targets))
                yield cached_batches[-1]
        yield from (
            mirror(*batch) for batch in cached_batches
        )  # making a batch costs more than learning from it


def compute_point_loss(points: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Loss and mean distance a patch, in mouth widths. Sliding along the lip costs less than leaving it."""
    width = compute_norm(compute_mouth_pose(targets[:, :RING_POINT_COUNT])[:, 2:])[:, None, None]
    errors = (points - targets) / width
    rings = targets.unflatten(1, (2, RING_POINT_COUNT))
    tangents = (rings.roll(-1, 2) - rings.roll(1, 2)).flatten(1, 2)
    tangents = tangents / compute_norm(tangents)[..., None]
    normal_error = (errors[..., 0] * tangents[..., 1] - errors[..., 1] * tangents[..., 0]).abs()
    distance = compute_norm(errors)
    is_corner = torch.arange(2 * RING_POINT_COUNT) % (RING_POINT_COUNT // 2) == 0
    normal_error = torch.where(is_corner, 0.6 * distance, normal_error)
    return (normal_error + 0.5 * distance).mean(1), distance.mean(1)


def compute_opening_error(points: Tensor, targets: Tensor) -> Tensor:
    """The error `(N,)` of the gap between the middles of the lips, in mouth widths."""
    width = compute_norm(compute_mouth_pose(targets[:, :RING_POINT_COUNT])[:, 2:])
    return (
        compute_norm(
            compute_opening(points[:, RING_POINT_COUNT:]) - compute_opening(targets[:, RING_POINT_COUNT:])
        )
        / width
    )


@torch.no_grad()
def distil_outer_ring(teacher: PointNetwork, patches: Tensor, targets: Tensor) -> Tensor:
    """`targets`, with the outer rings of the `teacher` network where those are good.

    Without this, learning the inside of the mouth costs accuracy on its outline.
    """
    traced, labelled = teacher(patches).points[:, :RING_POINT_COUNT], targets[:, :RING_POINT_COUNT]
    width = compute_norm(compute_mouth_pose(labelled)[:, 2:])
    is_accurate = compute_norm(traced - labelled).mean(1) < DISTILLATION_THRESHOLD * width
    return torch.cat([traced.where(is_accurate[:, None, None], labelled), targets[:, RING_POINT_COUNT:]], 1)


@torch.no_grad()
def format_report(network: PointNetwork, validation_batches: list[Batch]) -> str:
    patches = torch.cat([patches[:POSITIVE_COUNT] for patches, _ in validation_batches])
    targets, points = torch.cat([targets for _, targets in validation_batches]), network(patches).points
    distance, gap = (
        compute_point_loss(points, targets)[1].mean(),
        compute_opening_error(points, targets).mean(),
    )
    return f"held-out error in mouth widths: points {distance:.2%}, opening {gap:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model_labelled", type=Path)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    parser.add_argument(
        "--start", type=Path, default=INITIAL_WEIGHTS_DIRECTORY, help="directory of the initial weights"
    )
    parser.add_argument("--output", type=Path)
    args = parser.parse_args()
    steps, is_search = args.steps, args.network == "search"

    keep_freed_memory()
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    network = PointNetwork(*NETWORKS[args.network])
    network.load_state_dict(load_file(args.start / get_weights_path(args.network).name))
    network.to(memory_format=torch.channels_last)
    teacher = copy.deepcopy(network)
    # Muon takes matrices, so it is given flat views of the hidden layers.
    hidden = [
        p for name, p in network.named_parameters() if p.ndim > 1 and name.split(".")[0] not in ADAMW_LAYERS
    ]
    other_parameters = [p for p in network.parameters() if not any(p is other for other in hidden)]
    matrices = [nn.Parameter(p.detach().permute(0, *range(2, p.ndim), 1).view(len(p), -1)) for p in hidden]
    optimisers = [
        torch.optim.Muon(matrices, LEARNING_RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, LEARNING_RATE, weight_decay=0.01, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 100, 1 - step / steps))
        for optimiser in optimisers
    ]
    faces = load_faces(args.data, args.model_labelled)
    validation_batches = list(
        islice(iter_batches(faces, network.view, is_search, held_out=True), POOL_SIZE // POSITIVE_COUNT)
    )
    print(f"at the start: {format_report(network, validation_batches)}", flush=True)
    stream = iter_batches(faces, network.view, is_search)
    for step in range(1, steps + 1):
        patches, targets = next(stream)
        with torch.autocast("cpu", torch.bfloat16):
            prediction = network(patches)
            targets = distil_outer_ring(teacher, patches[:POSITIVE_COUNT], targets)
        loss, distance = compute_point_loss(prediction.points[:POSITIVE_COUNT], targets)
        # Squared, since a tongue that is taken for the lip is rare but far off.
        loss = (
            loss
            + OPENING_WEIGHT * compute_opening_error(prediction.points[:POSITIVE_COUNT], targets).square()
        )
        is_accurate = F.pad(
            ((CONFIDENCE_MIDPOINT - distance.detach()) / 0.015).sigmoid(), (0, NEGATIVE_COUNT)
        )
        network.zero_grad()
        (loss.mean() + 0.04 * F.binary_cross_entropy_with_logits(prediction.log_odds, is_accurate)).backward()
        for matrix, p in zip(matrices, hidden, strict=True):
            matrix.grad = p.grad.permute(0, *range(2, p.ndim), 1).reshape_as(matrix)
        for stepper in optimisers + schedules:
            stepper.step()
        if step % REPORT_STEPS == 0 or step == steps:
            print(
                f"step {step}, {time.process_time():.0f} s: {format_report(network, validation_batches)}",
                flush=True,
            )
    weights = {name: value.half().contiguous() for name, value in network.state_dict().items()}
    save_file(weights, args.output or get_weights_path(args.network))


if __name__ == "__main__":
    main()
