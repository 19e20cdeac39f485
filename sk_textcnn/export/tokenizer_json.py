"""A ``TextEncoder`` as a Hugging Face ``tokenizer.json``, built from ``PreTokenizer``'s patterns.

An OOV word must become ``<unk>`` and its bytes, but tokenizers 1.0 can't prefix each word. So the
normalizer puts a marker, which has the id of ``<unk>``, before every character. A known word is
one token, markers included. Any other word falls back to bytes, which merge with its inner markers.

The runtimes' regex engines differ in Unicode versions and properties, so ranges are enumerated.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import batched, chain, groupby
from typing import Any

import regex
from tokenizers import Tokenizer

from sk_textcnn.kernels.subwords import MAX_IDS_PER_CHARACTER, MAX_OOV_LENGTH
from sk_textcnn.kernels.vocabulary import MAX_PREFIX_LENGTH
from sk_textcnn.text import normalization
from sk_textcnn.text.chinese import is_han
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.pre_tokenization import SYMBOL, get_word_patterns
from sk_textcnn.text.vocabulary import SPECIAL_TOKENS

_MARKER = "\t"
_MAX_BRANCHES, _MAX_DEPTH = 12, 32  # Of a trie. tokenizers 1.0 rejects 64 nested groups.
_CHARACTERS = "".join(map(chr, chain(range(0xD800), range(0xE000, 0x110000))))
# \X: a grapheme cluster, as Unicode's annex 29 defines it. Line breaks never reach it.
_GRAPHEME = r"""(?: \p{GCB=Prepend}*
    (?: \p{GCB=L}* (?: \p{GCB=V}+ | \p{GCB=LV} \p{GCB=V}* | \p{GCB=LVT} ) \p{GCB=T}*
      | \p{GCB=L}+ | \p{GCB=T}+
      | \p{ExtPict} (?: \p{GCB=Extend}* \u200d \p{ExtPict} )*
      | [^\p{GCB=Control}]
    )
    (?: \p{InCB=Linker} \p{InCB=Extend}* \p{InCB=Consonant}
      | [\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]
    )* | . )"""
# Skips group openers and counted repeats, and matches what consumes one character.
_ATOM = regex.compile(
    r"(?:\(\?<?i?[:=!]|\{[\d,]+\})(*SKIP)(*FAIL)"
    r"|(\[(?:[^\[\]]|(?1))*\])|\\p\{[^}]*\}|\\[ux][0-9a-f]+|\\.|[^()|*+?^$]"
)


def build_tokenizer(encoder: TextEncoder) -> str:
    words, n_words = encoder.vocabulary.words, encoder.vocabulary.n_words
    tokens = [_mark(word) if is_encodable(word) else f"<unused{i}>" for i, word in enumerate(words)]
    tokens[: len(SPECIAL_TOKENS)], tokens[n_words:] = [SPECIAL_TOKENS[0], _MARKER], words[n_words:]
    ids = {token: index for index, token in enumerate(tokens)}
    # A space in an OOV user word becomes padding, so that the next marker starts another word.
    ids |= {token + _MARKER: ids[token] for token in words[n_words:]} | {" ": 0}
    merges = [[token, _MARKER] for token in words[n_words:]]
    model = {"type": "BPE", "byte_fallback": True, "ignore_merges": True}
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_type_id": 0}
    # The graph applies max_length. This limit only has to keep that many whole tokens.
    max_ids = int(encoder.max_length or 0) * MAX_IDS_PER_CHARACTER * MAX_OOV_LENGTH
    truncation = {"max_length": max_ids, "strategy": "LongestFirst", "stride": 0}
    config: dict[str, Any] = {
        "version": "1.0",
        "truncation": truncation if max_ids else None,
        "padding": padding | {"pad_id": 0, "pad_token": SPECIAL_TOKENS[0]},
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [*_build_normalizers(encoder)]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*_build_splits(encoder)]},
        "post_processor": None,
        "decoder": None,
        "model": model | {"vocab": ids, "merges": merges},
    }
    return json.dumps(config, ensure_ascii=False)


def load_tokenizer(content: str) -> Any:
    tokenizer: Any = Tokenizer.from_str(content)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since 1.0.


def is_encodable(word: str) -> bool:
    """Other runtimes have no strings with a lone surrogate."""
    return word.isascii() or not regex.search(r"\p{Cs}", word)


def _build_normalizers(encoder: TextEncoder) -> Iterator[dict[str, Any]]:
    """Yield the steps of ``normalization.normalize``, then collapse whitespace and add markers."""
    pre_tokenizer, replace = encoder.pre_tokenizer, partial(_create_step, "Replace")

    def replace_all(table: dict[str, str]) -> Iterator[dict[str, Any]]:
        for new in dict.fromkeys(table.values()):
            yield replace("|".join(_escape(old) for old in table if table[old] == new), content=new)

    yield from replace_all(normalization.VARIANTS)
    yield replace(_translate(normalization.BETWEEN_NUMBERS, marker=""), content=" ")
    yield {"type": "NFKC"}
    if pre_tokenizer.lowercase:
        yield {"type": "Lowercase"}
        yield from replace_all(normalization.CASE_FOLDS)
    yield from replace_all(normalization.FOLDS)
    if pre_tokenizer.strip_accents:
        yield from [{"type": "NFKD"}, *replace_all(normalization.STROKE_FOLDS)]
        yield replace(_expand_class(normalization.ACCENTS[pre_tokenizer.strip_accents]), content="")
        yield {"type": "NFC"}
    spaces, other_spaces = map(_expand_class, [r"[\s\x1c-\x1f]", r"[[\s\x1c-\x1f]--[ ]]"])
    yield replace(f"{spaces}{{2,}}|{other_spaces}", content=" ")
    yield replace("(?=.)", content=_MARKER)


def _build_splits(encoder: TextEncoder) -> Iterator[dict[str, Any]]:
    """Each step splits the pieces of the previous step, so ^ and $ are the ends of a piece."""
    split = partial(_create_step, "Split", behavior="Removed", invert=True)  # Keeps the matches.
    rules, words = encoder.pre_tokenizer, encoder.vocabulary.words[: encoder.vocabulary.n_words]
    patterns = get_word_patterns(rules.edition)
    by_analyzer = {"word": patterns.word.pattern, "char": SYMBOL, "whitespace": r"[^\x20]+"}
    shortcut = r"[a-z]+(?=\x20|$)|" if rules.analyzer == "word" else ""  # Only for speed.
    word = _translate(rf"(?=[^\x20])(?:{shortcut}{by_analyzer[str(rules.analyzer)]})")
    if rules.literal_words:
        user_word = _build_trie(rules.literal_words)
        boundary = f"(?!{_translate(patterns.inside_word.pattern)})"
        yield split(boundary + user_word + boundary, behavior="Isolated", invert=False)
        word = f"^{user_word}$|{word}"
    yield split(word)

    long_word = f"^{_build_trie(word for word in words if len(word) > MAX_OOV_LENGTH)}$"
    han_words = filter(is_han, {*words, *rules.stop_words})
    han_word = _build_trie(word for word in han_words if 1 < len(word) <= MAX_PREFIX_LENGTH)
    if overlaps := [f"(?<={word[0]}){_build_trie([word[1:]])}" for word in encoder.han_user_words]:
        han_word += f"(?:(?!{'|'.join(overlaps)})|(?={han_word}))"  # As in _match_han.
    yield split(rf"^(?!{_translate(r'\p{Han}+')}$).+|{long_word}|{han_word}|..")
    if rules.stop_words:
        yield split(f"^{_build_trie(rules.stop_words)}$", invert=False)
    # A truncated word keeps its next marker, so that it can't equal a known word.
    yield split(f"{long_word}|^.{{1,{2 * MAX_OOV_LENGTH + 1}}}")


def _create_step(kind: str, pattern: str, **options: Any) -> dict[str, Any]:
    return {"type": kind, "pattern": {"Regex": pattern}, **options}


def _mark(word: str) -> str:
    return "".join(_MARKER + character for character in word)


def _escape(text: str) -> str:
    return regex.sub(r"[$()*+.?\[\\\]^{|}]", r"\\\g<0>", text)


def _translate(pattern: str, marker: str = _MARKER) -> str:
    """Translate a ``VERBOSE | VERSION1`` pattern, so that it expects ``marker`` before atoms."""
    compact = regex.sub(r"\s+|#.*", "", pattern.replace(r"\X", _GRAPHEME))
    return _ATOM.sub(lambda atom: f"(?:{marker}{_expand_class(atom[0])})", compact)


@cache
def _expand_class(atom: str) -> str:
    """Return a class that lists the ranges of code points that ``atom`` matches."""
    runs = regex.findall(f"{atom}+", _CHARACTERS, regex.VERSION1)
    return f"[{''.join(_format_range(run[0], run[-1]) for run in runs)}]"


def _format_range(*ends: str) -> str:
    return "-".join(regex.sub(r"[\[\\\]^&-]", r"\\\g<0>", end) for end in dict.fromkeys(ends))


def _build_trie(words: Iterable[str], depth: int = 0) -> str:
    """Return a pattern for the longest of ``words``. A flat alternation would take linear time."""
    words = sorted(filter(is_encodable, words))
    if len(words) <= _MAX_BRANCHES or depth == _MAX_DEPTH:  # A word precedes its prefixes.
        return f"(?:{'|'.join(_escape(_mark(word)) for word in words[::-1])})" if words else "(?!)"
    groups = [list(group) for _, group in groupby(filter(None, words), lambda word: word[0])]
    branches = []
    for batch in batched(groups, len(groups) // _MAX_BRANCHES + 1, strict=False):
        members = list(chain(*batch))
        first, last = members[0][0], members[-1][0]
        if first == last:
            prefix, members = _escape(_mark(first)), [word[1:] for word in members]
        else:
            prefix = f"(?={_MARKER}[{_format_range(first, last)}])"
        branches.append(prefix + _build_trie(members, depth + 1))
    return f"(?:{'|'.join(branches)})" + ("?" if "" in words else "")
