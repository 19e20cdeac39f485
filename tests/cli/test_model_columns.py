"""A model's recorded text columns as the default for ``--text``."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sk_textcnn import load


@pytest.fixture
def frame(run_command, texts, labels):
    """Write data.csv and train columns.model on its two text columns."""
    frame = pd.DataFrame({"Title": texts, "body": np.roll(texts, 1), "label": labels})
    frame.to_csv("data.csv", index=False)
    run_command("train data.csv --text title --text body --set max_epochs=2 -o columns.model")
    return frame


def read_output(output):
    return pd.read_csv(io.StringIO(output))


def test_predict_and_evaluate_default_to_the_model_columns(run_command, frame):
    model = load("columns.model")
    assert model.feature_names_in_.tolist() == ["Title", "body"]
    expected = model.predict_proba(frame).max(axis=1)
    frame[["label", "body", "Title"]].to_csv("reordered.csv", index=False)
    joined = frame.Title + " " + frame.body
    joined.rename("text").to_csv("joined.csv", index=False)
    Path("lines.txt").write_text("\n".join(joined), encoding="utf-8")
    for arguments in (
        "reordered.csv",
        "reordered.csv --text body --text title",
        "joined.csv",
        "lines.txt",
    ):
        output = read_output(run_command(f"predict columns.model {arguments}"))
        np.testing.assert_allclose(output.probability, expected, atol=1e-4)
    summary = json.loads(run_command("evaluate columns.model reordered.csv --json"))
    assert summary["rows_trained_on"] == len(frame)


def test_missing_model_column_is_named(run_command, frame):
    frame.rename(columns={"body": "text"}).to_csv("missing.csv", index=False)
    for name in ("predict", "evaluate"):
        assert "no column 'body'" in run_command(f"{name} columns.model missing.csv", fails=True)
        run_command(f"{name} columns.model missing.csv --text title --text text")


def test_evaluate_rejects_models_with_different_columns(run_command, frame):
    run_command("train data.csv --text body --set max_epochs=1 -o body.model")
    arguments = "evaluate columns.model data.csv --against body.model"
    assert "body.model reads ['body']" in run_command(arguments, fails=True)
    run_command(f"{arguments} --text body")
