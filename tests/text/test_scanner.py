"""The tokenization kernels against the reference implementation."""

import os
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from sk_textcnn import Tokenizer, explain
from sk_textcnn.kernels import vocabulary
from sk_textcnn.text import scanner
from sk_textcnn.text.chinese import is_han
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.offsets import encode_with_offsets, find_token_spans
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.text.scanner import Corpus
from sk_textcnn.text.vocabulary import BYTE_TOKENS, SPECIAL_TOKENS, Vocabulary

FRAGMENTS = [
    *"abnNtTsdmrevlL''’..,,，1123٣᭐_- \n\t\x00\x1c\u3000好吃很的店。…²₂½①ΣİßéĐｔ™¨\ufdfa",
    *"각가ㄱㅏ\u1100\u1161\u11a8กำ\u0e48あｶﾞकन\u093c\u094d\u093f\u17d2ក\u0640\u064e\u0651ا\u0653",
    *"😀👩❤🇺🇸🏽\u0301\u0307\u0323\u200c\u200d\u200d\u200b\ufe0f\u00ad\u20e3\ud800\udc00\u0600\u0d4e",
    *["n't", "'ll", "'re", "000", "wonder", "ful", "new york", "c++", "<pad>", "x" * 130],
]
WRITTEN_TEXTS = [
    "Die Straße… ist 5 m² groß, Weg\u00adweiser 1½ „gut“",
    "love it ❤️👍🏽 🇩🇪🇫🇷 👨‍👩‍👧 🤷🏾‍♀️ 1️⃣",
    "진짜 재밌어요ㅋㅋㅋ ㅠㅠ ㅋㅠ",
    "หนังดีมาก น้ำ ខ្មែរ",
    "अच्छी फ़िल्म क्षमा",
    "فِيلْمٌ رائـــع جدًّا می\u200cخواهم",
    unicodedata.normalize("NFD", "Tiếng Việt rất đẹp, café 한국어"),
    "İstanbul ΚΑΛΟΣ ｶﾞｲﾄﾞ ①很好吃",
]
any_character = st.characters(exclude_categories=())
phrases = st.lists(st.sampled_from(FRAGMENTS) | any_character, max_size=3).map("".join)
any_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join) | st.text(any_character)
pre_tokenizers = st.builds(
    PreTokenizer,
    analyzer=st.sampled_from(["word", "word", "char", "whitespace"]),
    segmenter=st.sampled_from(["vocabulary", "vocabulary", "jieba"]),
    lowercase=st.booleans(),
    stop_words=st.just(()) | st.lists(phrases, max_size=4),
    user_words=st.just(()) | st.lists(phrases, max_size=4),
    strip_accents=st.sampled_from([None, None, None, "unicode", "ascii"]),
    edition=st.sampled_from([1, 2, 3, 4, 4]),
)
batches = st.lists(any_texts, min_size=1, max_size=4)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=600)


def encode_reference(encoder, word):
    pre_tokenizer, n_words = encoder.pre_tokenizer, encoder.vocabulary.n_words
    ids = dict(list(encoder.vocabulary.ids.items())[len(SPECIAL_TOKENS) : n_words])

    def encode_oov(word):
        encoded = word[:30].encode(errors="surrogatepass") if pre_tokenizer.edition > 2 else b""
        return [1, *(1 if byte == ord(" ") else n_words + byte for byte in encoded)]

    if word in ids:
        return [ids[word]]
    subword_ids = []
    if is_han(word):
        stop_words = pre_tokenizer.stop_words if pre_tokenizer.segmenter == "vocabulary" else ()
        known, max_length = ids | dict.fromkeys(stop_words), 32 if pre_tokenizer.edition > 2 else 8
        while word:
            lengths = [n for n in range(2, len(word[:max_length]) + 1) if word[:n] in known]
            allowed = (n for n in lengths if not splits_user_word(encoder, known, word[n - 1 :]))
            subword = word[: max(allowed, default=1)]
            subword_ids += [known[subword]] if subword in known else encode_oov(subword)
            word = word[len(subword) :]
        return [1] if set(subword_ids) == {1} else list(filter(None, subword_ids))
    while pre_tokenizer.edition == 2 and (match := match_prefix(ids, pre_tokenizer, word)):
        subword_ids.append(match[0])
        word = word[match[1] :]
    return subword_ids or encode_oov(word)


def splits_user_word(encoder, known, text):
    """Whether a boundary after the first character of ``text`` is not allowed."""
    is_followed = any(len(word) > 1 and text[1:].startswith(word) for word in known)
    return text.startswith(tuple(encoder.han_user_words)) and not is_followed


def truncate_reference(encoder, ids):
    if encoder.max_length is None or encoder.pre_tokenizer.edition < 4:
        return ids[: encoder.max_length]
    starts = [index for index, value in enumerate(ids) if value < encoder.vocabulary.n_words]
    tokens = [ids[start:stop] for start, stop in pairwise([*starts, len(ids)])]
    tokens = tokens[: encoder.max_length]
    for token in reversed(tokens):
        if sum(map(len, tokens)) > encoder.max_length:
            del token[1:]
    return [value for token in tokens for value in token]


def match_prefix(ids, pre_tokenizer, word):
    for length in range(len(word[:32]), 3, -1):
        matches = [index for other, index in ids.items() if other.startswith(word[:length])]
        if matches and word[:length] not in pre_tokenizer.stop_words:
            return ids.get(word[:length], matches[0]), length
    return None


def assert_words_match_reference(pre_tokenizer, texts):
    expected = list(map(pre_tokenizer, texts))
    for _ in ("cache miss", "cache hit"):
        corpus = Corpus.from_texts(pre_tokenizer, texts)
        assert list(corpus) == expected
        assert len(set(corpus.words)) == len(corpus.words)


@seeded
@given(pre_tokenizers, batches)
def test_words_match_reference(pre_tokenizer, batch):
    assert_words_match_reference(pre_tokenizer, batch)


@seeded
@given(pre_tokenizers, batches, st.lists(phrases | any_texts), st.sampled_from([None, 3, 12]))
def test_ids_and_spans_match_reference(pre_tokenizer, batch, training_texts, max_length):
    words = [word for text in [*training_texts, batch[0][::2]] for word in pre_tokenizer(text)]
    byte_tokens = BYTE_TOKENS if pre_tokenizer.edition > 2 else ()
    words = [*dict.fromkeys([*SPECIAL_TOKENS, *words]), *byte_tokens]
    encoder = TextEncoder(pre_tokenizer, Vocabulary.from_words(words), max_length)
    ids, spans = encode_with_offsets(encoder, batch)
    for row, text in enumerate(batch):
        expected = [id_ for word in pre_tokenizer(text) for id_ in encode_reference(encoder, word)]
        row_slice = slice(*ids.offsets[row : row + 2])
        assert ids.values[row_slice].tolist() == truncate_reference(encoder, expected)
        expected_spans = np.reshape(find_token_spans(encoder, text), (-1, 2))
        if regex.search(r"[\p{InCB=Linker}\p{GCB=L}\p{GCB=Prepend}]", text):
            # If a word ends inside a grapheme cluster, the reference returns the whole cluster.
            assert (spans[row_slice] * [1, -1] >= expected_spans * [1, -1]).all()
        else:
            assert spans[row_slice].tolist() == expected_spans.tolist()


@seeded
@given(st.lists(st.text("好吃店", min_size=1, max_size=3), unique=True), st.text("好吃店"))
def test_han_user_words_match_reference(words, text):
    pre_tokenizer = PreTokenizer(segmenter="vocabulary", user_words=words[::2])
    vocabulary = Vocabulary.from_words([*SPECIAL_TOKENS, *words[1:], *BYTE_TOKENS])
    encoder = TextEncoder(pre_tokenizer, vocabulary, None)
    assert encoder.encode([text]).values.tolist() == (
        encode_reference(encoder, text) if text else []
    )


def test_every_code_point_matches_reference():
    """Han, private-use and unassigned code points are uniform, so they are sampled."""
    characters = [
        character
        for index, character in enumerate(map(chr, range(sys.maxunicode + 1)))
        if index % 199 == 0
        or (unicodedata.category(character) not in ("Cn", "Co") and not is_han(character))
    ]
    texts = [f"{c}A{c}{c}1{c}2.{c} 好{c}'s가{c}!{c} '{c}" for c in characters]
    pre_tokenizer = PreTokenizer(segmenter="vocabulary")
    assert list(Corpus.from_texts(pre_tokenizer, texts)) == list(map(pre_tokenizer, texts))


def test_every_canonical_decomposition_matches_reference():
    decomposed = (unicodedata.normalize("NFD", chr(code)) for code in range(0x20000))
    texts = [text for text in decomposed if len(text) > 1]
    assert_words_match_reference(PreTokenizer(segmenter="vocabulary"), texts)


@pytest.mark.parametrize("text", WRITTEN_TEXTS)
def test_written_text_stays_in_compiled_code(fitted, text, monkeypatch):
    expected = fitted.tokenizer_.transform([text])
    probabilities, phrases = fitted.predict_proba(expected), explain(fitted, [text])[0].phrases
    encoder = fitted.tokenizer_.encoder_
    spans = encode_with_offsets(encoder, [text])[1]
    assert list(map(tuple, spans.tolist())) == find_token_spans(encoder, text)
    Tokenizer().fit([text])  # Its table may be newer than that of the session's model.
    monkeypatch.delattr(PreTokenizer, "find_words")
    assert explain(fitted, [text])[0].phrases == phrases
    monkeypatch.delattr(PreTokenizer, "normalize")
    assert fitted.tokenizer_.transform([text]).tolist() == expected.tolist()
    assert len(Tokenizer().fit([text]).vocabulary_) > 2 + 256
    monkeypatch.delattr(TextEncoder, "encode")
    np.testing.assert_allclose(fitted.predict_proba([text]), probabilities, atol=1e-6)


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(scanner, "CACHE_SEGMENTS", 16)
    monkeypatch.setattr(scanner, "CACHE_CODES", 60)
    scanner.get_code_point_table.cache_clear()
    yield
    scanner.get_code_point_table.cache_clear()


def test_threads_share_a_cache_that_overflows(small_cache):
    pre_tokenizer = PreTokenizer(segmenter="vocabulary")
    batches = [[text, text[::-1]] for text in WRITTEN_TEXTS] * 20
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_words_match_reference, [pre_tokenizer] * len(batches), batches))
    assert scanner.Scanner(pre_tokenizer).table.arrays[2][0].nonzero()[0].size <= 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_can_fill_the_cache(run_python):
    code = """
        import os, threading
        from sk_textcnn.text.scanner import Corpus, PreTokenizer
        def split_marks(base):
            return list(Corpus.from_texts(PreTokenizer(), [chr(base) + "\\u0316"]))
        def fill_cache():
            for base in range(0xAC00, 0xD000):
                split_marks(base)
        split_marks(97)
        threading.Thread(target=fill_cache, daemon=True).start()
        for _ in range(10):
            if not (pid := os.fork()):
                os._exit(split_marks(98) != [["b\\u0316"]])
            assert os.waitpid(pid, 0)[1] == 0
    """
    assert run_python(code, "-W", "ignore") == ""


@pytest.mark.parametrize("unit", ["\ufdfa", "…", "\u0301", "\u093f", "👩\u200d"])
@pytest.mark.parametrize("count", [30, 1001])
def test_expansion_beyond_the_buffer_matches_reference(unit, count):
    assert_words_match_reference(PreTokenizer(), ["a" + unit * count, "b…"])


def test_hash_collisions_keep_words_distinct():
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), (400_000, 9))
    hashes = letters @ vocabulary._FACTORS[:9] % 2**32
    order = np.argsort(hashes)
    index = np.flatnonzero(np.diff(hashes[order]) == 0)[0]
    first, second = ("".join(map(chr, letters[row])) for row in order[index : index + 2])
    encoder = TextEncoder(PreTokenizer(), Vocabulary.from_words([*SPECIAL_TOKENS, first]), None)
    assert encoder.encode([f"{second} {first}"]).values.tolist() == [1, 2]
    assert Corpus.from_texts(PreTokenizer(), [first, second]).words == [first, second]


def test_long_han_run_is_split_like_reference():
    assert_words_match_reference(PreTokenizer(segmenter="vocabulary"), ["好吃店" * 900])
