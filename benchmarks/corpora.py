"""Public corpora (downloaded from pinned URLs, verified and cached), and synthetic ones.

The cache is the directory named by SK_TEXTCNN_DATA, or else the user's cache directory.
docs/benchmarks.md credits the authors of each corpus.
"""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pooch
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import MultiLabelBinarizer

MANIFEST = json.loads(Path(__file__).with_name("corpora.json").read_text(encoding="utf-8"))
SPLIT_NAMES = ("train", "test")
OUT_OF_SCOPE_LABEL = "NO_NODES_DETECTED"  # Defined by HINT3.
CHINESE_CORPORA = ("thucnews", "waimai", "csldcp")

Samples = list[tuple[str, str]]  # (text, label) pairs
Split = tuple[np.ndarray, np.ndarray]  # (training indices, test indices)


@dataclass(frozen=True)
class Corpus:
    texts: np.ndarray  # (n_samples,) object
    labels: np.ndarray  # (n_samples,), or (n_samples, n_labels) for a multi-label corpus
    predefined_splits: list[Split] | None = None
    dev_indices: np.ndarray | None = None
    has_typos: bool = False  # Whether test texts pass through ``add_typos`` before scoring.

    def get_splits(self, n_folds: int = 5) -> list[Split]:
        """Return the predefined splits, or else ``n_folds`` stratified folds."""
        splitter = StratifiedKFold(n_folds, shuffle=True, random_state=0)
        return self.predefined_splits or list(splitter.split(self.texts, self.labels))


def read_file(name: str) -> str:
    """Return the text of the manifest entry ``name``, downloading it if it is not cached."""
    entry = MANIFEST[name]
    path = Path(os.environ.get("SK_TEXTCNN_DATA") or pooch.os_cache("sk_textcnn")) / name
    if not path.exists():
        try:
            pooch.retrieve(entry["url"], entry["sha256"], path.name, path.parent)
        except (OSError, ValueError) as error:
            raise SystemExit(
                f"Could not download {entry['url']} ({type(error).__name__}).\n"
                f"Download it manually to {path}, or set SK_TEXTCNN_DATA to a directory that "
                f"contains {name}."
            ) from error
    if pooch.file_hash(str(path)) != entry["sha256"]:
        raise SystemExit(
            f"{path} does not have the expected SHA-256 {entry['sha256']}. "
            "Delete it to download it again."
        )
    return path.read_bytes().decode(entry["encoding"])


def _read_lines(name: str) -> list[str]:
    # splitlines() would also split on control characters that some of these texts contain.
    return [line for line in read_file(name).split("\n") if line]


def _read_digit_and_text(name: str) -> Samples:
    return [(line[2:].strip(), line[0]) for line in _read_lines(name)]


def _read_text_tab_label(name: str) -> Samples:
    fields = (line.strip().rpartition("\t") for line in _read_lines(name))
    return [(text, label) for text, _, label in fields]


def _read_label_tab_text(name: str) -> Samples:
    fields = (line.strip().partition("\t") for line in _read_lines(name))
    return [(text, label) for label, _, text in fields]


def _read_csv(name: str, text_column: str, label_column: str) -> Samples:
    rows = csv.DictReader(io.StringIO(read_file(name), newline=""))
    return [(row[text_column], row[label_column]) for row in rows]


def _read_json_lines(name: str, text_key: str, label_key: str) -> Samples:
    return [(row[text_key], row[label_key]) for row in map(json.loads, _read_lines(name))]


def _parse_phrases(tree: str) -> Iterator[tuple[str, str]]:
    """Yield each (phrase, label) of an SST parse tree in post-order: the sentence is last."""
    words: list[str] = []
    stack = []
    for label, word in re.findall(r"\((\d) |([^()]+)(?=\))|\)", tree):
        if label:
            stack.append((len(words), label))
        elif word:
            words.append(word.replace("-LRB-", "(").replace("-RRB-", ")").replace("\\", ""))
        else:
            start, label = stack.pop()
            yield " ".join(words[start:]), label


def _build_corpus(
    train: Samples, test: Samples | None = None, dev: Samples | None = None
) -> Corpus:
    texts, labels = zip(*train, *(test or ()), *(dev or ()), strict=True)
    train_indices, test_indices, dev_indices = np.split(
        np.arange(len(texts)), [len(train), len(train) + len(test or ())]
    )
    return Corpus(
        np.array(texts, dtype=object),
        np.array(labels),
        [(train_indices, test_indices)] if test else None,
        dev_indices if dev else None,
    )


def _build_split_corpus(samples: Samples, train_size: float) -> Corpus:
    labels = [label for _, label in samples]
    splits = train_test_split(samples, train_size=train_size, stratify=labels, random_state=0)
    return _build_corpus(*splits)


def _load_sst(binary: bool, train_on_phrases: bool = False) -> Corpus:
    def read_split(split_name: str, all_phrases: bool = False) -> Samples:
        trees = [list(_parse_phrases(line)) for line in _read_lines(f"sst/{split_name}.txt")]
        if all_phrases:
            samples = list(dict.fromkeys(phrase for tree in trees for phrase in tree))
        else:
            samples = [tree[-1] for tree in trees]
        if not binary:
            return samples
        return [(text, str(int(label > "2"))) for text, label in samples if label != "2"]

    train = read_split("train", train_on_phrases)
    return _build_corpus(train, read_split("test"), read_split("dev"))


def _load_nlupp() -> Corpus:
    """Load NLU++ in its authors' "large" setup: each pair of the 20 folds is the test set once."""
    folds = [json.loads(read_file(f"nlupp/fold{index}.json")) for index in range(20)]
    records = [record for fold in folds for record in fold]
    pair_ids = np.repeat(np.arange(20) // 2, [len(fold) for fold in folds])
    return Corpus(
        np.array([record["text"] for record in records], dtype=object),
        MultiLabelBinarizer().fit_transform(record.get("intents", []) for record in records),
        [(np.flatnonzero(pair_ids != i), np.flatnonzero(pair_ids == i)) for i in range(10)],
    )


def _load_names() -> Corpus:
    """Label each surname with its first language. Scottish would be nearly empty and is omitted."""
    languages: dict[str, str] = {}
    for filename in sorted(name for name in MANIFEST if name.startswith("names/")):
        for line in _read_lines(filename):
            languages.setdefault(line.strip(), Path(filename).stem)
    return _build_split_corpus(list(languages.items()), 13_000)


def _load_afrisenti(language: str) -> Corpus:
    return _build_split_corpus(_read_text_tab_label(f"afrisenti/{language}.tsv")[1:], 0.7)


def load_hint3(chatbot: str) -> tuple[Corpus, list[str]]:
    """Return the in-scope corpus and the out-of-scope test texts."""
    train, test = (
        _read_csv(f"hint3/{chatbot}_{split}.csv", "sentence", "label") for split in SPLIT_NAMES
    )
    in_scope = [(text, label) for text, label in test if label != OUT_OF_SCOPE_LABEL]
    out_of_scope = [text for text, label in test if label == OUT_OF_SCOPE_LABEL]
    return _build_corpus(train, in_scope), out_of_scope


CORPORA: dict[str, Callable[[], Corpus]] = {
    "mr": lambda: _build_corpus(_read_digit_and_text("mr/rt-polarity.all")),
    "sst1": partial(_load_sst, binary=False),
    "sst2": partial(_load_sst, binary=True),
    "sst1-phrases": partial(_load_sst, binary=False, train_on_phrases=True),
    "sst2-phrases": partial(_load_sst, binary=True, train_on_phrases=True),
    "subj": lambda: _build_corpus(_read_digit_and_text("subj/subj.all")),
    "trec": lambda: _build_corpus(
        *(_read_digit_and_text(f"trec/TREC.{split}.all") for split in SPLIT_NAMES)
    ),
    "cr": lambda: _build_corpus(_read_digit_and_text("cr/custrev.all")),
    "mpqa": lambda: _build_corpus(_read_digit_and_text("mpqa/mpqa.all")),
    "banking77": lambda: _build_corpus(
        *(_read_csv(f"banking77/{split}.csv", "text", "category") for split in SPLIT_NAMES)
    ),
    "r8": lambda: _build_corpus(
        *(_read_label_tab_text(f"r8/{split}.txt") for split in SPLIT_NAMES)
    ),
    "thucnews": lambda: _build_corpus(
        *(_read_text_tab_label(f"thucnews/{split}.txt") for split in ("dev", "test"))
    ),
    "waimai": lambda: _build_corpus(_read_csv("waimai/waimai_10k.csv", "review", "label")),
    "csldcp": lambda: _build_corpus(
        _read_json_lines("csldcp/train_few_all.json", "content", "label"),
        _read_json_lines("csldcp/test_public.json", "content", "label"),
    ),
    "nlupp": _load_nlupp,
    "names": _load_names,
    "amharic": partial(_load_afrisenti, "amh"),
    "kinyarwanda": partial(_load_afrisenti, "kin"),
    "curekart": lambda: load_hint3("curekart")[0],
    "powerplay11": lambda: load_hint3("powerplay11")[0],
    "typos": lambda: replace(CORPORA["banking77"](), has_typos=True),
}


def load_split(dataset: str) -> tuple[list, ...]:
    """Return (X_train, y_train, X_test, y_test) of the first split of ``dataset``, as lists."""
    corpus = CORPORA[dataset]()
    arrays = corpus.texts, corpus.labels
    return tuple(array[indices].tolist() for indices in corpus.get_splits()[0] for array in arrays)


def add_typos(texts: np.ndarray) -> list[str]:
    """Delete, transpose or substitute a letter in 25% of the words of four or more letters."""
    rng = np.random.default_rng(0)

    def corrupt_word(match: re.Match) -> str:
        word = match[0]
        if rng.random() >= 0.25:
            return word
        index = rng.integers(len(word) - 1)
        first, second = word[index : index + 2]
        edits = [second, second + first, rng.choice(list(ascii_lowercase)) + second]
        return word[:index] + edits[rng.integers(3)] + word[index + 2 :]

    return [re.sub("[A-Za-z]{4,}", corrupt_word, text) for text in texts]


# The generators below are for timing and memory benchmarks only, not for accuracy.


def make_long_documents(n_documents: int = 1000, n_words: int = 500) -> Corpus:
    """Concatenate same-label sentences from MR and Subj into documents of ``n_words`` words."""
    rng, samples = np.random.default_rng(0), []
    for name in ("mr", "subj"):
        corpus = CORPORA[name]()
        for label in rng.choice(["0", "1"], n_documents // 2):
            sentences = rng.choice(corpus.texts[corpus.labels == label], n_words // 10)
            words = " ".join(sentences).split()[:n_words]
            samples.append((" ".join(words), name + label))
    return _build_corpus(samples)


def make_words(n_words: int) -> np.ndarray:
    """Return ``n_words`` unique random words of 3 to 10 letters."""
    rng, words = np.random.default_rng(0), {}
    while len(words) < n_words:
        strings = rng.choice(list(ascii_lowercase), (n_words, 10)).view("U10").ravel()
        lengths = rng.integers(3, 11, n_words)
        words |= dict.fromkeys(str(word[:n]) for word, n in zip(strings, lengths, strict=True))
    return np.array(list(words)[:n_words], dtype=object)


def make_texts(
    words: np.ndarray, n_texts: int, n_classes: int = 2, seed: int = 0
) -> tuple[list[str], np.ndarray]:
    """Return texts of 4 to 20 Zipf-distributed words, and labels determined by the first word."""
    rng = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, len(words) + 1)
    ranks = rng.choice(len(words), (n_texts, 20), p=frequencies / frequencies.sum())
    lengths = rng.integers(4, 21, n_texts)
    texts = [" ".join(words[row[:n]]) for row, n in zip(ranks, lengths, strict=True)]
    return texts, ranks[:, 0] % n_classes
