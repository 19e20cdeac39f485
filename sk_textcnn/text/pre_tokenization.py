"""Splitting of one text into words: the reference for ``kernels/tokenization.py``."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import regex

from sk_textcnn.kernels.tokenization import MAX_HAN_RUN
from sk_textcnn.kernels.vocabulary import MAX_PREFIX_LENGTH
from sk_textcnn.text.chinese import SEGMENTERS, is_han, load_segmenter, parse_dictionary_entry
from sk_textcnn.text.normalization import ACCENTS, EDITION, normalize
from sk_textcnn.utils import param_validation as constraints

WORD_LIST = constraints.collection_of("a list of strings", constraints.instance_of("a string", str))
SPLITTING_CONSTRAINTS = {
    "analyzer": constraints.one_of("word", "char", "whitespace")
    | constraints.Constraint("a callable", callable),
    "segmenter": constraints.one_of("vocabulary", *SEGMENTERS),
    "lowercase": constraints.BOOLEAN,
    "strip_accents": constraints.one_of(*ACCENTS) | constraints.NONE,
    "stop_words": WORD_LIST,
    "user_words": WORD_LIST,
    "edition": constraints.number(f"from 1 to {EDITION}", int, lambda value: 1 <= value <= EDITION),
}

# Scripts other than Han that have no spaces between words. Each grapheme cluster is a token.
_UNSPACED = r"\p{Line_Break=SA}\p{Hiragana}\p{Katakana}ー\p{Bopomofo}\p{Yi}\p{Javanese}\p{Balinese}"
# One grapheme cluster. Flags come first, because \X is quadratic in a run of regional indicators.
SYMBOL = r"(?:\p{RI}{1,2}[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*+|(?![\s\p{Cc}\p{Cf}])\X)"
GRAPHEME = regex.compile(rf"{SYMBOL}|\X")
SYMBOL_PATTERN = regex.compile(SYMBOL)
# _SIMPLE_WORD finds the same words several times faster, unless _NEEDS_FULL_PATTERN matches.
_NEEDS_FULL_PATTERN = re.compile(r"[^ -&(-~一-鿿、。《》【】]|\d[.,]\d")
_SIMPLE_WORD = re.compile(rf"[一-鿿]{{1,{MAX_HAN_RUN}}}|[a-zA-Z0-9_]+|[^ ]")
# The user words that both jieba and the vocabulary's longest match can find inside a Han run.
_SEGMENTER_WORD = re.compile(rf"[\u4e00-\u9fd5]{{1,{MAX_PREFIX_LENGTH}}}")


class WordPatterns:
    """The regular expressions for the word boundaries of one edition."""

    def __init__(self, edition: int) -> None:
        non_letters = _UNSPACED if edition > 1 else ""
        letter = rf"[[\p{{L}}\p{{N}}\p{{M}}_]--[\p{{Han}}\u20e3{non_letters}]]"
        clitic = rf"(?i:n't|'(?:s|re|ve|ll|d|m))(?!{letter})"
        self.word = regex.compile(
            rf"""
              \p{{Han}}{{1,{MAX_HAN_RUN}}}        # Bounded: jieba is quadratic in a run.
            | {clitic}                                # do|n't, it|'s
            | (?!.\u20e3) {letter}                    # Not a keycap emoji.
              (?: (?!{clitic})
                  (?: ['\u200c\u200d]? {letter}       # o'clock; the joiners of Persian and Hindi
                    | (?<=\d) (?:\.|,(?=\d{{3}})) \d  # 3.5 and 1,000
              ) )*+
            | {SYMBOL}
            """,
            regex.VERBOSE | regex.VERSION1,
        )
        self.inside_word = regex.compile(rf"(?<={letter}){letter}", regex.VERSION1)


get_word_patterns = cache(WordPatterns)


class PreTokenizer:
    """Normalizes a text and splits it into words. The parameters are those of ``Tokenizer``."""

    def __init__(
        self,
        analyzer: str | Callable[[str], Iterable[str]] = "word",
        segmenter: str = "jieba",
        lowercase: bool = True,
        stop_words: Iterable[str] | None = None,
        user_words: Iterable[str] | None = None,
        edition: int = EDITION,
        strip_accents: str | None = None,
    ) -> None:
        self.edition = edition
        self.analyzer = analyzer
        self.segmenter = segmenter
        self.lowercase = bool(lowercase)
        self.strip_accents = strip_accents
        self.stop_words = self._normalize_words(stop_words)
        self.user_words = self._normalize_words(user_words)
        # Chinese user words go to the segmenter. The others are matched before the analyzer runs.
        segmenter_words = set(filter(_SEGMENTER_WORD.fullmatch, self.user_words))
        if analyzer != "word" or edition < 4:
            segmenter_words.clear()
        self.user_dictionary = " ".join(sorted(segmenter_words))
        self.literal_words = self.user_words - segmenter_words
        self._user_initials = {word[0] for word in self.literal_words}
        self._user_lengths = sorted(set(map(len, self.literal_words)), reverse=True)
        self.words_span_spaces = callable(analyzer) or " " in "".join(self.user_words)
        # If true, Han runs are segmented later, by longest match against the vocabulary.
        self.defers_segmentation = analyzer == "word" and segmenter == "vocabulary"

    def __call__(self, text: str) -> list[str]:
        chunks = self.split_chunks(self.normalize(text))
        return [word for chunk in chunks for word in self.split(chunk)]

    def normalize(self, text: str) -> str:
        return normalize(text, self.lowercase, self.strip_accents, self.edition)

    def is_inside_word(self, text: str, index: int) -> bool:
        return get_word_patterns(self.edition).inside_word.match(text, index) is not None

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        settings = {name: getattr(self, name) for name in SPLITTING_CONSTRAINTS}
        return settings | {name: sorted(settings[name]) for name in ("stop_words", "user_words")}

    def split_chunks(self, text: str) -> list[str]:
        """Split a normalized text into chunks that can be split independently."""
        return [text] if self.words_span_spaces or text.isascii() else text.split()

    def split(self, chunk: str) -> list[str]:
        return self.remove_stop_words(self.find_words(chunk))

    def remove_stop_words(self, words: list[str]) -> list[str]:
        return [word for word in words if word not in self.stop_words] if self.stop_words else words

    def find_words(self, chunk: str) -> list[str]:
        """Return the words of a normalized chunk, including stop words."""
        if not self.literal_words:
            return self._run_analyzer(chunk)
        chunk = " ".join(chunk.split())
        words, previous_stop = [], 0
        for start, character in enumerate(chunk):
            is_candidate = start >= previous_stop and character in self._user_initials
            if is_candidate and (user_word := self._match_user_word(chunk, start)):
                words += [*self._run_analyzer(chunk[previous_stop:start]), user_word]
                previous_stop = start + len(user_word)
        return words + self._run_analyzer(chunk[previous_stop:])

    def _normalize_words(self, words: Iterable[str] | None) -> frozenset[str]:
        words = () if words is None else words
        lines = (" ".join(self.normalize(word).split()) for word in words)
        return frozenset(lines if self.edition < 4 else map(parse_dictionary_entry, lines)) - {""}

    def _run_analyzer(self, chunk: str) -> list[str]:
        if self.analyzer == "word":
            return self._match_words(chunk)
        if isinstance(self.analyzer, str):
            return SYMBOL_PATTERN.findall(chunk) if self.analyzer == "char" else chunk.split()
        result = self.analyzer(chunk)
        if isinstance(result, Iterable) and not isinstance(result, str):
            result = list(result)
            if all(isinstance(word, str) for word in result):
                return result
        raise ValueError(f"analyzer must return a list of strings; got {result!r:.80}.")

    def _match_words(self, chunk: str) -> list[str]:
        full_pattern = get_word_patterns(self.edition).word
        runs = (full_pattern if _NEEDS_FULL_PATTERN.search(chunk) else _SIMPLE_WORD).findall(chunk)
        if chunk.isascii() or self.defers_segmentation:
            return runs
        return [word for run in runs for word in self.segment(run)]

    def segment(self, run: str) -> list[str]:
        """Segment ``run`` if it is Han. Under ``segmenter="vocabulary"``, ``fit`` uses jieba."""
        name = "jieba" if self.segmenter == "vocabulary" else self.segmenter
        return load_segmenter(name, self.user_dictionary)(run) if is_han(run) else [run]

    def _match_user_word(self, chunk: str, start: int) -> str | None:
        """Return the longest user word at ``start`` that begins and ends at word boundaries."""
        for length in self._user_lengths:
            word = chunk[start : start + length]
            if word in self.literal_words and not (
                self.is_inside_word(chunk, start) or self.is_inside_word(chunk, start + len(word))
            ):
                return word
        return None
