"""Split transcripts, as people type them, into words."""

import re
import unicodedata
from collections.abc import Iterable

from lipspline.data.storage.paths import normalise_name
from lipspline.data.storage.tables import remove_invisible_characters

_ANNOTATION = re.compile(r"\{.*?\}|\[.*?\]|<.*?>|♪")  # LRS's {LG}, a subtitle's [music] or <i>
_UNSPACED = "\u0e01-\u0e5b\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: written without spaces
_SEPARATORS = ",;:!?…—–，。、！？；：،؛؟"
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:[^\s{_UNSPACED}{_SEPARATORS}]|(?<=\d)[,:](?=\d))+")


def _strip_punctuation(token: str) -> str:
    marks = [char for char in token if unicodedata.category(char)[0] == "P" and char not in "_#%&"]
    return token.strip("".join(marks))


def _tokenize(text: str) -> list[str]:
    """Tokens without outer punctuation. In an unspaced script, each character is a token."""
    return [word for token in _TOKEN.findall(text.replace("’", "'")) if (word := _strip_punctuation(token))]


class WordSplitter:
    """Splits transcripts into words, given the `known_words`, which may include phrases.

    The longest known word or phrase matches first, regardless of punctuation and letter case, and is
    returned in its known spelling. Other words are returned in lower case. Annotations are dropped.

    >>> WordSplitter(["F", "lights on"]).split("Lights on, {LG} at f Two.")
    ['lights on', 'at', 'F', 'two']
    """

    def __init__(self, known_words: Iterable[str] = ()) -> None:
        self._exact = {tuple(_tokenize(word)): word for word in sorted(known_words, key=len, reverse=True)}
        self._folded = {tuple(map(str.casefold, tokens)): word for tokens, word in self._exact.items()}
        self._max_token_count = max(map(len, self._exact), default=0)

    def split(self, text: str) -> list[str]:
        text = normalise_name(_ANNOTATION.sub(" ", remove_invisible_characters(text)))
        tokens = _tokenize(text)
        words: list[str] = []
        index, previous_is_new = 0, False
        while index < len(tokens):
            known_word, token_count = self._match_prefix(tokens[index : index + self._max_token_count])
            token = tokens[index]
            is_new = known_word is None and re.match(f"[{_UNSPACED}]", token) is not None
            if is_new and previous_is_new and words[-1] + token in text:  # one run of unknown characters
                words[-1] += token
            else:
                words.append(known_word or token.lower())
            index, previous_is_new = index + token_count, is_new
        return words

    def _match_prefix(self, tokens: list[str]) -> tuple[str | None, int]:
        """The longest known word that `tokens` start with, and its token count; else `(None, 1)`."""
        for count in range(len(tokens), 0, -1):
            prefix = tuple(tokens[:count])
            if word := self._exact.get(prefix) or self._folded.get(tuple(map(str.casefold, prefix))):
                return word, count
        return None, 1


def split_words(text: str, known_words: Iterable[str] = ()) -> list[str]:
    """The words of one transcript. For many transcripts, reuse a `WordSplitter`."""
    return WordSplitter(known_words).split(text)
