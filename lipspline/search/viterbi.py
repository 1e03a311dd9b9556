"""The one search: Viterbi's algorithm over a lattice of spans, through a graph of word slots.

A span's score is relative to that of no word, so a path passes over any other frame at no cost.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from lipspline.search.frames import Frames, Lattice, Spans, list_spans

BLOCK_STEP_COUNT = 256  # Lattice steps that are scored at once; this bounds the memory.

Slots = Sequence[Sequence[int]]  # For each word of a sentence, the ids of its alternatives.
SpanScoreFunction = Callable[[Frames, Spans], Tensor]  # Returns `(N, words)`.


class Graph(NamedTuple):
    """G graphs of N nodes: one for each recording, or one for all. Node 0 is the start.

    A path enters a node from its predecessor, by one word of the node's set.
    """

    predecessors: Tensor  # (G, N)
    set_ids: Tensor  # (G, N); the set 0 is empty.
    final_nodes: Tensor  # (G, K) for each of K patterns.
    members: Tensor  # (M, 2) pairs of a set id and a word id.

    def to(self, device: torch.device) -> "Graph":
        return Graph(*(field.to(device) for field in self))


def make_sentence_graph(grammars: Sequence[Sequence[Slots]]) -> Graph:
    """A chain of nodes for each pattern of each of `grammars`, which have equally many patterns."""
    set_ids: dict[tuple[int, ...], int] = {(): 0}
    graphs = []
    for patterns in grammars:
        predecessors, node_sets, final_nodes = [0], [0], []
        for slots in patterns:
            predecessors += [0, *range(len(node_sets), len(node_sets) + len(slots) - 1)]
            node_sets += [set_ids.setdefault(tuple(slot), len(set_ids)) for slot in slots]
            final_nodes.append(len(node_sets) - 1)
        graphs.append([torch.tensor(nodes) for nodes in (predecessors, node_sets, final_nodes)])
    fields = [pad_sequence(list(field), batch_first=True) for field in zip(*graphs, strict=True)]
    members = [(set_id, word_id) for slot, set_id in set_ids.items() for word_id in slot]
    return Graph(fields[0], fields[1], fields[2], torch.tensor(members))


def make_loop_graph(word_ids: Sequence[int]) -> Graph:
    """One node that follows itself: any number of `word_ids`, in any order."""
    start = torch.zeros(1, 1, dtype=torch.int64)
    return Graph(start, start + 1, start, torch.tensor([(1, word_id) for word_id in word_ids]))


class Viterbi:
    """The best path to each node of `graph` in each of B recordings, one block of lattice steps at a time."""

    def __init__(
        self, score_spans: SpanScoreFunction, lattice: Lattice, graph: Graph, batch_size: int
    ) -> None:
        self._score_spans, self._lattice, self._graph = score_spans, lattice, graph
        self._set_count = int(graph.set_ids.max()) + 1
        self.step_count = 0
        # Choice 0 passes over one step. Choice i ends a word of `lattice.lengths[i - 1]` frames.
        self._choice_steps = [1, *(length // lattice.stride for length in lattice.lengths)]
        history_length, node_count = max(self._choice_steps), graph.set_ids.shape[1]
        steps = graph.set_ids.new_tensor(self._choice_steps)[:, None]
        choices = torch.arange(len(steps), device=steps.device)[:, None]
        nodes = graph.predecessors[:, None].where(choices > 0, torch.arange(node_count, device=steps.device))
        self._source_indices = (
            ((history_length - steps) * node_count + nodes).flatten(1).expand(batch_size, -1)
        )
        self._arc_indices = (
            (choices * self._set_count + graph.set_ids[:, None]).flatten(1).expand(batch_size, -1)
        )
        self._totals = steps.new_full(
            (batch_size, history_length, node_count), -torch.inf, dtype=torch.float64
        )
        self._totals[:, -1, 0] = 0
        self._choices = np.zeros((batch_size, 0, node_count), np.int16)  # Of the latest steps.

    @property
    def pattern_scores(self) -> Tensor:
        """`(B, K)` the score of the best path so far through each pattern; -inf if there is none."""
        return self._totals[:, -1].gather(1, self._graph.final_nodes.expand(len(self._totals), -1))

    def advance(self, frames: Frames, step_count: int, first_frame: int = 0) -> None:
        """Take `step_count` more steps. `frames` begin at frame `first_frame` of the recordings."""
        blocks = [self._choices]
        for done_count in range(0, step_count, BLOCK_STEP_COUNT):
            block_size = min(BLOCK_STEP_COUNT, step_count - done_count)
            blocks.append(self._maximise(self._score_sets(frames, block_size, first_frame)))
            self.step_count += block_size
        self._choices = np.concatenate(blocks, 1)

    def trace_back(self, recording: int, node: int, step: int, min_step: int = 0) -> list[tuple[int, int]]:
        """The frame ranges of the words that end after `min_step` on the best path to `node` at `step`."""
        choices, stride = self._choices[recording], self._lattice.stride
        predecessors = self._graph.predecessors[min(recording, len(self._graph.predecessors) - 1)]
        spans = []
        while step > min_step:
            choice = choices[step - self.step_count - 1, node]
            previous_step = step - self._choice_steps[choice]
            if choice:
                spans.append((previous_step * stride, step * stride))
                node = node and int(predecessors[node])
            step = previous_step
        return spans[::-1]

    def forget(self, retained_step_count: int) -> None:
        """Free the back-pointers of all but the latest steps."""
        self._choices = self._choices[:, -retained_step_count:]

    def _score_sets(self, frames: Frames, step_count: int, first_frame: int) -> Tensor:
        """`(B, S, choices, sets)` the score of the best word of each set, for the next S steps."""
        lattice, (set_ids, word_ids) = self._lattice, self._graph.members.T
        first_stop = (self.step_count + 1) * lattice.stride - first_frame
        start = max(0, first_stop - lattice.look_back)
        frames = frames.crop(start, first_stop + (step_count - 1) * lattice.stride + lattice.look_ahead)
        stops = first_stop - start + lattice.stride * torch.arange(step_count, device=set_ids.device)
        spans, mask = list_spans(frames, lattice, stops)
        scores = frames.features.new_full((*mask.shape, self._set_count), -torch.inf)
        if len(spans.start):
            word_scores = self._score_spans(frames, spans)[:, word_ids]
            scores[mask] = scores[mask].scatter_reduce(1, set_ids.expand_as(word_scores), word_scores, "amax")
        return F.pad(scores, (0, 0, 1, 0))

    def _maximise(self, scores: Tensor) -> np.ndarray:
        """Update the totals with `scores`, and return the best choice `(B, S, N)` at each step and node."""
        batch_size, history_length, node_count = self._totals.shape
        totals = F.pad(self._totals, (0, 0, 0, scores.shape[1]))
        choices = []
        for step, step_scores in enumerate(scores.flatten(2).unbind(1)):
            history = totals[:, step : step + history_length].flatten(1)
            candidates = history.gather(1, self._source_indices) + step_scores.gather(1, self._arc_indices)
            totals[:, step + history_length], choice = candidates.view(batch_size, -1, node_count).max(1)
            choices.append(choice)
        self._totals = totals[:, -history_length:]
        return torch.stack(choices, 1).short().numpy(force=True)


class Paths(NamedTuple):
    """The best sentence of each of B recordings."""

    pattern_scores: Tensor  # (B, K)
    pattern_indices: list[int | None]  # None for a recording that is too short for any pattern.
    spans: Spans  # Of all words, by recording and then by time.


def find_best_paths(score_spans: SpanScoreFunction, lattice: Lattice, graph: Graph, frames: Frames) -> Paths:
    """Search whole recordings for a path that ends at a final node of `graph`."""
    batch_size, frame_count = frames.visible_mask.shape
    viterbi = Viterbi(score_spans, lattice, graph.to(frames.features.device), batch_size)
    viterbi.advance(frames, (frame_count + lattice.lengths[-1] // 2) // lattice.stride)
    totals, best_indices = viterbi.pattern_scores.cpu().max(1)
    indices = [
        int(index) if total > -torch.inf else None for total, index in zip(totals, best_indices, strict=True)
    ]
    final_nodes = graph.final_nodes.expand(batch_size, -1).tolist()
    rows = [
        (recording, *span)
        for recording, index in enumerate(indices)
        if index is not None
        for span in viterbi.trace_back(recording, final_nodes[recording][index], viterbi.step_count)
    ]
    spans = torch.tensor(rows, dtype=torch.int64, device=frames.features.device).reshape(-1, 3)
    return Paths(viterbi.pattern_scores, indices, Spans(*spans.T))
