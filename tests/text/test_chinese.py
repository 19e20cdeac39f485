import pickle

import pytest
from joblib import Parallel, delayed
from sklearn.base import clone

from sk_textcnn import Tokenizer, save
from sk_textcnn.cli.options import make_model

TEXT = "加热时间太长"


def test_user_words_are_per_tokenizer_after_pickle_and_clone():
    custom, default = Tokenizer(user_words=["加热时间"]).fit([TEXT]), Tokenizer().fit([TEXT])
    tokenizers = [
        custom,
        default,
        pickle.loads(pickle.dumps(custom)),
        clone(custom),
        clone(default),
    ]
    in_parent = [tokenizer.tokenize(TEXT) for tokenizer in tokenizers]
    in_workers = Parallel(2)(delayed(tokenizer.tokenize)(TEXT) for tokenizer in tokenizers)
    assert ["加热时间" in words for words in in_parent] == [True, False, True, True, False]
    assert in_workers == in_parent


@pytest.mark.parametrize("segmenter", ["vocabulary", "jieba", "rjieba"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("其中国际机票", ["其中", "国际", "机票"]),
        ("我爱中国", ["我", "爱", "中国"]),
        (TEXT, ["加热时间", "太长"]),
        ("在new york学c++", ["在", "new york", "学", "c++"]),
        ("去𠮷野家买T恤", ["去", "𠮷野家", "买", "t恤"]),
    ],
)
def test_user_words_match_only_at_word_boundaries(segmenter, text, expected):
    user_words = ["中国", "加热", "加热时间", "太长", "c++", "new york", "𠮷野家", "T恤"]
    tokenizer = Tokenizer(segmenter=segmenter, user_words=user_words)
    assert tokenizer.tokenize(text) == expected
    assert tokenizer.inverse_transform(tokenizer.fit_transform([text])) == [expected]
    assert tokenizer.inverse_transform(tokenizer.transform([text])) == [expected]


@pytest.mark.parametrize("expected", [["不", "好吃"], ["不好", "了"], ["其中", "国际", "机票"]])
def test_longest_match_finds_the_user_words_that_jieba_finds(expected):
    tokenizer = Tokenizer(user_words=["好吃", "中国"]).fit(["不好 好吃 中国 其中 国际 机票"])
    assert tokenizer.tokenize(text := "".join(expected)) == expected
    assert tokenizer.inverse_transform(tokenizer.transform([text])) == [expected]


@pytest.mark.parametrize("line", ["云计算 5", "云计算 5 n", "云计算\tnz", "云计算 5 N"])
def test_jieba_dictionary_line_is_parsed_in_python_and_cli(line, tmp_path):
    (tmp_path / "words.txt").write_text(f"{line}\nwindows 10", "utf-8")
    cli_tokenizer = make_model(None, [f"user_words={tmp_path / 'words.txt'}"]).tokenizer
    for tokenizer in (Tokenizer(user_words=[line, "windows 10"]), cli_tokenizer):
        assert tokenizer.tokenize("学习云计算 windows 10") == ["学习", "云计算", "windows 10"]


def test_edition_3_matches_user_words_literally():
    user_words = ["中国", "云计算 5"]
    tokenizer = Tokenizer.from_vocabulary(["<pad>", "<unk>"], edition=3, user_words=user_words)
    assert tokenizer.tokenize("其中国际机票云计算 5") == ["其", "中国", "际", "机票", "云计算 5"]


def test_first_use_has_no_output_global_state_or_temporary_files(run_python, tmp_path):
    code = f"""
        import sys
        from sk_textcnn import Tokenizer
        Tokenizer().fit(["English needs no segmenter"])
        assert not {{"jieba", "gensim", "torch"}} & set(sys.modules)
        Tokenizer(user_words=["加热时间"]).fit([{TEXT!r}])
        assert not sys.modules["jieba"].dt.FREQ
        Tokenizer(user_words=["加热时间"], segmenter="rjieba").fit([{TEXT!r}])
        assert "加热时间" not in sys.modules["rjieba"].cut({TEXT!r})
    """
    assert run_python(code, "-W", "error", TMPDIR=str(tmp_path)) == ""
    assert not list(tmp_path.iterdir())


def test_oov_word_falls_back_to_subwords_then_characters():
    tokenizer = Tokenizer(analyzer="whitespace").fit(["北京 学生"])
    decoded = tokenizer.inverse_transform(tokenizer.transform(["北京大学", "餐厅", "student"]))
    assert decoded == [["北京", "大", "学"], ["餐", "厅"], ["student"]]


def test_longest_match_uses_frequent_jieba_words():
    filler = [chr(0x4E00 + n) for n in range(200)]
    tokenizer = Tokenizer(stop_words=["的"], user_words=["时太"])
    training = tokenizer.fit_transform(["我的手机"] * 3 + ["外壳", "时太", *filler])
    decoded = tokenizer.inverse_transform(tokenizer.transform(["手机的外壳时太", "餐厅"]))
    assert decoded == [["手机", "外", "壳", "时太"], ["餐", "厅"]]
    assert tokenizer.inverse_transform(training[2:4]) == [["我", "手机"], ["外", "壳"]]


@pytest.mark.parametrize(
    ("segmenter", "expected_output"), [("vocabulary", "[1]"), ("jieba", "install jieba")]
)
def test_only_the_jieba_segmenter_needs_jieba_to_predict(
    make_cnn, run_python, tmp_path, segmenter, expected_output
):
    model = make_cnn(tokenizer=Tokenizer(segmenter=segmenter)).fit(["很好吃", "太难吃"], [1, 0])
    save(model, tmp_path / "model")
    code = """
        import sys
        sys.modules["jieba"] = None
        from sk_textcnn import Predictor
        try:
            print(Predictor.load("model").predict(["真的很好吃…"]))
        except ImportError as error:
            print(error)
    """
    assert expected_output in run_python(code)
