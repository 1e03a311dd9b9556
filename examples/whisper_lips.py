"""Makes a frozen Whisper robust to noise with the lips, on GRID. See docs/whisper.md."""

import argparse
import random
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import WhisperModel, WhisperProcessor

from lipspline import FeatureSet, LipReader, VisualFrontend
from lipspline.data.corpus import list_corpus, list_sentences
from lipspline.data.video import read_audio
from lipspline.vision.features import Lips

MODEL_NAME = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
SAMPLE_RATE, FRAME_COUNT, SAMPLE_COUNT = 16_000, 75, 48_000  # Each sentence is padded to 3 s.
TEST_SNRS = (torch.inf, 0.0, -5.0)  # dB
TRAINING_SNR_RANGE, NOISY_COPY_COUNT, TALKER_COUNT = (-10.0, 8.0), 3, 6
WIDTH, BATCH_SIZE, VIDEO_DROPOUT = 128, 8, 0.25
BEAM_SIZE, RESCORING_BEAM_SIZE = 4, 32
LIP_WEIGHTS = torch.logspace(-2, 1, 13)


class Split(NamedTuple):
    """N sentences."""

    features: FeatureSet
    lips: Lips  # (N, FRAME_COUNT, ...)
    audio: Tensor  # (N, SAMPLE_COUNT)
    texts: list[str]


def load_split(reader: LipReader, entries: list) -> Split:
    """Tracks each video once, for both the front end and the reader."""
    features = reader.extractor.extract(entries)
    lips = features.features, *features.contours.chunk(2, 2), features.weights
    lips = Lips(*(pad_to(field.movedim(1, -1), FRAME_COUNT).movedim(-1, 1) for field in lips))
    audio = torch.stack([pad_to(read_audio(entry.path, SAMPLE_RATE), SAMPLE_COUNT) for entry in entries])
    return Split(features, lips.to(reader.device), audio, [entry.text for entry in entries])


def pad_to(values: Tensor, length: int) -> Tensor:
    return F.pad(values, (0, length - values.shape[-1]))


def add_babble(audio: Tensor, snr: Tensor | float) -> Tensor:
    """`audio` `(N, L)` under other sentences of the same set, at a ratio of powers `snr` in dB."""
    shifts = [(1 + talker, random.randrange(audio.shape[1])) for talker in range(TALKER_COUNT)]
    babble = sum(audio.roll(shift, (0, 1)) for shift in shifts)
    return audio + F.normalize(babble) * audio.norm(dim=1, keepdim=True) * 10 ** (-snr / 20)


class FrozenWhisper(nn.Module):
    """Whisper on short inputs, under a grammar: `slots` has the words that each position may hold."""

    def __init__(self, slots: list[list[str]]) -> None:
        super().__init__()
        self.slots = slots
        self.model = WhisperModel.from_pretrained(MODEL_NAME).eval().requires_grad_(False)
        self.processor = WhisperProcessor.from_pretrained(MODEL_NAME)
        self.prompt = self.processor.tokenizer.convert_tokens_to_ids(PROMPT)
        self.slot_tokens = [
            [self.get_token(word, index) for word in slot] for index, slot in enumerate(slots)
        ]

    def get_token(self, word: str, position: int) -> int:
        spelling = word.capitalize() if position == 0 or len(word) == 1 else word
        tokens = self.processor.tokenizer.encode(f" {spelling}", add_special_tokens=False)
        if len(tokens) != 1:
            raise ValueError(f"{word!r} has {len(tokens)} tokens; this example's search needs 1 per word")
        return tokens[0]

    def encode(self, audio: Tensor) -> Tensor:
        """States `(N, 2 × FRAME_COUNT, D)`. The encoder's own `forward` would need 30 s of input."""
        encoder, batches = self.model.encoder, []
        for batch in audio.split(32):
            options = {"sampling_rate": SAMPLE_RATE, "max_length": SAMPLE_COUNT, "return_tensors": "pt"}
            mels = self.processor.feature_extractor(batch.numpy(), **options).input_features
            states = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mels.to(encoder.device))))).mT
            states = states + encoder.embed_positions.weight[: states.shape[1]]
            for layer in encoder.layers:
                states = layer(states, None)
            batches.append(encoder.layer_norm(states))
        return torch.cat(batches)

    def score_slot(self, hidden: Tensor, position: int) -> Tensor:
        """Log probabilities `(B, words)` of one slot, from the decoder's output `(B, D)`."""
        return (hidden @ self.model.decoder.embed_tokens.weight[self.slot_tokens[position]].T).log_softmax(1)

    def compute_loss(self, states: Tensor, texts: list[str]) -> Tensor:
        sentences = [text.split() for text in texts]
        tokens = [
            self.prompt + list(map(self.get_token, words, range(len(words) - 1))) for words in sentences
        ]
        inputs = torch.tensor(tokens, device=states.device)
        hidden = self.model.decoder(inputs, encoder_hidden_states=states, use_cache=False).last_hidden_state
        losses = []
        for position, slot in enumerate(self.slots):
            labels = inputs.new_tensor([slot.index(words[position]) for words in sentences])
            losses.append(
                F.nll_loss(self.score_slot(hidden[:, len(PROMPT) - 1 + position], position), labels)
            )
        return torch.stack(losses).mean()

    def search(self, states: Tensor, beam_size: int) -> tuple[list[str], Tensor]:
        """The best sentences for one recording's `states` `(T, D)`, and their log probabilities."""
        sentences, scores, cache = [[]], states.new_zeros(1), None
        inputs = torch.tensor([self.prompt], device=states.device)
        for position, slot in enumerate(self.slots):
            audio = states.expand(len(inputs), -1, -1)
            output = self.model.decoder(inputs, encoder_hidden_states=audio, cache=cache, use_cache=True)
            scores = (scores[:, None] + self.score_slot(output.last_hidden_state[:, -1], position)).flatten()
            scores, best = scores.topk(min(beam_size, len(scores)))
            parents, word_ids = best // len(slot), best % len(slot)
            sentences = [[*sentences[i], slot[j]] for i, j in zip(parents, word_ids, strict=True)]
            inputs, cache = inputs.new_tensor(self.slot_tokens[position])[word_ids, None], output.cache
            cache.reorder_cache(parents)
        return [" ".join(words) for words in sentences], scores.cpu()


class Adapter(nn.Module):
    """Adds a correction to the encoder's states, at the video's frame rate. It starts as the identity."""

    def __init__(self, state_size: int, uses_lips: bool) -> None:
        super().__init__()
        self.frontend = VisualFrontend(WIDTH) if uses_lips else None
        self.audio_input = nn.Sequential(nn.Dropout(0.1), nn.Linear(state_size, WIDTH))
        self.correct = nn.Sequential(
            nn.Dropout(0.1),
            nn.Conv1d(2 * WIDTH, 2 * WIDTH, 5, padding=2),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Conv1d(2 * WIDTH, state_size, 1),
        )
        for parameter in self.correct[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: Tensor, lips: Lips) -> Tensor:
        states = states.unflatten(1, (FRAME_COUNT, 2)).mean(2)
        audio = self.audio_input(states)
        video = self.frontend.embed(lips) if self.frontend else torch.zeros_like(audio)
        if self.training:  # Without this the adapter relies on the lips, and gets worse in quiet.
            video = video * (torch.rand_like(video[:, :1, :1]) > VIDEO_DROPOUT)
        return states + self.correct(torch.cat([audio, video], 2).mT).mT


def train_adapter(
    whisper: FrozenWhisper, split: Split, states: Tensor, uses_lips: bool, steps: int
) -> Adapter:
    """`states` `(copies, N, T, D)` are the encoder's for each noisy copy of `split`."""
    adapter = Adapter(states.shape[-1], uses_lips).to(states.device)
    optimizer = torch.optim.AdamW(adapter.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.15)
    for _ in range(steps):
        copies, indices = (torch.randint(size, (BATCH_SIZE,)) for size in states.shape[:2])
        adapted = adapter(states[copies, indices], split.lips[indices])
        optimizer.zero_grad()
        whisper.compute_loss(adapted, [split.texts[index] for index in indices]).backward()
        nn.utils.clip_grad_norm_(adapter.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return adapter.eval().requires_grad_(False)


def count_errors(hypotheses: list[str], text: str) -> Tensor:
    """The fraction `(K,)` of wrong words in each hypothesis. The grammar fixes their number."""
    pairs = (zip(hypothesis.split(), text.split(), strict=True) for hypothesis in hypotheses)
    return torch.tensor([[a != b for a, b in words] for words in pairs]).float().mean(1)


def compute_error_rate(whisper: FrozenWhisper, states: Tensor, split: Split) -> float:
    hypotheses = (whisper.search(row, BEAM_SIZE)[0] for row in states)
    return float(torch.stack([errors[0] for errors in map(count_errors, hypotheses, split.texts)]).mean())


def compute_rescored_error_rates(
    whisper: FrozenWhisper, reader: LipReader, states: Tensor, split: Split
) -> Tensor:
    """The word error rate for each of `LIP_WEIGHTS`."""
    errors = []
    for index, text in enumerate(split.texts):
        hypotheses, audio_scores = whisper.search(states[index], RESCORING_BEAM_SIZE)
        lip_scores = reader.score_sentences(split.features.select([index]), hypotheses)[0]
        errors.append(
            count_errors(hypotheses, text)[(audio_scores + LIP_WEIGHTS[:, None] * lip_scores).argmax(1)]
        )
    return torch.stack(errors).mean(0)


def print_row(name: str, error_rates: list) -> None:
    print(f"{name:32}" + "".join(f"{100 * rate:8.1f}" for rate in error_rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="one speaker of GRID: videos with audio, and .align files")
    parser.add_argument("--steps", type=int, default=600, help=f"per adapter, of {BATCH_SIZE} sentences")
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that it works")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    entries = sorted(list_sentences(arguments.corpus), key=lambda entry: entry.path)
    random.shuffle(entries)
    test_count, validation_count, steps = 100, 30, arguments.steps
    if arguments.quick:
        entries, test_count, validation_count, steps = entries[:8], 2, 2, 2
    train_entries = entries[: -test_count - validation_count]
    train_paths = {entry.path for entry in train_entries}
    reader = LipReader().fit([entry for entry in list_corpus(arguments.corpus) if entry.path in train_paths])
    parts = train_entries, entries[len(train_entries) : -test_count], entries[-test_count:]
    train, validation, test = (load_split(reader, part) for part in parts)
    slots = [sorted(set(words)) for words in zip(*map(str.split, train.texts), strict=True)]
    whisper = FrozenWhisper(slots).to(reader.device)

    # Whisper's encoder is frozen, so each noisy copy is encoded once.
    snrs = [torch.inf, *torch.empty(NOISY_COPY_COUNT, len(train.texts), 1).uniform_(*TRAINING_SNR_RANGE)]
    train_states, validation_states, test_states = (
        torch.stack([whisper.encode(add_babble(split.audio, snr)) for snr in levels])
        for split, levels in ((train, snrs), (validation, TEST_SNRS), (test, TEST_SNRS))
    )
    print(f"{'% word errors':32}{'Quiet':>8}{'0 dB':>8}{'-5 dB':>8}")
    print_row("Whisper alone", [compute_error_rate(whisper, states, test) for states in test_states])
    for name, uses_lips in (("Adapter, audio only", False), ("Adapter with the lips", True)):
        adapter = train_adapter(whisper, train, train_states, uses_lips, steps)
        print_row(
            name, [compute_error_rate(whisper, adapter(states, test.lips), test) for states in test_states]
        )

    validation_rates, test_rates = (
        torch.stack(
            [
                compute_rescored_error_rates(whisper, reader, adapter(states, split.lips), split)
                for states in levels
            ]
        )
        for split, levels in ((validation, validation_states), (test, test_states))
    )
    best = validation_rates.mean(0).argmin()  # One weight for all noise levels, chosen without the test set.
    print_row(f"Rescored, lip weight {LIP_WEIGHTS[best]:.2f}", test_rates[:, best])


if __name__ == "__main__":
    main()
