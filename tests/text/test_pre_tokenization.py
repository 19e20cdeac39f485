import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sk_textcnn import TextCNNClassifier, Tokenizer
from sk_textcnn.text import pre_tokenization
from sk_textcnn.text.chinese import is_han, load_segmenter


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Good, isn't it?!", "good , is n't it ? !"),
        ("it's 3.5 o'clock, 'really'", "it 's 3.5 o'clock , ' really '"),
        ("1,000 or 1，2 Apples™", "1,000 or 1 , 2 apples tm"),
        ("do n't", "do n't"),
        ("well-made", "well - made"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("می\u200cخواهم", "می\u200cخواهم"),
        ("wow👍🏽👨\u200d👩\u200d👧🇨🇳", "wow 👍🏽 👨\u200d👩\u200d👧 🇨🇳"),
        ("这家餐厅的iPhone很好。", "这家 餐厅 的 iphone 很 好 。"),
        ("a\x00b\tc\r\nd", "a b c d"),
        ("   ", ""),
        ("1½ 10² 10²³ m² ½5 2.① ①②", "1 1 ⁄ 2 10 2 10 23 m2 1 ⁄ 2 5 2 . 1 1 2"),
        ("ดีมาก おいしいラーメン2", "ดี ม า ก お い し い ラ ー メ ン 2"),
        ("🇺🇸🇨🇳🇺\u0301🇫🇷", "🇺🇸 🇨🇳 🇺\u0301 🇫🇷"),
    ],
)
def test_words(text, words):
    assert Tokenizer().tokenize(text) == words.split()


@pytest.mark.parametrize("analyzer", ["word", "char", "whitespace"])
@pytest.mark.parametrize(
    ("variant", "canonical"),
    [
        (unicodedata.normalize("NFD", "café"), "café"),
        ("ｉＰｈｏｎｅ１５", "iphone15"),
        ("don’t", "don't"),
        ("don´t", "don't"),
        ("\ufeffgood fi\u00adlm", "good film"),
        ("a\u00a0b\u3000c\u200bd", "a b c d"),
        ("❤\ufe0f", "❤"),
    ],
)
def test_variants_normalize_to_the_canonical_form(variant, canonical, analyzer):
    tokenizer = Tokenizer(analyzer=analyzer)
    assert tokenizer.tokenize(variant) == tokenizer.tokenize(canonical)


@pytest.mark.parametrize(
    ("params", "text", "words"),
    [
        ({"analyzer": "char"}, "好吃 Ok", ["好", "吃", "o", "k"]),
        ({"analyzer": "whitespace"}, "很好吃 isn't, it", ["很好吃", "isn't,", "it"]),
        ({"analyzer": lambda text: text.split("|")}, "New York|LA", ["new york", "la"]),
        ({"lowercase": False}, "DON'T Go", ["DO", "N'T", "Go"]),
        ({"stop_words": ["The", "的"]}, "the cat 我的猫", ["cat", "我", "猫"]),
        ({"stop_words": "english"}, "the cat", ["cat"]),
        ({"user_words": ["C++", "new york"]}, "c++ in New  York!", ["c++", "in", "new york", "!"]),
        ({"user_words": ["art"]}, "party art", ["party", "art"]),
        ({"user_words": ["加热", "加热时间", "A股"]}, "a股加热时间", ["a股", "加热时间"]),
    ],
)
def test_options(params, text, words):
    tokenizer = Tokenizer(**params)
    assert tokenizer.tokenize(text) == words
    assert tokenizer.inverse_transform(tokenizer.fit_transform([text])) == [words]


@pytest.mark.parametrize("analyzer", [str.strip, len, lambda text: [1]])
def test_an_analyzer_must_return_strings(analyzer):
    with pytest.raises(ValueError, match="analyzer must return a list of strings"):
        Tokenizer(analyzer=analyzer).fit(["a b"])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text() | st.text("an't 3.,好吃\u0301\u200d\u0600👍"), min_size=1, max_size=5))
def test_transform_matches_tokenize(texts):
    tokenizer = Tokenizer(segmenter="jieba")
    decoded = tokenizer.inverse_transform(tokenizer.fit_transform(texts))
    assert decoded == [tokenizer.tokenize(text) for text in texts]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.text(st.sampled_from([*map(chr, range(128)), *"nt11..,,一好鿿、。《》【】é" * 3])))
def test_simple_pattern_matches_full_pattern(text):
    actual = pre_tokenization.PreTokenizer()(text)
    runs = pre_tokenization.get_word_patterns(2).word.findall(text.lower())
    assert actual == [w for r in runs for w in (load_segmenter("jieba")(r) if is_han(r) else [r])]


@pytest.mark.parametrize(
    "letters",
    ["กขคงจฉชซ", "あいうえおかきく", "アイウエオカキク", "ກຂຄງຈຊຍດ", "កខគឃងចឆជ", "ကခဂဃငစဆဇ"],
)
def test_classifier_learns_scripts_without_spaces(letters):
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    texts = ["".join(rng.permutation([letters[k], *rng.choice(list(letters[2:]), 9)])) for k in y]
    model = TextCNNClassifier(random_state=0, calibrate=False).fit(texts[:200], y[:200])
    assert model.score(texts[200:], y[200:]) > 0.95


@pytest.mark.parametrize(
    "unit", ["🇺🇸", "\u0301\u0316", "\u0301\u00ad\u0316", "1²", "\u094d", "😀👩\u200d"]
)
def test_long_repetition_is_encoded_with_offsets(run_python, unit):
    """Quadratic time would exceed the subprocess's timeout."""
    code = f"""
        from sk_textcnn import Tokenizer
        from sk_textcnn.text.offsets import encode_with_offsets, find_token_spans
        tokenizer = Tokenizer().fit(["x"])
        text = "x" + {unit!r} * 300_000
        ids, spans = encode_with_offsets(tokenizer.encoder_, [text])
        print(len(find_token_spans(tokenizer.encoder_, text)) == len(spans) == len(ids.values))
    """
    assert run_python(code) == "True\n"


@pytest.mark.parametrize(
    ("word", "variant"),
    [
        ("iyi", "İyi"),
        ("kırık", "KIRIK"),
        ("جميل", "جميـــل"),
        ("جميل", "جَمِيل"),
        ("שלום", "שָׁלוֹם"),
        ("straße", "STRASSE"),
        ("καλός", "ΚΑΛΟΣ"),
    ],
)
def test_folded_variant_gets_the_vocabulary_id(word, variant):
    tokenizer = Tokenizer().fit([word])
    assert tokenizer.transform([variant]).tolist() == [[2]]
