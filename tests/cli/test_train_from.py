"""``train --from``: a warm start from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import Pipeline, make_pipeline

from sk_textcnn import Tokenizer, load, save


def write_samples(path, texts, labels, text_column="text"):
    pd.DataFrame({text_column: texts, "label": labels}).to_csv(path, index=False)


def test_new_class_is_added_and_the_old_ones_are_kept(run_command, texts, labels):
    X, y = np.array(texts), np.array(labels)
    is_new = y == "sport"
    write_samples("old.csv", X[~is_new], y[~is_new], "body")
    write_samples("new.csv", X[is_new], y[is_new], "body")
    run_command("train old.csv --text body -o old.model")
    old_content = Path("old.model").read_bytes()

    output = run_command("train new.csv --from old.model -o new.model")

    assert output == "Saved new.model: 80 texts, 4 classes.\nNew labels: ['sport'].\n"
    model = load("new.model")
    assert model.score(X, y) > 0.95
    assert (model.feature_names_in_.tolist(), model.warm_start) == (["body"], False)
    assert Path("old.model").read_bytes() == old_content


@pytest.mark.parametrize(
    ("old_y", "cells", "expected"),
    [
        (["Food", "Sport"], ["food", "other"], ["Food", "Sport", "other"]),
        ([1, 2], ["1.0", "10"], [1, 2, 10]),
        ([False, True], ["true", "false"], [False, True]),
        ([["a", "b"], ["b"]], ["a", "c"], ["a", "b", "c"]),
        ([[1, 1], [0, 1]], ["[0, 2]", "[1]"], [0, 1, 2]),
    ],
)
def test_labels_match_those_of_a_pipeline_from_python(
    run_command, make_cnn, old_y, cells, expected
):
    save(make_pipeline(Tokenizer(), make_cnn()).fit(["one", "two"], old_y), "old.model")
    write_samples("new.csv", ["one", "two", "three", "four"], cells * 2)
    run_command("train new.csv --from old.model --set max_epochs=2 -o new.model")
    model = load("new.model")
    assert isinstance(model, Pipeline)
    assert (model.classes_.tolist(), model[-1].n_iter_) == (expected, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o old.model", "would overwrite old.model"),
        ("-o new.model --vectors english", "--vectors and --teacher need a new model"),
        ("-o new.model --set lowercase=False", "can't change the tokenizer"),
        ("-o new.model --set n_filters=9", "n_filters was 8"),
        ("-o new.model", "'other' is not a number"),
    ],
)
def test_invalid_arguments_write_nothing(run_command, make_cnn, arguments, message):
    save(make_cnn().fit(["one", "two"], [1, 2]), "old.model")
    write_samples("new.csv", ["one", "two"], ["other" if "other" in message else "1"] * 2)
    assert message in run_command(f"train new.csv --from old.model {arguments}", fails=True)
    assert not Path("new.model").exists()
