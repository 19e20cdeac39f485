import io
import json
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import classification_report, f1_score
from tasks import make_topic_dataset

from sk_textcnn import save

pytestmark = pytest.mark.filterwarnings("always::UserWarning")


@pytest.fixture
def model(run_command, make_cnn, texts, labels):
    pd.DataFrame({"text": texts[160:], "label": labels[160:]}).to_csv("test.csv", index=False)
    save(model := make_cnn().fit(texts[:160], labels[:160]), "m")
    return model


def parse_csv(output):
    return pd.read_csv(io.StringIO(output), keep_default_na=False)


def test_metrics_match_scikit_learn(run_command, model, texts, labels):
    result = json.loads(run_command("evaluate m test.csv --json"))
    predicted = model.predict(texts[160:])
    expected = classification_report(labels[160:], predicted, output_dict=True)
    assert result["accuracy"] == pytest.approx(expected["accuracy"])
    assert result["macro_f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    for name in model.classes_:
        assert list(result["classes"][name].values()) == pytest.approx(
            list(expected[name].values())
        )
    errors = pd.DataFrame({"a": labels[160:], "b": predicted}).query("a != b").value_counts()
    worst = result["confusions"][0]
    assert errors[worst["label"], worst["prediction"]] == worst["rows"] == errors.max()
    confidence = model.predict_proba(texts[160:]).max(axis=1).mean()
    assert result["calibration"]["confidence"] == pytest.approx(confidence)


@pytest.fixture
def topic_model(run_command, make_cnn):
    """A model that is about 85% accurate, with two test files from its training distribution."""
    save(make_cnn().fit(*make_topic_dataset(1500, 3, signal=0.35)), "m")
    for seed, name in enumerate(["test.csv", "new.csv"], 1):
        X, y = make_topic_dataset(3000, 3, signal=0.35, seed=seed)
        pd.DataFrame({"text": X, "label": y}).to_csv(name, index=False)


def test_thresholds_reproduce_precision_and_coverage_in_predict(run_command, topic_model):
    report = run_command("evaluate m test.csv")
    for entry in json.loads(run_command("evaluate m test.csv --json"))["thresholds"]:
        flag = f"--min-probability {entry['threshold']}"
        assert (
            f"{flag} keeps {entry['kept']:.1%} of the rows (support: {entry['support']:,} "
            in report
        )
        rows = pd.read_csv(io.StringIO(run_command(f"predict m test.csv {flag}")))
        kept = rows.dropna(subset="prediction")
        assert 0 < len(kept) / len(rows) == pytest.approx(entry["kept"])
        assert len(kept) == entry["support"]
        assert (kept.prediction == kept.label).mean() >= entry["precision"]
        assert rows.probability.min() < entry["threshold"]


def test_thresholds_hold_on_new_samples(run_command, topic_model):
    by_label = json.loads(run_command("evaluate m test.csv --json"))["label_thresholds"]
    rows, outcomes = parse_csv(run_command("predict m new.csv")), []
    for label, entries in by_label.items():
        for entry in filter(itemgetter("support"), entries):
            kept = rows[(rows.prediction == int(label)) & (rows.probability >= entry["threshold"])]
            outcomes.append((kept.label == int(label)).mean() >= entry["precision"])
    assert len(outcomes) >= 6
    assert outcomes.count(False) <= 1


@pytest.mark.parametrize(
    ("text_count", "repeat_count", "expected_support"),
    [(28, 1, [0, 0, 0]), (29, 1, [29, 0, 0]), (299, 1, [299] * 3), (59, 6, [59, 59, 0])],
)
def test_threshold_without_enough_support_is_null(
    run_command, make_cnn, text_count, repeat_count, expected_support
):
    save(make_cnn(max_epochs=30).fit(["a", "b"], ["x", "y"]), "m")
    # The texts differ only in an out-of-vocabulary token, and every prediction is correct.
    texts = [f"a a a {chr(0xAC00 + index)}" for index in range(text_count)] * repeat_count
    pd.DataFrame({"text": texts, "label": "x"}).to_csv("test.csv")
    summary = json.loads(run_command("evaluate m test.csv --json"))
    assert summary["accuracy"] == 1
    for entries in summary["thresholds"], summary["label_thresholds"]["x"]:
        assert [entry["support"] for entry in entries] == expected_support
        assert all((entry["threshold"] is None) == (entry["support"] == 0) for entry in entries)


@pytest.mark.parametrize("template", ["{} !", "{} #{}"])
def test_near_duplicates_do_not_inflate_cross_validation(run_command, template):
    X, y = make_topic_dataset(1000, signal=0.15)
    duplicates = [template.format(text, 40_000 + index) for index, text in enumerate(X)]
    accuracies = []
    for texts, labels in (X, y), ([*X, *duplicates], [*y, *y]):
        pd.DataFrame({"text": texts, "label": labels}).to_csv("a.csv")
        output = run_command("evaluate a.csv --folds 3 --set n_filters=8 --json")
        accuracies.append(json.loads(output)["accuracy"])
    assert accuracies[0] < 0.8
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.03)


@pytest.mark.parametrize("template", ["{} {}", "error {} in order {}"])
def test_labels_that_depend_on_digits_cross_validate(run_command, template):
    codes = [404, 500, 503] * 60
    texts = [template.format(code, 1000 + index) for index, code in enumerate(codes)]
    pd.DataFrame({"text": texts, "label": codes}).to_csv("a.csv")
    output = run_command("evaluate a.csv --folds 3 --set n_filters=8 --json")
    assert json.loads(output)["accuracy"] > 0.95


def test_misclassifications_are_sorted_by_confidence_with_line_numbers(run_command, model):
    output = run_command("evaluate m test.csv --mistakes errors.csv --plot plot.png --json")
    errors, lines = pd.read_csv("errors.csv"), Path("test.csv").read_text("utf-8").splitlines()
    assert len(errors) == round(160 * (1 - json.loads(output)["accuracy"]))
    assert errors.probability.is_monotonic_decreasing
    assert all(row.text[:9] in lines[row.line - 1] for row in errors.itertuples())
    assert (errors.label != errors.prediction).all()
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert "would overwrite" in run_command("evaluate m test.csv --mistakes test.csv", fails=True)


def test_unknown_label_is_counted_and_reported(run_command, make_cnn):
    save(make_cnn(max_epochs=30).fit(["a", "b"], [1, 2]), "m")
    Path("test.csv").write_text("text,label\na,1.0\nb,2\na,news\nb,news\n")
    result = json.loads(run_command("evaluate m test.csv --json"))
    assert (result["rows"], result["accuracy"], result["unknown_labels"]) == (4, 0.5, {"news": 2})
    assert "unknown to the model, whose rows count as errors: 'news' (2)" in run_command(
        "evaluate m test.csv"
    )
    Path("test.csv").write_text("text,label\na,news\n")
    assert "no threshold reaches it" in run_command("evaluate m test.csv --plot plot.png")


WORDS = np.array(["blue", "green", "red"])
LABEL_LISTS = [
    WORDS[row == 1].tolist() for row in np.random.default_rng(0).integers(2, size=(90, 3))
]
TEXTS = [" ".join([f"a{n % 10} b{n // 10}", *names]) for n, names in enumerate(LABEL_LISTS)]


@pytest.mark.parametrize(
    ("name", "cell", "flag"),
    [
        ("a.csv", "; ".join, "--label-separator ;"),
        ("a.csv", "，".join, "--label-separator ,"),
        ("a.xlsx", " ".join, "--label-separator ' '"),
        ("a.csv", "\n".join, r"--label-separator '\n'"),
        ("a.csv", str, ""),
        ("a.csv", lambda names: str(np.array(names, object)), ""),
        ("a.jsonl", list, ""),
        ("a.parquet", list, ""),
    ],
)
def test_every_command_accepts_multilabel_data(run_command, name, cell, flag):
    frame = pd.DataFrame({"text": TEXTS, "label": list(map(cell, LABEL_LISTS))})
    writers = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
    writers["jsonl"] = lambda name: frame.to_json(name, orient="records", lines=True)
    writers[name.partition(".")[2]](name)
    if flag:
        for wrong_flag in "", "--label-separator @":
            assert "looks like a list of labels" in run_command(
                f"train {name} -o m {wrong_flag}", fails=True
            )
    assert "3 labels" in run_command(f"train {name} -o m {flag}")
    assert json.loads(run_command(f"evaluate m {name} {flag} --json"))["accuracy"] == 1
    predicted = parse_csv(run_command(f"predict m {name} --label-separator +")).prediction
    assert [sorted(filter(None, names.split("+"))) for names in predicted] == LABEL_LISTS
    if name == "a.jsonl":
        assert "Micro-F1" in run_command(f"compare {name} --folds 2 --set max_epochs=1")


def test_multilabel_misclassifications_and_confusions(run_command, make_cnn):
    save(make_cnn(max_epochs=30).fit(TEXTS, LABEL_LISTS), "m")
    Path("test.csv").write_text("text,label\na1 b1 red,red\na1 b1 red blue,red|green\n")
    output = run_command(
        "evaluate m test.csv --label-separator | --json --mistakes errors.xlsx --plot a.svg"
    )
    assert json.loads(output)["confusions"] == [{"label": "green", "prediction": "blue", "rows": 1}]
    assert pd.read_excel("errors.xlsx", engine="openpyxl").label.tolist() == ["red|green"]
    assert set(
        parse_csv(run_command("predict m test.csv --min-probability 0")).prediction.str.count(",")
    ) == {2}


def test_multilabel_thresholds_top_k_and_explanations(run_command, make_cnn):
    save(make_cnn(max_epochs=30).fit(TEXTS, LABEL_LISTS), "m")
    Path("test.csv").write_text("text,label\na1 b1 red,red|green\na2 b2,\n")
    rows = [f"a1 b1 red {chr(0xAC00 + index)},red|green\n" for index in range(30)]
    Path("large.csv").write_text("text,label\n" + "".join(rows), "utf-8")
    assert "has 50.0% recall" in run_command("evaluate m large.csv --label-separator |")
    labeled, unlabeled = parse_csv(
        run_command("predict m test.csv --top-k 3 --explain")
    ).itertuples()
    assert [labeled.prediction, *sorted([labeled.prediction_2, labeled.prediction_3])] == [
        "red",
        "blue",
        "green",
    ]
    assert labeled.explanation.startswith("red: ")
    assert unlabeled.prediction == "" != unlabeled.prediction_2


def test_macro_f1_averages_over_labels_in_the_test_samples(run_command, make_cnn):
    save(make_cnn(max_epochs=30).fit(["a", "b"], ["x", "y"]), "m")
    Path("test.csv").write_text("text,label\na,x\na,x\na,x\nb,x\n")
    assert json.loads(run_command("evaluate m test.csv --json"))["macro_f1"] == pytest.approx(6 / 7)


@pytest.mark.parametrize(
    "labels",
    [
        ["good", "very good", "bad", "very bad"],
        ["Smith, John", "Smith, Jane", "Doe, Ann"],
        ["card/lost", "card/stolen", "phone/lost", "card"],
        ["1", "1,000", "1,5", "5"],
    ],
)
def test_labels_containing_a_separator_are_not_split(run_command, labels):
    pd.DataFrame({"text": "a", "label": labels * 2}).to_csv("a.csv")
    assert f"{len(labels)} classes" in run_command("train a.csv -o m --set max_epochs=1")


def test_separator_none_reads_one_label_per_cell(run_command):
    pd.DataFrame({"text": list("abcabc"), "label": ["x", "y", "x,y"] * 2}).to_csv("a.csv")
    assert "--label-separator ','" in run_command("train a.csv -o m", fails=True)
    assert "3 classes" in run_command("train a.csv -o m --label-separator none")
    assert "Accuracy 100.0%" in run_command("evaluate m a.csv")


def test_training_samples_in_the_test_file_are_counted(run_command, model, texts, labels):
    assert "trained on" not in run_command("evaluate m test.csv")
    pd.DataFrame({"text": texts[100:], "label": labels[100:]}).to_csv("mixed.csv")
    assert "trained on 60 of these rows" in run_command("evaluate m mixed.csv")


def test_cross_validation_ranks_label_errors_first(run_command):
    X, y = make_topic_dataset(900, 3, signal=0.8)
    y[[5, 500]] = (y[[5, 500]] + 1) % 3
    pd.DataFrame({"text": [*X, "lone"], "label": [*y, -1]}).to_csv("a.csv", index=False)
    result = json.loads(
        run_command("evaluate a.csv --folds 3 --set n_filters=8 --json --mistakes w.csv")
    )
    assert result["rows"] == 901
    assert 0.9 < result["accuracy"] < 0.998
    assert set(pd.read_csv("w.csv").line[:2]) == {7, 502}


def test_against_reports_gap_margin_and_regressed_labels(
    run_command, model, make_cnn, texts, labels
):
    save(worse := make_cnn(class_weight={"food": 0}).fit(texts[:160], labels[:160]), "worse")
    result = json.loads(run_command("evaluate worse test.csv --against m --json"))["against"]
    is_correct = [each.predict(texts[160:]) == labels[160:] for each in (worse, model)]
    gaps = is_correct[0] - is_correct[1].astype(float)
    assert result["accuracy"]["gap"] == pytest.approx(gaps.mean())
    assert result["accuracy"]["margin"] == pytest.approx(1.96 * gaps.std() / 160**0.5)
    f1 = [
        f1_score(labels[160:], each.predict(texts[160:]), average="macro")
        for each in (worse, model)
    ]
    assert result["macro_f1"]["gap"] == pytest.approx(f1[0] - f1[1])
    assert result["worse"][0]["label"] == "food"
    assert ": worse." in run_command("evaluate worse test.csv --against m")
    assert "+0.0 ± 0.0 points" in run_command("evaluate m test.csv --against m")


def test_minority_class_threshold_reproduces_precision_and_recall(run_command, make_cnn):
    (X, y), (X_test, y_test) = (
        make_topic_dataset(900, 4, 0.5),
        make_topic_dataset(900, 4, 0.5, seed=1),
    )
    save(make_cnn().fit(X, np.where(y, "common", "rare")), "m")
    pd.DataFrame({"text": X_test, "label": np.where(y_test, "common", "rare")}).to_csv("test.csv")
    entry = json.loads(run_command("evaluate m test.csv --json"))["label_thresholds"]["rare"][1]
    flag = f"--min-probability rare={entry['threshold']}"
    assert flag in run_command("evaluate m test.csv")
    rows = parse_csv(run_command(f"predict m test.csv {flag}"))
    is_correct = rows[rows.prediction == "rare"].label == "rare"
    assert is_correct.mean() >= entry["precision"]
    assert is_correct.sum() / 225 == pytest.approx(entry["recall"])
    assert rows[rows.prediction == "common"].probability.min() < entry["threshold"]
