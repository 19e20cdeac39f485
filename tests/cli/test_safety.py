"""No command loses a file or a row."""

import csv
import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sk_textcnn import load, save
from sk_textcnn.cli import main
from sk_textcnn.cli.io.writers import open_writer
from sk_textcnn.cli.prediction_columns import Annotator

SMALL = "--set embedding_dim=8 --set n_filters=4 --set max_epochs=1"
COMMAND = f"{sys.executable} -m sk_textcnn"
ROWS = "label,text\n" + "x,good one\ny,bad one\n" * 3

pytestmark = pytest.mark.filterwarnings("always::UserWarning")  # The commands print them.
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    save(fitted, "m")
    Path("d.txt").write_text(ROWS)
    Path("v.txt").write_text("good 1 2\nbad 3 4\none 5 6\n")


def run_cli(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


def run_predict(content, options=""):
    Path("new").write_bytes(content.encode())
    result = run_cli(f"predict m new {options}")
    assert (result.exit_code, result.stderr) == (0, "")
    return list(csv.reader(io.StringIO(result.stdout_bytes.decode(), newline="")))[1:]


def run_train(content, options=""):
    Path("new.csv").write_text(content, "utf-8")
    result = run_cli(f"train new.csv -o out {SMALL} {options}")
    assert result.exit_code == 0, result.stderr
    return load("out"), result.stderr


def run_failing_command(command):
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    result = run_cli(command)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before
    return result.stderr


@posix_only
@pytest.mark.parametrize(
    "command",
    [
        "train d.txt --output=~/d.txt",
        "train ~/d.txt --output=./d.txt",
        "train d.txt -o link",
        "train d.txt --vectors=~/v.txt -o v.txt",
        "train d.txt --vectors m --vectors v.txt -o v.txt",
        "train d.txt --set vectors=['m','v.txt'] -o v.txt",
        "train d.txt --set vectors=v.txt -o ~/v.txt",
        "train d.txt --set tok__stop_words=v.txt -o v.txt",
        "train d.txt --vectors . -o m",
        "predict m d.txt --format csv --output=~/m",
    ],
)
def test_path_alias_of_an_input_is_not_overwritten(command):
    Path("link").symlink_to("d.txt")
    assert "would overwrite" in run_failing_command(command)


@posix_only
@pytest.mark.parametrize("redirection", ["-o d.txt < d.txt", "d.txt >> d.txt"])
def test_redirected_input_is_not_overwritten(redirection):
    command = f"{COMMAND} predict m --format csv {redirection}"
    assert b"would overwrite" in subprocess.run(command, shell=True, capture_output=True).stderr
    assert Path("d.txt").read_text() == ROWS


@posix_only
def test_output_to_a_descriptor_appends():
    Path("all.csv").write_text("earlier\n")
    command = f"{COMMAND} predict m v.txt -o /dev/stdout >> all.csv"
    subprocess.run(command, shell=True, check=True)
    assert Path("all.csv").read_text().startswith("earlier\ntext,prediction")


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_signal_during_write_removes_temporary_file(name):
    before = set(Path().iterdir())
    code = f"""if True:
        import os, signal, sk_textcnn
        signal.signal(signal.{name}, signal.SIG_DFL)  # Under nohup, it would be ignored.
        os.fsync = lambda descriptor: signal.raise_signal(signal.{name})
        sk_textcnn.save(sk_textcnn.load("m"), "out")
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -getattr(signal, name)
    assert set(Path().iterdir()) == before


@posix_only
@pytest.mark.parametrize(
    "statement",
    ["with atomic_write('out'): send_sigterm()", "os.getpid = lambda: 1; main(['predict', 'm'])"],
)
def test_sigterm_as_pid_1_exits_cleanly(statement):
    before = set(Path().iterdir())
    code = f"""if True:
        import os, signal
        from sk_textcnn.utils.files import atomic_write
        from sk_textcnn.cli import main, predict
        def send_sigterm(pid=os.getpid(), **options):
            os.kill(pid, signal.SIGTERM)
        predict.callback = send_sigterm
        signal.raise_signal = lambda number: None  # PID 1 ignores the default action.
        {statement}
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, b"")
    assert set(Path().iterdir()) == before


def test_read_only_directory_is_rejected_before_reading(monkeypatch):
    # root ignores permissions, so os.access is patched.
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).is_dir())
    assert "is read-only" in run_failing_command("train missing.csv -o m")


def test_write_error_names_the_file(monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert "out.csv: No space left" in run_failing_command("predict m v.txt -o out.csv")


@pytest.mark.parametrize("n_clean_rows", [0, 15])
@pytest.mark.parametrize("command", ["train new.csv -o out", "predict m new.csv -o out"])
@pytest.mark.parametrize(
    "rows",
    [
        ["label,text", 'x,"starts a quote', "y,b", "x,c", 'y,he is 6 foot 2"'],
        ["label,text", 'x,"starts a quote', 'y,he is 6 foot 2"'],
        ["text,label", '"starts a quote,x', "b,y", 'he is 6 foot 2",y'],
        ["id;text;label;note", '7;a;x;"hm', "8;b, c;y;", '9;d;x;2"'],
    ],
)
def test_rows_between_stray_quotes_are_an_error(rows, command, n_clean_rows):
    header, *body = rows
    clean_rows = [row.replace('"', "") for row in body] * n_clean_rows
    Path("new.csv").write_text("\n".join([header, *clean_rows, *body]))
    assert f"line {len(clean_rows) + 2}: a quotation mark opens" in run_failing_command(command)
    content = Path("new.csv").read_text()
    assert len(run_predict(content, "--format csv --no-quotes")) == len(clean_rows + body)
    assert len(run_predict(content, "--format csv --quotes")) == len(clean_rows) + 1


@pytest.mark.parametrize("order", [["label", "text"], ["text", "label"]])
def test_multiline_texts_are_accepted(order):
    texts = ["Hello,\nthanks, Jo", "Great\nfood, nice", "好吃\n很好,不错", "Price\n1,000"] * 9
    frame = pd.DataFrame({"label": ["x", "y"] * 18, "text": texts})[order]
    rows = run_predict(frame.to_csv(index=False), "--format csv")
    assert [row[order.index("text")] for row in rows] == texts


@pytest.mark.parametrize(
    ("content", "options", "lines"),
    [
        ("good\nbad\rone\ngood one\n", "", ["good", "bad\rone", "good one"]),
        ("bad\rone\r\ngood\r\n", "", ["bad\rone", "good"]),
        ("good\rbad\r", "", ["good", "bad"]),
        ("text\nbad\r\rone\r\r\ngood\n", "--format csv", ["bad\r\rone", "good"]),
    ],
)
def test_carriage_return_ends_lines_only_in_cr_files(content, options, lines):
    assert [row[0] for row in run_predict(content, options)] == lines


def test_several_text_columns_are_joined(fitted):
    content = "title,body,label\nsoup,goal,x\nhotel,,y\n"
    model, _ = run_train(content, "--text title --text body")
    assert {"soup", "goal", "hotel"} <= set(model.tokenizer_.vocabulary_)
    first, _ = run_predict(content, "--text title --text body")
    assert float(first[-1]) == pytest.approx(fitted.predict_proba(["soup goal"]).max(), abs=1e-4)
    assert "takes one column" in run_failing_command(
        "train new.csv --label title --label body -o out"
    )


@pytest.mark.parametrize("name", ["stop_words", "user_words"])
@pytest.mark.parametrize("content", ["\ufeffa b\r\n\r\n云计算 5 n\r\n", "a b,云计算"])
def test_word_list_is_read_from_a_file(name, content):
    Path("words.txt").write_bytes(content.encode())
    model, _ = run_train(ROWS, f"--set {name}=words.txt")
    assert getattr(model.tokenizer_, name) == ["a b", "云计算"]
    assert "typo.txt: No such file" in run_failing_command(
        f"train d.txt -o out --set {name}=typo.txt"
    )


def make_csv(*labels):
    return pd.DataFrame({"text": "a", "label": labels * 2}).to_csv(index=False)


@pytest.mark.parametrize(
    "pair", ["1 01", "1.5 1.50", "1 1.0", "1,000 1000", "+1 1", "1,5 1.5", "1e3 1000", ".5 0.5"]
)
def test_numerically_equal_labels_are_rejected(pair):
    Path("new.csv").write_text(make_csv(*pair.split()))
    assert "are equal numbers" in run_failing_command("train new.csv -o out")


def test_spreadsheet_errors_are_skipped_and_distinct_numbers_are_kept():
    model, stderr = run_train(make_csv("1", "1,000", "-1", "1.5", "15", "#N/A", "#REF!"))
    assert model.classes_.tolist() == ["-1", "1", "1,000", "1.5", "15"]
    assert "Skipped 4 rows with no label" in stderr


def test_cells_in_unnamed_columns_warn():
    content = "v1,v2,,,\n" + "ham,hello,,,\nspam,win\n" * 2 + "ham,well, then, bye,\n"
    model, stderr = run_train(content, "--text v2 --label v1")
    assert model.classes_.tolist() == ["ham", "spam"]
    assert "1 of the rows use them (first on line 6)" in stderr
    assert run_predict(content, "--text v2")[-1][:4] == ["ham", "well", " then", " bye"]


def test_compare_reports_duplicate_count():
    Path("new.csv").write_text("text,label\n" + "a,x\nb,x\nc,y\nd,y\n" * 3)
    assert "Duplicates of earlier texts: 8." in run_cli(f"compare new.csv --folds 2 {SMALL}").stdout


@pytest.mark.parametrize("cell", ["-1,234.50", "-1.234,50", "-1 234", "+1e-5", "-5%", "-$3.20"])
def test_signed_number_is_not_escaped(cell):
    assert run_predict(cell)[0][0] == cell


def test_formula_check_is_linear_in_cell_length():
    """Quadratic backtracking would exceed the timeout."""
    Path("new.csv").write_text(f"text,note\na,-{'1' * 10**6}x\n")
    command = [*COMMAND.split(), "predict", "m", "new.csv"]
    assert b",'-111" in subprocess.run(command, capture_output=True, timeout=100).stdout


def test_batch_size_decreases_with_class_count(make_id_cnn, monkeypatch):
    words = [f"w{n}" for n in range(8000)]
    save(make_id_cnn(max_epochs=1, batch_size=1000).fit(words, np.arange(8000)), "m")
    sizes, annotate = [], Annotator.annotate
    monkeypatch.setattr(
        Annotator, "annotate", lambda self, texts: sizes.append(len(texts)) or annotate(self, texts)
    )
    assert len(run_predict("\n".join(words))) == 8000
    assert max(sizes) <= 1024


@posix_only
def test_signal_during_workbook_write_removes_temporary_files(tmp_path):
    Path("temp").mkdir()
    before = set(Path().rglob("*"))
    code = """if True:
        import signal
        from sk_textcnn.cli.io.writers import open_writer
        with open_writer("out.xlsx", ["text"]) as write:
            write([["private"]])
            signal.raise_signal(signal.SIGTERM)
    """
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": "temp"})
    assert (result.returncode, set(Path().rglob("*"))) == (-signal.SIGTERM, before)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.text('a,"\r\n\0 é').map("x{}".format) | st.just("")] * 2)))
def test_quoting_matches_csv_module(rows):
    with open_writer("out.csv", ["a", "b"]) as write:
        write(list(zip(*rows, strict=True)))
    csv.writer(expected := io.StringIO()).writerows([("a", "b"), *rows])
    assert Path("out.csv").read_bytes().decode() == expected.getvalue()
