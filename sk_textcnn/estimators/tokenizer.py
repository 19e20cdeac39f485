"""The scikit-learn transformer from texts to token ids."""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.callback import with_callbacks
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags

from sk_textcnn.estimators import TextEstimatorMixin, check_fitted, clone_sharing, token_ids
from sk_textcnn.estimators.token_ids import IdReader
from sk_textcnn.text.encoder import TextEncoder
from sk_textcnn.text.inputs import get_column_names, iter_text_blocks, to_feature_names
from sk_textcnn.text.normalization import EDITION
from sk_textcnn.text.pre_tokenization import SPLITTING_CONSTRAINTS, WORD_LIST, PreTokenizer
from sk_textcnn.text.scanner import Corpus
from sk_textcnn.text.vocabulary import BYTE_TOKENS, SPECIAL_TOKENS, Vocabulary, select_words
from sk_textcnn.utils import param_validation as constraints
from sk_textcnn.utils.ragged import Ragged
from sk_textcnn.vectors.loading import is_trained_on_corpus, open_vectors
from sk_textcnn.vectors.sources import match_vectors

MIN_COVERAGE = 0.5

type IdArray = np.ndarray | sparse.csr_array | pd.DataFrame

_VECTOR_SOURCE = constraints.Constraint(
    "a path, a name, a mapping, a KeyedVectors",
    lambda value: isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "index_to_key"),
)
_VECTOR_SOURCE_LIST = constraints.Constraint(
    "a non-empty list of those",
    lambda v: isinstance(v, list | tuple) and len(v) > 0 and all(map(_VECTOR_SOURCE.accepts, v)),
)
_CONSTRAINTS = {
    **{name: value for name, value in SPLITTING_CONSTRAINTS.items() if name != "edition"},
    "stop_words": constraints.one_of("english") | WORD_LIST | constraints.NONE,
    "user_words": WORD_LIST | constraints.NONE,
    "min_count": constraints.POSITIVE_INT,
    "max_words": constraints.POSITIVE_INT | constraints.NONE,
    "max_length": constraints.POSITIVE_INT | constraints.NONE,
    "vectors": _VECTOR_SOURCE | _VECTOR_SOURCE_LIST | constraints.NONE,
    "max_vectors": constraints.NON_NEGATIVE_INT | constraints.NONE,
    "sparse_output": constraints.AUTO | constraints.BOOLEAN,
    "n_jobs": constraints.N_JOBS,
    "random_state": constraints.RANDOM_STATE,
}


# scikit-learn's own output wrapper needs a fixed number of columns.
class Tokenizer(TextEstimatorMixin, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Turn English, Chinese or mixed texts into rows of word ids.

    Id 0 is padding. An out-of-vocabulary (OOV) token is id 1 followed by the ids of its UTF-8 bytes
    (byte fallback). Several text columns are joined in order, separated by a space.

    Parameters
    ----------
    analyzer : {"word", "char", "whitespace"} or callable, default="word"
        ``"word"`` segments runs of Han characters and splits the rest into words, punctuation and
        emoji. ``"char"`` splits into grapheme clusters, and ``"whitespace"`` at whitespace. A
        callable receives each normalized text and returns its words.
    segmenter : {"vocabulary", "jieba", "rjieba"}, default="vocabulary"
        With ``"vocabulary"``, jieba runs only in ``fit``, and texts are segmented by longest match
        against the words that it found three times or more. ``"jieba"`` segments every text with
        jieba, and ``"rjieba"`` (an extra) with its Rust port.
    lowercase : bool, default=True
        Convert texts to lowercase.
    strip_accents : {"unicode", "ascii"}, default=None
        Remove diacritics after lowercasing, as scikit-learn's vectorizers do, and map ``đ`` to
        ``d``. ``"ascii"`` also removes every other character that has no ASCII form.
    stop_words : "english" or list of str, default=None
        Words to remove. scikit-learn's English list includes "not", which harms sentiment tasks.
    user_words : list of str, default=None
        Words to keep whole in this tokenizer, such as ``"c++"`` or ``"new york"``. A Chinese word
        or jieba dictionary line is added to the segmenter, as by jieba's ``add_word``.
    min_count : int, default=1
        Training words with fewer occurrences are left out of the vocabulary.
    max_words : int, default=None
        Keep this many of the most frequent training words. Ties are broken by code point.
    max_length : int, default=None
        The width of every row. The byte ids of OOV tokens are dropped before any token is.
        ``None`` truncates nothing and pads to the longest row.
    vectors : path, str, KeyedVectors, mapping or list of those, default=None
        Pretrained word vectors: ``"english"``, ``"chinese"`` or ``"multilingual"``, which download
        once; another Hugging Face model; a word2vec, GloVe, fastText or gensim file; a gensim-data
        name; or ``"word2vec"`` or ``"fasttext"`` to train them on the training texts. A list
        concatenates its sources' vectors, each rescaled to the root mean square of the first.
    max_vectors : int or None, default=100_000
        Add this many of each source's first words to the vocabulary, so that words absent from the
        training texts have vectors. ``None`` adds all.
    sparse_output : bool or "auto", default="auto"
        ``False`` returns a dense padded array, of at most 2**30 ids. ``True`` returns a
        ``scipy.sparse.csr_array`` of the same shape and ids, with implicit padding. ``"auto"`` is
        dense unless the array has over 2**22 entries, of which over 7/8 are padding; once
        ``fit_transform`` has returned CSR, so does ``transform``. pandas output is always dense.
    n_jobs : int, default=None
        Threads for ``transform``; ``None`` uses all cores. Above 50,000 texts, also the number of
        processes for ``fit``, for jieba and for a callable analyzer.
    random_state : int or NumPy generator, default=None
        Seeds the training of ``"word2vec"`` and ``"fasttext"`` vectors.

    Attributes
    ----------
    vocabulary_ : dict
        Each word's id, between ``"<pad>"`` and ``"<unk>"`` at the start and 256 bytes at the end.
    vectors_ : ndarray of shape (len(vocabulary_), dim) or None
        Each id's pretrained vector, or zeros where it has none.
    coverage_ : float or None
        The fraction of in-vocabulary training tokens that have a pretrained vector.
    feature_names_in_ : ndarray of str
        The text columns, if ``fit`` received a data frame. ``transform`` selects them by name.

    Examples
    --------
    >>> tokenizer = Tokenizer().fit(["good food", "good wine"])
    >>> tokenizer.transform(["Good ox", "wine"]).tolist()
    [[2, 1, 116, 125], [4, 0, 0, 0]]
    >>> tokenizer.tokenize("Don't miss 这家餐厅!")
    ['do', "n't", 'miss', '这家', '餐厅', '!']
    """

    _is_fit_output_sparse = False

    __module__ = "sk_textcnn"  # The public path, which skops and pickle record.

    def __init__(
        self,
        *,
        analyzer: str | Callable[[str], Iterable[str]] = "word",
        segmenter: str = "vocabulary",
        lowercase: bool = True,
        strip_accents: str | None = None,
        stop_words: str | Collection[str] | None = None,
        user_words: Collection[str] | None = None,
        min_count: int = 1,
        max_words: int | None = None,
        max_length: int | None = None,
        vectors: Any = None,
        max_vectors: int | None = 100_000,
        sparse_output: bool | str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.analyzer = analyzer
        self.segmenter = segmenter
        self.lowercase = lowercase
        self.strip_accents = strip_accents
        self.stop_words = stop_words
        self.user_words = user_words
        self.min_count = min_count
        self.max_words = max_words
        self.max_length = max_length
        self.vectors = vectors
        self.max_vectors = max_vectors
        self.sparse_output = sparse_output
        self.n_jobs = n_jobs
        self.random_state = random_state

    @classmethod
    def from_vocabulary(
        cls, words: Sequence[str], *, edition: int = EDITION, **params: Any
    ) -> Self:
        """Return a fitted tokenizer with ``words`` in id order, as ``export_onnx`` lists them.

        ``edition`` selects the tokenization rules: 1 for release 0.1, 2 for 0.2 and 3 for 0.3.
        """
        WORD_LIST.check("words", words)
        vocabulary = Vocabulary.from_words(list(words))
        if (prefix := tuple(vocabulary.words[: len(SPECIAL_TOKENS)])) != SPECIAL_TOKENS:
            raise ValueError(f"words must begin with {SPECIAL_TOKENS}; got {list(prefix)!r:.80}.")
        tokenizer = cls(**params)
        pre_tokenizer = tokenizer._make_pre_tokenizer(edition)
        tokenizer.encoder_ = TextEncoder(pre_tokenizer, vocabulary, tokenizer.max_length)
        tokenizer.coverage_ = None
        return tokenizer

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the vocabulary, reading ``X`` once."""
        pre_tokenizer = self._make_pre_tokenizer()
        blocks = (segmented for _, segmented in self._split_blocks(pre_tokenizer, X))
        self._fit_encoder(pre_tokenizer, blocks, X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> IdArray:
        """``fit`` then ``transform``, splitting each text once."""
        ids = self._format_output(self._fit_encode(X), X)
        # A ColumnTransformer that was fitted on sparse output fails on dense output.
        self._is_fit_output_sparse = sparse.issparse(ids)
        return ids

    def transform(self, X: Any) -> IdArray:
        """Return one row of ``int32`` ids for each text: dense or CSR, by ``sparse_output``."""
        check_fitted(self, "encoder_")
        encode = partial(self.encoder_.encode_parallel, n_jobs=self.n_jobs)
        is_compiled = self.segmenter == "vocabulary" and not callable(self.analyzer)
        texts = iter_text_blocks(X, self.encoder_.column_names)
        blocks = map(encode, texts) if is_compiled else self._map_blocks(encode, texts)
        return self._format_output(Ragged.concatenate(blocks), X)

    def inverse_transform(self, X: Any) -> list[list[str]]:
        """Return the words of each row of ids. OOV tokens are decoded from their byte ids."""
        check_fitted(self, "encoder_")
        ids = IdReader(self.encoder_).read_ids(X)
        rows = np.split(ids.values, ids.offsets[1:-1])
        return [self.encoder_.vocabulary.to_words(row.tolist()) for row in rows]

    def tokenize(self, text: str) -> list[str]:
        """Return the words that ``fit`` would find in ``text``. The tokenizer may be unfitted."""
        constraints.instance_of("one string", str).check("text", text)
        edition = self.encoder_.pre_tokenizer.edition if hasattr(self, "encoder_") else EDITION
        (words,) = _split_texts(self._make_pre_tokenizer(edition), [text])[1]
        return words

    @property
    def vocabulary_(self) -> dict[str, int]:
        check_fitted(self, "encoder_")
        return self.encoder_.vocabulary.ids

    @property
    def vectors_(self) -> np.ndarray | None:
        check_fitted(self, "encoder_")
        return self.encoder_.pretrained.matrix if self.encoder_.pretrained else None

    @property
    def feature_names_in_(self) -> np.ndarray:
        return to_feature_names(self.encoder_.column_names)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each output column. Requires ``max_length``."""
        check_fitted(self, "encoder_")
        if self.encoder_.max_length is None:
            # ColumnTransformer matches this message and continues without names.
            raise AttributeError(
                "Tokenizer does not provide get_feature_names_out unless max_length is set."
            )
        names = token_ids.name_columns(self.encoder_, self.encoder_.max_length)
        return np.array(names, dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the output container. ``"polars"`` gives an array, which keeps the vocabulary."""
        constraint = constraints.one_of("default", "pandas", "polars") | constraints.NONE
        constraint.check("transform", transform)
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # clone() copies this name.
        return self

    def _make_pre_tokenizer(self, edition: int = EDITION) -> PreTokenizer:
        SPLITTING_CONSTRAINTS["edition"].check("edition", edition)
        constraints.check_parameters(self, _CONSTRAINTS)
        stop_words = ENGLISH_STOP_WORDS if isinstance(self.stop_words, str) else self.stop_words
        settings = self.analyzer, self.segmenter, self.lowercase, stop_words, self.user_words
        return PreTokenizer(*settings, edition, self.strip_accents)

    def _split_blocks(self, pre_tokenizer: PreTokenizer, X: Any) -> Iterator[tuple[Corpus, Corpus]]:
        return self._map_blocks(partial(_split_texts, pre_tokenizer), iter_text_blocks(X))

    def _map_blocks(self, function: Callable[..., Any], blocks: Iterator[Any]) -> Iterator[Any]:
        first_blocks = list(islice(blocks, 2))
        blocks = chain(first_blocks, blocks)
        if self.n_jobs is None or len(first_blocks) == 1:  # Too little work to start processes.
            return map(function, blocks)
        return Parallel(self.n_jobs, return_as="generator")(map(delayed(function), blocks))

    def _fit_encode(self, X: Any) -> Ragged:
        pre_tokenizer = self._make_pre_tokenizer()
        blocks, segmented = zip(*self._split_blocks(pre_tokenizer, X), strict=True)
        self._fit_encoder(pre_tokenizer, segmented, X)
        return Ragged.concatenate(map(self.encoder_.encode_corpus, blocks))

    @with_callbacks
    def _fit_encoder(self, pre_tokenizer: PreTokenizer, blocks: Iterable[Corpus], X: Any) -> None:
        context = self._init_callback_context().call_on_fit_task_begin(estimator=self, X=X)
        corpus = list(blocks) if is_trained_on_corpus(self.vectors) else []
        counts: Counter[str] = Counter()
        for block in corpus or blocks:
            counts.update(block.count_words())
        words = select_words(counts, self.min_count, self.max_words, pre_tokenizer)
        pretrained = None
        if self.vectors is not None:
            sources = open_vectors(self.vectors, corpus, self.random_state)
            words, pretrained = match_vectors(sources, words, pre_tokenizer, self.max_vectors)
        vocabulary, names = Vocabulary.from_words([*words, *BYTE_TOKENS]), get_column_names(X)
        self.encoder_ = TextEncoder(pre_tokenizer, vocabulary, self.max_length, pretrained, names)
        self._is_fit_output_sparse = False
        self.coverage_ = pretrained and _check_coverage(counts, words, pretrained.has_vector)
        context.call_on_fit_task_end(estimator=self, X=X, reconstruction_attributes={})

    def _format_output(self, ids: Ragged, X: Any) -> IdArray:
        output_config = getattr(self, "_sklearn_output_config", {})
        if output_config.get("transform", get_config()["transform_output"]) != "pandas":
            stays_sparse = self.sparse_output == "auto" and self._is_fit_output_sparse
            return token_ids.to_array(self.encoder_, ids, stays_sparse or self.sparse_output)
        if self.sparse_output not in ("auto", False):
            raise ValueError(
                "pandas output does not support sparse_output=True. Set sparse_output='auto', or "
                "call set_output(transform='default')."
            )
        index = X.index if isinstance(X, pd.Series | pd.DataFrame) else None
        return token_ids.to_frame(self.encoder_, ids, index)

    def __sklearn_clone__(self) -> Self:
        # Both are read-only. Vectors may be gigabytes, and an analyzer may hold a lock.
        return clone_sharing(self, "vectors", "analyzer")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        tags.transformer_tags.preserves_dtype = []
        return tags


def _split_texts(pre_tokenizer: PreTokenizer, texts: list[str]) -> tuple[Corpus, Corpus]:
    """Return the texts with Han runs whole, for encoding, and segmented, for counting."""
    corpus = Corpus.from_texts(pre_tokenizer, texts)
    return corpus, corpus.segment_han_runs(pre_tokenizer)


def is_frozen(step: Any) -> bool:
    return isinstance(step, FrozenEstimator)


def unwrap_frozen(step: Any) -> Any:
    return unwrap_frozen(step.estimator) if is_frozen(step) else step


def copy_fitted_tokenizer(tokenizer: Any) -> Tokenizer | None:
    """Return a copy that refitting ``tokenizer`` does not affect, or None if it is unfitted."""
    if is_frozen(tokenizer):
        check_fitted(unwrap_frozen(tokenizer), "encoder_")
    return copy.copy(unwrap_frozen(tokenizer)) if hasattr(tokenizer, "encoder_") else None


def _check_coverage(counts: Counter[str], words: list[str], has_vector: np.ndarray) -> float:
    covered = sum(counts[words[index]] for index in np.flatnonzero(has_vector))
    coverage = covered / max(sum(counts[word] for word in words), 1)
    if coverage < MIN_COVERAGE:
        warnings.warn(
            f"The vectors cover only {coverage:.0%} of the training tokens. Check that they are "
            "for this language, and for the same unit (words or characters) as the analyzer.",
            stacklevel=2,
        )
    return coverage
