import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from sk_textcnn import explain, load, save
from sk_textcnn.cli import main
from sk_textcnn.cli.compare import format_verdict
from sk_textcnn.cli.options import make_model

SMALL = ["--set", "embedding_dim=16", "--set", "cnn__n_filters=8", "--set", "max-epochs=2"]


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch, texts, labels, fitted):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"review": texts, "topic": labels}).to_csv("reviews.csv", index=False)
    save(fitted, "topics.model")


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def set_batch_size(monkeypatch, row_count):
    monkeypatch.setattr(sys.modules["sk_textcnn.cli.predict"], "BATCH_ROWS", row_count)
    monkeypatch.setattr("sk_textcnn.cli.io.source.BLOCK_ROWS", row_count)


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_compare_reports_best_model_and_writes_plot(tmp_path):
    result = run_cli("compare", "--folds", "2", "--plot", "scores.png", *SMALL)
    assert (result.exit_code, result.stderr) == (0, "")
    assert "320 texts, 4 classes, 2 folds" in result.stdout
    lines = result.stdout.splitlines()
    accuracy = {line.split()[0]: float(line.split()[1]) for line in lines if line.count("±") == 2}
    assert len(accuracy) > 3
    assert accuracy[lines[-2].split()[0].rstrip(",")] == max(accuracy.values())
    assert "textcnn" in lines[-2]
    assert lines[-1].endswith("try --vectors multilingual.")
    assert (tmp_path / "scores.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [
        ([0.9, 0.7, 0.89], "textcnn and svm tie on accuracy. svm is 1.0 points behind textcnn, wi"),
        ([0.9, 0.7, 0.87], "textcnn wins on accuracy. svm is 3.0 points behind textcnn, outside"),
        ([0.7, 0.9, 0.87], "lr wins on accuracy. textcnn is 20.0 points behind lr, outside"),
        ([0.7, 0.9, 0.89], "lr and svm tie on accuracy. textcnn is 20.0 points behind lr, outside"),
        ([1.0, 1.0, 1.0], "textcnn, lr and svm tie"),
    ],
)
def test_verdict_reports_ties_within_the_margin(accuracy, expected):
    scores = pd.DataFrame({"accuracy": accuracy, "noise": 0.02}, ["textcnn", "lr", "svm"])
    assert format_verdict(scores, "accuracy").startswith(expected)


def test_train_sets_parameters_and_counts_skipped_rows(tmp_path):
    with (tmp_path / "reviews.csv").open("a") as file:
        file.write("no label,\n")
    extra = ["--set", "filter_sizes=2,3", "--set", "lowercase=false", "--set", "activation=tanh"]
    result = run_cli(
        "train", "reviews.csv", "--text", "review", "--label", "topic", "-o", "m", *SMALL, *extra
    )
    assert (result.exit_code, result.stderr) == (0, "Skipped 1 row with no label.\n")
    model = load("m")
    assert (model.filter_sizes, model.activation, model.n_iter_) == ((2, 3), "tanh", 2)
    assert model.tokenizer_.lowercase is False


def test_predict_preserves_row_count_and_order(fitted, texts, monkeypatch, tmp_path):
    set_batch_size(monkeypatch, 7)
    cells = ["two\nlines", "NA", *[""] * 15, *texts[:18]]
    pd.DataFrame({"id": [f"{n:03}" for n in range(35)], "Text": cells}).to_csv(
        "new.tsv", sep="\t", index=False
    )
    result = run_cli(
        "predict", "topics.model", "new.tsv", "--top-k", "9", "--explain", "-o", "out.csv"
    )
    assert (result.exit_code, result.output) == (0, "")

    header, *body = parse_csv((tmp_path / "out.csv").read_bytes().decode())
    assert header[:5] == ["id", "Text", "prediction", "probability", "prediction_2"]
    assert header[-2:] == ["probability_4", "explanation"]
    assert [row[:2] for row in body] == [[f"{n:03}", cell] for n, cell in enumerate(cells)]
    assert body[2][2:] == [""] * 9
    assert [row[2] for row in body[17:]] == fitted.predict(cells[17:]).tolist()
    probabilities = np.array([row[3:10:2] for row in body[17:]], float)
    np.testing.assert_allclose(
        probabilities, -np.sort(-fitted.predict_proba(cells[17:])), atol=1e-4
    )
    for row, explanation in zip(body[17:], explain(fitted, cells[17:]), strict=True):
        expected = [f"{item.text} ({item.weight:+.2f})" for item in explanation.get_phrases(3)]
        assert row[-1].removeprefix("'") == "; ".join(expected) != ""


def test_single_column_csv_keeps_blank_rows(tmp_path):
    (tmp_path / "new.csv").write_text('text\na\n\nb\n""\n\n')
    table = parse_csv(run_cli("predict", "topics.model", "new.csv").stdout)
    assert [row[0] for row in table] == ["text", "a", "", "b", ""]


def test_set_option_converts_values():
    assignments = [
        "filter_sizes=3",
        "user_words=好吃，a b,c",
        "class_weight={0: 2}",
        "tok__n_jobs=2",
    ]
    model = make_model((), assignments)
    assert (model.filter_sizes, model.class_weight, model.n_jobs) == ((3,), {"0": 2}, None)
    assert (model.tokenizer.user_words, model.tokenizer.n_jobs) == (["好吃", "a b", "c"], 2)


def test_json_keys_of_later_rows_are_kept(tmp_path):
    (tmp_path / "new.jsonl").write_text('{"text": "a"}\n{"text": "b", "tags": [1, "x"]}\n')
    table = parse_csv(run_cli("predict", "topics.model", "new.jsonl").stdout)
    assert [row[:2] for row in table] == [["text", "tags"], ["a", ""], ["b", '[1, "x"]']]


def test_csv_output_escapes_formulas_but_not_numbers(make_cnn, tmp_path):
    save(make_cnn(max_epochs=30).fit(["=cmd()", "b"], ["@label", "-1"]), "m")
    (tmp_path / "new.csv").write_text("text,=head\n=cmd(),-1.5\nb,-1+cmd()\n")
    header, first, second = parse_csv(run_cli("predict", "m", "new.csv", "--explain").stdout)
    assert (header[1], first[:3]) == ("'=head", ["'=cmd()", "-1.5", "'@label"])
    assert second[1:3] == ["'-1+cmd()", "-1"]
    assert not first[-1].startswith("=")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.csv -o kept", "missing.csv: No such file"),
        ("train reviews.csv -o kept", "no column 'text'"),
        ("train reviews.csv -o reviews.csv", "would overwrite reviews.csv"),
        ("train reviews.csv -o missing/m", "there is no directory"),
        ("train reviews.csv -o kept --encoding nonsense", "--encoding nonsense is unknown"),
        ("train reviews.csv --text review --label topic -o kept --set dropout=2", "dropout must"),
        (
            "train reviews.csv --text review --label topic -o kept --vectors no.vec",
            "does not exist",
        ),
        (
            "train reviews.csv --text review --label topic -o kept --set warm_start=True",
            "train --from",
        ),
        ("predict topics.model table.txt --format csv --min-probability fod=0.5", "names {'fod'}"),
        ("predict topics.model table.txt --format csv --min-probability 90", "from 0 to 1"),
        ("evaluate topics.model reviews.csv --folds 3", "with no MODEL"),
        ("evaluate reviews.csv --against topics.model", "Give a MODEL, and then the FILE"),
        ("evaluate topics.model topics.model reviews.csv", "goes after --against"),
        ("evaluate topics.model reviews.csv --text topic --label review", "more labels than"),
        ("export directory topics.model", "Give the model first"),
        ("compare --set epochs=3", "Try max_epochs"),
        ("compare --set max_epochs", "takes name=value"),
        ("compare --folds 99", "99 folds need two classes"),
        ("train reviews.csv -o scored.csv", "a data file's extension"),
        ("predict topics.model scored.csv -o out.jsonl", "The output is CSV"),
        ("predict kept scored.csv --format lines", "not a model written by save"),
        ("compare --plot kept", "--plot must end in"),
        ("predict reviews.csv topics.model -o kept", "Give the model first"),
        ("predict topics.model ragged.csv -o kept", "line 4: the header has 1"),
        ("predict topics.model scored.csv -o kept", "already a column 'Prediction'"),
        ("predict topics.model table.txt -o kept", "may be a table. Add --format"),
        ("predict topics.model scored.csv -o topics.model", "would overwrite"),
    ],
)
def test_failure_prints_one_line_and_modifies_no_file(tmp_path, monkeypatch, command, message):
    set_batch_size(monkeypatch, 1)
    (tmp_path / "kept").write_text("earlier")
    (tmp_path / "ragged.csv").write_text("text\na\nb\nc,d\n")
    (tmp_path / "scored.csv").write_text("text,Prediction\na,b\n")
    (tmp_path / "table.txt").write_text("id\ttext\n1\ta\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_cli(*command.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_predict_streams_stdin_until_the_pipe_closes(fitted, tmp_path):
    (tmp_path / "lines").write_text('很好吃, "yes"\n\n' + "soup\n" * 50_000, "utf-8")
    command = [sys.executable, "-m", "sk_textcnn", "predict", "topics.model"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with (
        (tmp_path / "lines").open() as lines,
        subprocess.Popen(command, stdin=lines, **pipes) as child,
    ):
        _, first, blank = parse_csv("".join(child.stdout.readline() for _ in range(3)))
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == ("", 0)
    assert first[:2] == ['很好吃, "yes"', fitted.predict(['很好吃, "yes"'])[0]]
    assert blank == ["", "", ""]


def test_help_and_version_import_no_heavy_package(run_python):
    output = run_python("""
        import sys
        from sk_textcnn.cli import main
        for arguments in (["--help"], ["--version"], ["predict", "--help"]):
            main(arguments, standalone_mode=False)
        assert not {"numba", "numpy", "pandas", "sklearn", "torch"} & set(sys.modules)
    """)
    assert "sk-textcnn, version" in output
    assert "--top-k" in output


def test_missing_click_gives_install_instructions(run_python):
    output = run_python("""
        import runpy, sys
        sys.modules["click"] = None
        try:
            runpy.run_module("sk_textcnn", run_name="__main__")
        except SystemExit as stop:
            print(stop)
    """)
    assert output == "Error: The command needs click. Run: pip install click tqdm\n"


def test_class_imbalance_adds_macro_f1_verdict_and_class_weight_hint(texts, labels):
    pd.DataFrame({"text": texts, "label": np.array(labels) == "food"})[:200].to_csv("a.csv")
    pd.read_csv("a.csv").query("not label or index < 100").to_csv("a.csv")
    assert "class_weight=balanced" in run_cli("train", "a.csv", "-o", "m", *SMALL).stdout
    accuracy, macro = run_cli("compare", "a.csv", "--folds", "2", *SMALL).stdout.splitlines()[-3:-1]
    assert ("accuracy" in accuracy, "macro-F1" in macro) == (True, True)
