import pytest

from sk_textcnn.training.dataset import hash_normalized_texts


@pytest.mark.parametrize("suffix", [" !", " #40001", " T40001", " (9f3a-77c1)", " ３０"])
@pytest.mark.parametrize("text", ["My card is blocked", "卡被锁了"])
def test_punctuation_numbers_and_codes_are_ignored(text, suffix):
    original, duplicate, other = hash_normalized_texts([text, text.upper() + suffix, text + " no"])
    assert original == duplicate != other
