"""Unicode normalization: NFKC, lowercasing, and folding of optional marks and variants."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial

import regex

# The version of the tokenization rules, saved with each model. Edition 3 truncates byte ids like
# tokens and matches all user words literally. Edition 2 also has no folding. Edition 1 also
# normalizes "1½" to "11⁄2" and treats a run of Thai or kana as one word.
EDITION = 4
MAX_MARKS = 1000  # Per base character. NFKC is quadratic in a run of marks, so more are dropped.

# Applied before NFKC, which does not unify these characters.
VARIANTS = {
    **dict.fromkeys("‘’ʼ´", "'"),
    **dict.fromkeys("“”", '"'),
    **dict.fromkeys("\ufeff\u00ad\u200e\u200f\u2060\ufe0e\ufe0f", ""),
    "\u200b": " ",
    "™": " ™",  # NFKC gives "TM", which must not join the previous word.
}
# Applied after NFKC: the Arabic tatweel, and the optional vowel marks of Arabic and Hebrew.
FOLDS = {
    **dict.fromkeys(map(chr, [0x640, *range(0x64B, 0x653), 0x670]), ""),
    **dict.fromkeys(map(chr, [*range(0x5B0, 0x5BE), 0x5BF, 0x5C1, 0x5C2, 0x5C7]), ""),
}
# Applied with ``lowercase``. Both forms have the same uppercase, as in KIRIK and STRASSE.
CASE_FOLDS = {"i\u0307": "i", "ß": "ss", **dict(zip("ıςάέήίόύώ", "iσαεηιουω", strict=True))}
# For each value of ``strip_accents``: the code points to remove after NFKD.
ACCENTS = {"unicode": r"\P{ccc=0}", "ascii": r"[^\x00-\x7f]"}
STROKE_FOLDS = {"đ": "d", "Đ": "D"}  # NFKD does not decompose these.

_MARK = r"[\p{M}\p{Grapheme_Extend}\u200d]"
_EXCESS_MARKS = regex.compile(rf"(?<!{_MARK})({_MARK}{{{MAX_MARKS}}}){_MARK}+")

# Signs whose NFKC form has digits, such as ½, ² and ㎡. A run of superscripts is one number.
_SUPER, _SUB = "[⁰¹²³⁴-⁹]", "[₀-₉]"
_OTHER_SIGN = "[¼-¾⅐-⅟↉①-⒛⓪㉑-㉟㊱-㋋㍘-㍰㍸㍹㎟-㎦㎨㎯㏠-㏾🄀-🄊]"
_SIGN = f"[{_SUPER}{_SUB}{_OTHER_SIGN}]"
# Matches where NFKC would concatenate two numbers, as in "1½" and "10²".
BETWEEN_NUMBERS = rf"""
      (?: (?={_OTHER_SIGN}) | (?={_SUPER}) (?<!{_SUPER}) | (?={_SUB}) (?<!{_SUB}) )
      (?: (?<=[\d{_SIGN}]) | (?<=[\d{_SIGN}][.,]) )
    | (?<={_SIGN}) (?=[.,]?\d)
"""
_ANY_SIGN = re.compile(f"{_SUPER}|{_SUB}|{_OTHER_SIGN}")  # A fast pre-filter.
_BETWEEN_NUMBERS = regex.compile(BETWEEN_NUMBERS, regex.VERBOSE | regex.VERSION1)


def _compile_replacer(replacements: dict[str, str]) -> Callable[[str], str]:
    return partial(re.compile("|".join(replacements)).sub, lambda match: replacements[match[0]])


_replace_variants, _fold_marks = _compile_replacer(VARIANTS), _compile_replacer(FOLDS)
_fold_case, _fold_strokes = _compile_replacer(FOLDS | CASE_FOLDS), _compile_replacer(STROKE_FOLDS)


def normalize(
    text: str, lowercase: bool, strip_accents: str | None = None, edition: int = EDITION
) -> str:
    if text.isascii():
        return text.lower() if lowercase else text
    text = _replace_variants(text)
    if len(text) > MAX_MARKS:
        text = _EXCESS_MARKS.sub(r"\1", text)
    if not unicodedata.is_normalized("NFKC", text):
        text = unicodedata.normalize("NFKC", " ".join(split_between_numbers(text, edition)))
    if lowercase:
        text = text.lower()
    if edition > 2:
        text = _fold_case(text) if lowercase else _fold_marks(text)
    if strip_accents:
        text = _fold_strokes(unicodedata.normalize("NFKD", text))
        text = regex.sub(ACCENTS[strip_accents], "", text)
        text = unicodedata.normalize("NFC", text)  # Recomposes Hangul syllables.
    return text


def split_between_numbers(text: str, edition: int) -> list[str]:
    return _BETWEEN_NUMBERS.split(text) if edition > 1 and _ANY_SIGN.search(text) else [text]
