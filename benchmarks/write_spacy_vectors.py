"""Write the English vectors that the benchmarks use, as a binary word2vec file.

python benchmarks/write_spacy_vectors.py vectors.bin

Requires spaCy with its en_core_web_lg model, and wordfreq.
"""

import argparse
from pathlib import Path


def get_frequency(word: str) -> float:
    """Return the sort key: 1 for one character, and 0 with punctuation, which wordfreq ignores."""
    from wordfreq import word_frequency

    if len(word) == 1:
        return 1.0
    return word_frequency(word, "en") if word.replace("'", "").isalnum() else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="en_core_web_lg", help="spaCy model name or directory")
    args = parser.parse_args()

    import spacy

    vocab = spacy.load(args.model).vocab
    strings_with_vectors = (vocab.strings[key] for key in vocab.vectors if key in vocab.strings)
    words = sorted(word for word in strings_with_vectors if word.split() == [word.lower()])
    with args.output.open("wb") as file:
        file.write(b"%d %d\n" % (len(words), vocab.vectors_length))
        for word in sorted(words, key=get_frequency, reverse=True):
            file.write(f"{word} ".encode() + vocab.get_vector(word).astype("<f4").tobytes())


if __name__ == "__main__":
    main()
