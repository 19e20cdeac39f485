"""The commands use a saved model's decision threshold."""

import io
import json

import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from sk_textcnn import save
from sk_textcnn.cli import main


@pytest.mark.parametrize("multilabel", [False, True])
def test_predict_and_evaluate_use_the_threshold(make_cnn, texts, labels, tmp_path, multilabel):
    y = ["food" if label == "food" else "other" for label in labels]
    y = [[label, "any"] for label in y] if multilabel else y
    model = make_cnn().fit(texts[::2], y[::2])
    texts, y = texts[1::2], y[1::2]
    default_predictions = model.predict(texts).tolist()
    predictions = model.set_params(decision_threshold=0.9).predict(texts).tolist()
    assert predictions != default_predictions
    paths = [str(tmp_path / name) for name in ("threshold.model", "test.jsonl")]
    save(model, paths[0])
    pd.DataFrame({"text": texts, "label": y}).to_json(paths[1], orient="records", lines=True)

    output = CliRunner().invoke(main, ["predict", *paths, "--top-k", "2"]).stdout
    cells = pd.read_csv(io.StringIO(output), keep_default_na=False).prediction
    if not multilabel:
        y, predictions = [[label] for label in y], [[label] for label in predictions]
    assert [sorted(filter(None, cell.split(","))) for cell in cells] == predictions

    summary = json.loads(CliRunner().invoke(main, ["evaluate", *paths, "--json"]).stdout)
    binarize = MultiLabelBinarizer().fit(y).transform
    expected = f1_score(binarize(y), binarize(predictions), average="micro")
    assert summary["micro_f1"] == pytest.approx(expected)
