"""Knowledge distillation: a student trained on a teacher's soft labels for unlabeled texts."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.base import clone
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, normalize
from sklearn.utils import check_array, check_consistent_length
from tqdm.auto import tqdm

from sk_textcnn.estimators import parameters
from sk_textcnn.estimators.baselines import Ngrams, make_logistic_regression
from sk_textcnn.estimators.fitting import SoftLabels, uses_validation_split
from sk_textcnn.estimators.serialization import find_steps
from sk_textcnn.estimators.targets import check_labels, encode_targets, find_classes
from sk_textcnn.inference.labels import LabelEncoding, TargetFormat
from sk_textcnn.text.inputs import JoinedTexts, check_texts
from sk_textcnn.text.pre_tokenization import PreTokenizer
from sk_textcnn.tools.comparison import group_duplicates
from sk_textcnn.training import dataset
from sk_textcnn.training.calibration import compute_holdout_fraction
from sk_textcnn.utils import import_extra
from sk_textcnn.utils.param_validation import check_parameters, make_generator

LABELED_FRACTION = 0.2  # Labeled samples are repeated until they are this fraction of all samples.
MAX_REPEATS = 10
TEACHER_BATCH_SIZE = 256
INVERSE_PENALTY = 30  # On unit-length vectors, scikit-learn's default C=1 is underconfident.
COLUMN_CHECK_SAMPLES, COLUMN_CHECK_Z_SCORE = 4000, 3


@dataclass(frozen=True)
class LabeledSamples:
    texts: list[str]
    targets: np.ndarray  # Class indices, or an indicator matrix for multi-label data.
    classes: LabelEncoding
    is_holdout: np.ndarray  # (n_samples,) bool: the samples that calibrate the student.

    @property
    def indicator(self) -> np.ndarray:
        if self.classes.multilabel:
            return self.targets
        return self.targets[:, None] == np.arange(len(self.classes))

    def fit_teacher(self, teacher: Any, indices: np.ndarray) -> Any:
        y = self.targets if self.classes.multilabel else self.classes.values[self.targets]
        teacher = clone(teacher, safe=False)
        teacher.fit([self.texts[index] for index in indices], y[indices])
        return teacher


def distill(
    student: Any, texts: Any, labels: Any, *, unlabelled: Any, teacher: Any, verbose: bool = True
) -> Any:
    """Fit a clone of ``student`` on labeled texts, and on a teacher's soft labels for others.

    Parameters
    ----------
    student : TextCNNClassifier, or Pipeline of a Tokenizer and one
        It is not modified.
    texts, labels
        The labeled samples, as ``fit`` takes them.
    unlabelled : iterable of str, or table with the text columns of ``texts``
        Texts from the same distribution. With more, the student gets closer to the teacher.
    teacher : str, classifier or array of shape (n_unlabelled, n_classes)
        A sentence-transformers model's name or directory, which needs that extra; logistic
        regression is fitted on its embeddings. Or a classifier with ``predict_proba`` on raw texts;
        if it is unfitted, clones are fitted on the labeled samples. Or precomputed probabilities,
        with columns in the order of the sorted labels, or named in a data frame.
    verbose : bool, default=True
        Show the teacher's progress.

    Returns
    -------
    The fitted clone, with probabilities calibrated on the true labels.

    Examples
    --------
    >>> from sk_textcnn import TextCNNClassifier
    >>> unlabeled = {"unlabelled": ["superb", "dreadful"], "teacher": [[0.1, 0.9], [0.9, 0.1]]}
    >>> student = distill(TextCNNClassifier(random_state=0), ["good", "bad"], [1, 0], **unlabeled)
    >>> student.predict(["superb", "dreadful"]).tolist()
    [1, 0]
    """
    student = clone(student)
    steps = find_steps(student)
    check_parameters(steps.classifier, parameters.CONSTRAINTS)  # Fail before the teacher runs.
    texts, labels = check_texts(texts), check_labels(labels)
    unlabeled = check_texts(unlabelled, texts.column_names)
    check_consistent_length(texts, labels.array)
    classes = find_classes(labels)
    targets, classifier = encode_targets(classes, labels), steps.classifier
    groups = group_duplicates(texts, targets)
    fraction = compute_holdout_fraction(dataset.count_groups(groups)) if classifier.calibrate else 0
    fraction = classifier.validation_fraction if uses_validation_split(classifier) else fraction
    rng = make_generator(classifier.random_state)
    is_holdout = dataset.select_holdout(groups, targets, fraction, rng)
    labeled = LabeledSamples(texts, targets, classes, is_holdout)
    final, initial = _predict_soft_labels(teacher, labeled, unlabeled, verbose)

    labeled_texts = set(texts)  # A true label takes precedence over the teacher's.
    new_indices = [index for index, text in enumerate(unlabeled) if text not in labeled_texts]
    n_repeats = round(len(new_indices) / len(texts) * LABELED_FRACTION / (1 - LABELED_FRACTION))
    repeated = np.tile(np.arange(len(texts)), np.clip(n_repeats, 1, MAX_REPEATS))
    all_texts = JoinedTexts((texts[index] for index in repeated), texts.column_names)
    all_texts.extend(unlabeled[index] for index in new_indices)
    indicator = labeled.indicator[repeated]
    final, initial = np.r_[indicator, final[new_indices]], np.r_[indicator, initial[new_indices]]
    soft_labels = SoftLabels(final, np.pad(is_holdout[repeated], (0, len(new_indices))), initial)

    # Hard labels in the caller's format determine the student's classes_ and class weights.
    if labels.format == TargetFormat.VALUES:
        hard_labels = classes.values[final.argmax(axis=1)]
    else:
        hard_labels = classes.predict_indicator(final - 0.5).astype(np.int8)
    X = student[0].fit_transform(all_texts) if steps.tokenizer else all_texts
    steps.classifier._train(X, replace(labels, array=hard_labels), soft_labels=soft_labels)
    return student


def _predict_soft_labels(
    teacher: Any, labeled: LabeledSamples, unlabeled: list[str], verbose: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the teacher's probabilities twice, each of shape (n_unlabeled, n_classes).

    If the teacher is fitted here, the second array is from a fit without the calibration holdout.
    """
    classes = labeled.classes
    if isinstance(teacher, str):
        teacher = _make_sentence_classifier(teacher, labeled, verbose)
    if not hasattr(teacher, "predict_proba"):
        if hasattr(teacher, "fit") or not np.ndim(teacher):
            raise ValueError(
                "teacher must be a sentence-transformers name, a classifier with predict_proba, or "
                f"probabilities for the unlabeled texts; got {teacher!r:.80}."
            )
        order = _get_column_order(getattr(teacher, "columns", None), classes)
        probabilities = _check_probabilities(teacher, len(unlabeled), classes)[:, order]
        _check_column_order(probabilities, labeled, unlabeled)
        return probabilities, probabilities

    teachers = [teacher]
    if not _is_fitted(teacher, labeled.texts[:1]):
        teachers = [labeled.fit_teacher(teacher, np.arange(len(labeled.texts)))]
        if labeled.is_holdout.any():
            teachers.append(labeled.fit_teacher(teacher, np.flatnonzero(~labeled.is_holdout)))
    order = _get_column_order(getattr(teachers[0], "classes_", None), classes)

    def predict_batch(batch: list[str]) -> np.ndarray:  # (n_texts, n_teachers, n_classes)
        outputs = [fitted.predict_proba(batch) for fitted in teachers]
        return np.stack([_check_probabilities(x, len(batch), classes) for x in outputs], axis=1)

    probabilities = _map_batches(predict_batch, unlabeled, "Teacher labeling", verbose)[:, :, order]
    if not hasattr(teacher, "classes_") and teachers[0] is teacher:
        _check_column_order(probabilities[:, 0], labeled, unlabeled)
    return probabilities[:, 0], probabilities[:, -1]


def _make_sentence_classifier(name: str, labeled: LabeledSamples, verbose: bool) -> Pipeline:
    """Return logistic regression on sentence embeddings. Its clones share an embedding cache."""
    library = import_extra("sentence_transformers", extra="sentence-transformers")
    logging = import_extra("transformers.utils.logging", extra="sentence-transformers")
    was_progress_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = library.SentenceTransformer(name.removeprefix("hf:"))
    finally:
        if was_progress_enabled:
            logging.enable_progress_bar()
    encode = partial(model.encode, normalize_embeddings=True, show_progress_bar=False)
    embeddings = _map_batches(encode, labeled.texts, "Teacher training", verbose)
    embedding_by_text = dict(zip(labeled.texts, embeddings, strict=True))
    encode_batch = lru_cache(1)(lambda texts: encode(list(texts)))

    def embed_texts(texts: list[str]) -> np.ndarray:
        if all(text in embedding_by_text for text in texts):
            return np.array([embedding_by_text[text] for text in texts])
        return encode_batch(tuple(texts))

    head = make_logistic_regression(INVERSE_PENALTY, max_iter=1000)
    head = OneVsRestClassifier(head) if labeled.classes.multilabel else head
    return make_pipeline(FunctionTransformer(embed_texts), head)


def _is_fitted(teacher: Any, texts: list[str]) -> bool:
    """Test by predicting, since ``check_is_fitted`` covers only scikit-learn's estimators."""
    try:
        teacher.predict_proba(texts)
    except Exception:
        if hasattr(teacher, "classes_") or not hasattr(teacher, "fit"):
            raise
        return False
    return True


def _get_column_order(columns: Any, classes: LabelEncoding) -> Any:
    """Return the index that puts the teacher's ``columns`` in the order of ``classes``."""
    if columns is None or isinstance(getattr(columns, "start", None), int):  # pandas' RangeIndex.
        return slice(None)
    actual, expected = np.array(list(columns)).tolist(), classes.values.tolist()
    if len(actual) == len(expected) and set(actual) == set(expected):
        return list(map(actual.index, expected))
    if classes.format != TargetFormat.VALUES and actual == list(range(len(expected))):
        return slice(None)
    raise ValueError(f"The teacher's classes are {actual!r:.200}; expected {expected!r:.200}.")


def _check_column_order(soft_labels: np.ndarray, labeled: LabeledSamples, texts: list[str]) -> None:
    """Warn if permuted columns agree significantly better with a TF-IDF centroid classifier."""
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(len(x))[:COLUMN_CHECK_SAMPLES] for x in (labeled.texts, texts))
    vectorizer = Ngrams(tokenizer=PreTokenizer(), token_pattern=None, lowercase=False)
    X = vectorizer.fit_transform([labeled.texts[i] for i in train] + [texts[i] for i in test])
    centroids = normalize(X[: len(train)].T @ labeled.indicator[train].astype(float), axis=0)
    reference, actual = X[len(train) :] @ centroids, soft_labels[test]
    reference, actual = reference - reference.mean(axis=0), actual - actual.mean(axis=0)

    # The even rows select the permutation, and the odd rows test it.
    order = linear_sum_assignment(reference[::2].T @ actual[::2], maximize=True)[1]
    gains = (reference * (actual[:, order] - actual))[1::2].sum(axis=1)
    if gains.sum() > COLUMN_CHECK_Z_SCORE * np.linalg.norm(gains):
        names = labeled.classes.values
        warnings.warn(
            f"The teacher's columns are read as {names.tolist()!r:.200}, but the "
            f"labeled samples suggest {names[order.argsort()].tolist()!r:.200}. Put them in the "
            "order of the sorted labels, or name them in a data frame.",
            stacklevel=4,
        )


def _check_probabilities(probabilities: Any, n_texts: int, classes: LabelEncoding) -> np.ndarray:
    if np.shape(probabilities) != (n_texts, len(classes)):
        raise ValueError(
            f"The teacher's probabilities must have shape {(n_texts, len(classes))}, a row for "
            f"each unlabeled text and a column for each class; got {np.shape(probabilities)}."
        )
    matrix = check_array(probabilities, dtype=np.float32, input_name="teacher")
    sums = 1 if classes.multilabel else matrix.sum(axis=1, keepdims=True)
    if matrix.min() < 0 or matrix.max() > 1.001 or not np.allclose(sums, 1, atol=0.05):
        raise ValueError(
            "The teacher's probabilities must be from 0 to 1 and, unless the data is multi-label, "
            f"sum to 1 in each row; got values from {matrix.min():g} to {matrix.max():g}."
        )
    return matrix / sums


def _map_batches(function: Callable, texts: list[str], title: str, verbose: bool) -> np.ndarray:
    """Apply ``function`` to batches of similar length, which minimizes padding."""
    order, results = np.argsort(list(map(len, texts)), kind="stable"), []
    with tqdm(desc=title, total=len(texts), unit=" texts", disable=not verbose) as progress:
        for indices in np.split(order, range(TEACHER_BATCH_SIZE, len(texts), TEACHER_BATCH_SIZE)):
            results.append(function([texts[index] for index in indices]))
            progress.update(len(indices))
    return np.concatenate(results)[np.argsort(order)]
