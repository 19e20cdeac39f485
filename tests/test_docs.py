"""Runs the documentation's ``python`` blocks, and the commands of its ``console`` blocks."""

import io
import json
import re
import shlex
import tomllib
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import sklearn
from click.testing import CliRunner

import sk_textcnn
from sk_textcnn.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")


@pytest.fixture(autouse=True)
def input_files(working_directory, texts, labels):
    """Write the files that the examples read."""
    frame = pd.DataFrame({"review": texts, "stars": labels, "text": texts, "category": labels})
    for name in ("reviews.csv", "train.csv"):
        frame[:60].to_csv(name)
    frame[60:90].to_csv("test.csv")
    frame[60:90].to_excel("test.xlsx")
    frame[["review"]][60:70].to_csv("new.csv")
    frame.assign(labels=frame.stars + np.where(frame.index % 2, ";urgent", ""))[:60].to_csv(
        "tickets.csv"
    )


def has_required_libraries(example):
    """These libraries are not installed on every supported Python version."""
    markers = {
        "gensim": 'vectors="word2vec"',
        "imblearn": "from imblearn",
        "onnxruntime": "from onnxruntime",
        "opencc": "from opencc",
    }
    if "Requires scikit-learn 1.10" in example and sklearn.__version__.startswith("1.9."):
        return False
    return all(find_spec(library) for library, marker in markers.items() if marker in example)


def run_page(page):
    for command in re.findall(r"^\$ sk-textcnn ([^\n]*)", page, re.M):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0
        assert re.fullmatch(r"((Cross-validating|Wrote) .*\n)*", result.stderr)
    examples = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    namespace = {}
    exec("\n".join(filter(has_required_libraries, examples)), namespace)
    return namespace


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, page in PAGES.items()
        if re.search("```(python|console)", page) and name != "deployment.md"
    ],
)
def test_examples_run(name):
    run_page(PAGES[name])


def test_deployment_examples_run_and_the_wsgi_application_responds():
    application, statuses = run_page(PAGES["deployment.md"])["application"], []

    def send_request(body):
        request = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        return json.loads(*application(request, lambda status, headers: statuses.append(status)))

    assert send_request(b'["The soup was delicious and spicy", ""]') == ["food", None]
    assert "row 0 is 1" in send_request(b"[1]")["error"]
    assert statuses == ["200 OK", "400 Bad Request"]


def test_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"^::: .*\.(\w+)$", PAGES["api.md"], re.M)) == sk_textcnn.__all__


def test_cited_source_files_exist():
    paths = re.findall(r"[` ](\w+/[\w/]+\.py)\b", "\n".join(PAGES.values()))
    assert paths
    directories = ROOT, ROOT / "sk_textcnn"
    assert [path for path in paths if not any((d / path).exists() for d in directories)] == []


def test_ci_runs_the_readme_test_command():
    (command,) = re.findall(r"^pip .*pytest$", PAGES["README.md"], re.M)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


def test_readme_states_the_minimum_python_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"Python {project['requires-python'].removeprefix('>=')} or later" in PAGES["README.md"]
