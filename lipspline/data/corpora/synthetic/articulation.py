"""Articulation of the rendered mouth: words as sequences of visemes, blended in time."""

from typing import NamedTuple, Self

import numpy as np

# Columns: opening (in half mouth widths), spread, pucker, upper teeth, lower teeth, tongue, lips pressed;
# then the viseme's duration, and its dominance over its neighbours.
_VISEMES = {
    "_": (0.00, 0.0, 0.0, 0.6, 0.2, 0.0, 0.0, 1.0, 1.0),  # rest
    "a": (0.62, 0.0, 0.0, 0.7, 0.3, 0.2, 0.0, 1.6, 1.0),
    "e": (0.40, 0.5, 0.0, 0.9, 0.6, 0.3, 0.0, 1.4, 1.0),
    "i": (0.24, 1.0, 0.0, 1.0, 0.9, 0.1, 0.0, 1.4, 1.0),
    "o": (0.44, -0.6, 0.7, 0.3, 0.0, 0.0, 0.0, 1.6, 1.0),
    "u": (0.16, -1.0, 1.0, 0.1, 0.0, 0.0, 0.0, 1.5, 1.2),
    "b": (-0.06, 0.1, 0.0, 0.5, 0.2, 0.0, 1.0, 0.8, 3.0),
    "f": (0.08, 0.3, 0.0, 1.0, 0.0, 0.0, 0.7, 0.9, 2.5),
    "w": (0.08, -1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.9, 2.0),
    "r": (0.18, -0.5, 0.5, 0.6, 0.3, 0.1, 0.0, 0.8, 1.0),
    "s": (0.17, 0.7, 0.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.2),
    "j": (0.26, -0.4, 0.7, 1.0, 1.0, 0.0, 0.0, 1.0, 1.5),
    "t": (0.20, 0.2, 0.0, 0.9, 0.7, 0.5, 0.0, 0.7, 0.8),
    "θ": (0.26, 0.1, 0.0, 0.9, 0.0, 1.0, 0.0, 1.0, 1.6),
    "l": (0.36, 0.0, 0.0, 0.7, 0.3, 0.9, 0.0, 0.8, 1.0),
    "k": (0.32, 0.2, 0.0, 0.7, 0.5, 0.0, 0.0, 0.7, 0.5),
}
_TABLE = np.array(list(_VISEMES.values()))
_ROW = {viseme: row for row, viseme in enumerate(_VISEMES)}
_DIGITS = {
    "one": "wat",
    "two": "tu",
    "three": "θri",
    "four": "for",
    "five": "faif",
    "six": "siks",
    "seven": "sefet",
    "eight": "eit",
    "nine": "tait",
    "zero": "sirou",
}
_SYLLABLES = [consonant + vowel for consonant in "bfwrsjtl" for vowel in "aeiou"]
_SPEAKER_STD = np.array([0.04, 0.2, 0.12, 0.15, 0.15, 0.15, 0.1])  # of each column, between speakers


class SpeakingStyle(NamedTuple):
    """One speaker's articulation parameters."""

    targets: np.ndarray  # (visemes, 7)
    durations: np.ndarray  # (visemes,)
    word_fraction: float  # of a clip's duration
    coarticulation: float  # the width of a viseme's influence, relative to its duration

    @classmethod
    def sample(cls, rng: np.random.Generator) -> Self:
        targets = _TABLE[:, :7] + _SPEAKER_STD * rng.normal(size=(len(_TABLE), 7))
        targets[:, :2] *= rng.uniform(0.75, 1.15, 2)
        targets[_ROW["_"], :3] = rng.uniform(-0.04, 0.03), 0, 0
        targets[_ROW["b"], 0] = _TABLE[_ROW["b"], 0]
        durations = _TABLE[:, 7] * rng.lognormal(0, 0.18, len(_TABLE))
        return cls(targets, durations, rng.uniform(0.52, 0.68), rng.uniform(0.36, 0.48))


def get_word_name(index: int) -> str:
    """The ten digits, then any number of pseudo-words, each a distinct sequence of visemes."""
    if index < len(_DIGITS):
        return list(_DIGITS)[index]
    number = index - len(_DIGITS)
    syllable_count = 2
    base = len(_SYLLABLES)
    while number >= base**syllable_count:
        number, syllable_count = number - base**syllable_count, syllable_count + 1
    number = number * 1013 + 7  # coprime to 40, so that it shuffles: neighbours differ in every syllable
    return "".join(_SYLLABLES[number // base**digit % base] for digit in range(syllable_count))


def articulate_word(word: str, style: SpeakingStyle, frames: int, rng: np.random.Generator) -> np.ndarray:
    """One take `(frames, 7)`, from rest to rest, in the first seven columns of the viseme table."""
    rows = [_ROW[viseme] for viseme in _DIGITS.get(word, word)]
    durations = style.durations[rows] * rng.lognormal(0, 0.15, len(rows))
    span = min(style.word_fraction * (len(rows) / 4) ** 0.3 * rng.lognormal(0, 0.07), 0.74)
    durations *= span / durations.sum()
    start = (1 - span) * rng.uniform(0.38, 0.62)
    centres = start + durations.cumsum() - durations / 2
    time = (np.arange(frames)[:, None] + 0.5) / frames

    # Each target's weight decays with distance in time (Cohen and Massaro's dominance model).
    dominance = _TABLE[rows, 8] * np.exp(-0.5 * ((time - centres) / (style.coarticulation * durations)) ** 2)
    outside = np.maximum(start - time, time - start - span)
    rest_dominance = np.exp(np.minimum(outside / 0.03, 30)) * 0.6
    rest = style.targets[_ROW["_"]]
    targets = style.targets[rows] + 0.5 * _SPEAKER_STD * rng.normal(size=(len(rows), 7))
    pose = rest + rng.lognormal(0, 0.1) * dominance @ (targets - rest) / (
        dominance.sum(1, keepdims=True) + rest_dominance
    )
    return pose.clip([0, -1.2, 0, 0, 0, 0, 0], [0.8, 1.2, 1, 1, 1, 1, 1])
