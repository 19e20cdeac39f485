import importlib.util

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from tasks import compute_overconfidence, make_classifier, make_topic_dataset

from sk_textcnn import Predictor, Tokenizer, distill, explain, make_baseline, save
from sk_textcnn.estimators.classifier import TextCNNClassifier


@pytest.fixture(scope="module")
def teacher(texts, labels):
    return make_baseline("lr").fit(texts, labels)


@pytest.fixture
def run_distill(make_cnn, texts, labels):
    def run_distill(teacher, student=None, y=labels):
        unlabeled = iter(texts[80:])
        student = student or make_cnn()
        return distill(
            student, texts[:80], y[:80], unlabelled=unlabeled, teacher=teacher, verbose=False
        )

    return run_distill


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_student_learns_from_soft_labels(
    make_cnn, run_distill, teacher, texts, labels, tmp_path, in_pipeline
):
    student = make_pipeline(Tokenizer(), make_cnn()) if in_pipeline else make_cnn()
    distilled = run_distill(teacher, student)
    assert not hasattr(student, "classes_")
    baseline = student.fit(texts[:80], labels[:80])
    assert (
        baseline.score(texts[80:], labels[80:])
        < 0.8
        < 0.95
        < distilled.score(texts[80:], labels[80:])
    )
    save(distilled, tmp_path / "model")
    assert_allclose(
        Predictor.load(tmp_path / "model").predict_proba(texts), distilled.predict_proba(texts)
    )
    assert explain(distilled, texts[:1])[0].label == labels[0]


def test_teacher_formats_are_equivalent(run_distill, texts, labels):
    fitted = make_baseline("lr").fit(texts[:80], labels[:80])
    probabilities = fitted.predict_proba(texts[80:])
    frame = pd.DataFrame(probabilities, columns=fitted.classes_).iloc[:, [2, 0, 3, 1]]
    expected = run_distill(fitted).predict_proba(texts)
    for form in (
        (unfitted := make_baseline("lr")),
        probabilities,
        probabilities.tolist(),
        frame,
        pd.DataFrame(probabilities),
    ):
        assert_allclose(run_distill(form).predict_proba(texts), expected, atol=1e-5)
    assert not hasattr(unfitted, "classes_")


def test_unfitted_teacher_does_not_leak_the_calibration_holdout():
    (X, y), new = (
        make_topic_dataset(4000, signal=0.12),
        make_topic_dataset(2000, signal=0.12, seed=1),
    )
    arguments = {"unlabelled": X[500:], "teacher": make_baseline("lr"), "verbose": False}
    assert (
        abs(compute_overconfidence(distill(make_classifier(), X[:500], y[:500], **arguments), *new))
        < 0.08
    )


def test_fitted_third_party_teacher_is_not_refitted(run_distill, teacher, texts):
    class ThirdPartyTeacher:
        predict_proba = teacher.predict_proba

        def fit(self, texts, labels, num_epochs):
            raise AssertionError

    assert_allclose(
        run_distill(ThirdPartyTeacher()).predict_proba(texts),
        run_distill(teacher).predict_proba(texts),
    )


def test_permuted_teacher_columns_warn(run_distill, teacher, texts):
    with pytest.warns(UserWarning, match="suggest .'sport', 'food', 'travel', 'technology'"):
        run_distill(teacher.predict_proba(texts[80:])[:, [1, 0, 3, 2]])


def test_multilabel_distillation(run_distill, texts, labels):
    label_lists = [
        [label, "english"] if text.isascii() else [label]
        for text, label in zip(texts, labels, strict=True)
    ]
    teacher = TextCNNClassifier(random_state=0, calibrate=False).fit(texts, label_lists)
    student = run_distill(teacher, TextCNNClassifier(random_state=0), label_lists)
    assert student.score(texts[80:], label_lists[80:]) > 0.8


def test_true_labels_calibrate_student_of_overconfident_teacher(make_cnn):
    rng = np.random.default_rng(0)
    cues, fillers = rng.integers(2, size=4000), rng.choice(list("abcdefgh"), (4000, 6))
    texts = [" ".join([str(cue), *rest]) for cue, rest in zip(cues, fillers, strict=True)]
    y = np.where(rng.random(4000) < 0.75, cues, 1 - cues)[:1000]
    arguments = {"unlabelled": texts[1000:], "teacher": np.eye(2)[cues[1000:]]}
    students = [
        distill(make_cnn(random_state=seed), texts[:1000], y, **arguments) for seed in range(5)
    ]
    confidence = np.mean([student.predict_proba(texts).max(axis=1) for student in students])
    assert confidence == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (make_baseline("lr").fit(["a", "b"], ["food", "news"]), "classes are .'food', 'news'."),
        (np.full((239, 4), 0.25), r"must have shape \(240, 4\)"),
        (np.full((240, 3), 1 / 3), r"must have shape \(240, 4\)"),
        (np.full((240, 4), 0.5), "sum to 1"),
        (np.full((240, 4), np.nan), "NaN"),
        (pd.DataFrame(np.full((240, 4), 0.25), columns=list("abcd")), "classes are"),
        (LinearSVC(), "a classifier with predict_proba"),
        (None, "teacher must be"),
    ],
)
def test_invalid_teacher_is_rejected_before_training(run_distill, teacher, message, monkeypatch):
    monkeypatch.delattr(TextCNNClassifier, "_train")
    with pytest.raises(ValueError, match=message):
        run_distill(teacher)


@pytest.mark.skipif(not importlib.util.find_spec("sentence_transformers"), reason="an extra")
@pytest.mark.filterwarnings("ignore")
def test_sentence_transformer_teacher_shows_progress(make_cnn, tmp_path, capsys, monkeypatch):
    from click.testing import CliRunner
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.models import StaticEmbedding
    from tokenizers import Tokenizer as HubTokenizer
    from tokenizers.models import WordLevel

    from sk_textcnn.cli import main

    monkeypatch.chdir(tmp_path)
    tokenizer = HubTokenizer(WordLevel({"good": 0, "fine": 1, "bad": 2, "poor": 3}, "good"))
    table = np.array([[1, 0], [1, 0.1], [0, 1], [0.1, 1]], np.float32)
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, table)]).save("teacher")
    unlabeled = ["fine", "poor"]
    student = distill(
        make_cnn(max_epochs=30), ["good", "bad"], [1, 0], unlabelled=unlabeled, teacher="teacher"
    )
    assert student.predict(unlabeled).tolist() == [1, 0]
    assert "Teacher labeling: 100%" in capsys.readouterr().err

    (tmp_path / "all.csv").write_text("text,label\n" + "good,1\nbad,0\n" * 2 + "fine,\npoor,\n")
    result = CliRunner().invoke(main, "train all.csv --unlabelled all.csv --teacher teacher -o m")
    assert result.exit_code == 0, result.stderr
    assert Predictor.load("m").predict(unlabeled).tolist() == ["1", "0"]
