"""The options that several commands share, and the classifier that they describe."""

import ast
import difflib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial, wraps
from typing import Any

import click

import sk_textcnn
from sk_textcnn.cli.io import FORMATS
from sk_textcnn.cli.io.source import ReadOptions
from sk_textcnn.utils.files import expand_path

_KEYWORDS = {"true": True, "false": False, "none": None}
_FILE_NAME = re.compile(r"[^,]+\.(txt|csv|tsv|dic|dict|lst|list|utf8)|(~|\.\.?)?[/\\][^,]+", re.I)


def _apply_decorators(decorators: list[Any], command: Any) -> Any:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def _pass_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the options that are fields of ``ReadOptions`` with a ``read_options`` argument."""

    @wraps(command)
    def run_command(**options: Any) -> None:
        names = options.keys() & {field.name for field in fields(ReadOptions)}
        read_options = ReadOptions(**{name: options.pop(name) for name in names})
        command(read_options=read_options, **options)

    return run_command


def _check_single(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    if len(values) > 1:
        raise ValueError(f"--{option.name} takes one column; got {' and '.join(values)}.")
    return values[0] if values else None


def _parse_separator(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    separator = value and {r"\n": "\n", r"\t": "\t", "tab": "\t"}.get(value, value)
    if option.name == "delimiter" and separator and (len(separator) > 1 or separator in '"\r\n'):
        raise ValueError(f"--delimiter must be one character, such as ';'; got {value!r}.")
    return separator


def _check_encoding(context: click.Context, option: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"--encoding {name} is unknown. Name a codec, such as gb18030.") from None
    return name


_READ_OPTIONS = [
    click.option(
        "--text",
        metavar="COLUMN",
        multiple=True,
        help="The text column. Repeat it to join several.  [default: the model's, or text]",
    ),
    click.option(
        "--label-separator",
        metavar="STRING",
        callback=_parse_separator,
        help="Separates the labels in a cell of multi-label data. 'none' for one label per cell.",
    ),
    click.option("--format", type=click.Choice(FORMATS), help="[default: by the file extension]"),
    click.option(
        "--delimiter", metavar="CHAR", callback=_parse_separator, help="Such as ; or tab."
    ),
    click.option("--sheet", metavar="NAME", help="A workbook's sheet, by name or number."),
    click.option(
        "--no-header", is_flag=True, help="Number the columns from 1: they have no names."
    ),
    click.option("--encoding", default="utf-8", callback=_check_encoding, show_default=True),
    click.option(
        "--quotes/--no-quotes",
        default=None,
        help="Trust the quoting even where a cell seems to contain rows, or read quotes as text.",
    ),
    _pass_read_options,
]
_LABEL_OPTIONS = [
    click.option(
        "--label",
        metavar="COLUMN",
        multiple=True,
        callback=_check_single,
        help="The label column.  [default: label]",
    ),
    click.option("--labels-as-typed", is_flag=True, help="Treat 1.1 and 1.10 as different labels."),
]
_MODEL_OPTIONS = [
    click.option(
        "--vectors",
        metavar="NAME",
        multiple=True,
        help="Word embeddings: english, chinese, multilingual or a file. Repeat to concatenate.",
    ),
    click.option(
        "--set",
        "assignments",
        metavar="NAME=VALUE",
        multiple=True,
        help="Any parameter of TextCNNClassifier or Tokenizer. Repeat it for more.",
    ),
]
add_read_options = partial(_apply_decorators, _READ_OPTIONS)
add_training_options = partial(_apply_decorators, _LABEL_OPTIONS + _READ_OPTIONS + _MODEL_OPTIONS)


def make_model(vectors: Sequence[str], assignments: Iterable[str], fitted: Any = None) -> Any:
    """Return a new classifier for ``--vectors`` and ``--set``, or apply ``--set`` to ``fitted``."""
    tokenizer: Any = sk_textcnn.Tokenizer()
    if vectors:
        tokenizer.set_params(vectors=vectors[0] if len(vectors) == 1 else list(vectors))
    classifier = fitted or sk_textcnn.TextCNNClassifier(tokenizer=tokenizer, random_state=0)
    estimators_by_name = defaultdict(list)
    for prefixes, estimator in [(["tok__", "tokenizer__"], tokenizer), (["cnn__"], classifier)]:
        for name in estimator.get_params(deep=False):
            for prefix in ["", *prefixes]:
                estimators_by_name[prefix + name].append(estimator)

    for name, value in map(_parse_assignment, assignments):
        if name not in estimators_by_name:
            unprefixed = [known for known in estimators_by_name if "__" not in known]
            similar = difflib.get_close_matches(name, unprefixed) or unprefixed
            raise ValueError(f"--set: no parameter is named {name!r}. Try {', '.join(similar)}.")
        parameter = name.rpartition("__")[2]
        if parameter == "warm_start":
            raise ValueError("--set warm_start has no effect. Continue a model with train --from.")
        if fitted and estimators_by_name[name] == [tokenizer]:
            raise ValueError(f"--set {name} can't change the tokenizer of the --from model.")
        for estimator in estimators_by_name[name]:
            estimator.set_params(**{parameter: _convert_value(parameter, value)})
    return classifier


def get_model_inputs(vectors: Sequence[str], assignments: Iterable[str]) -> list[str]:
    """Return the values of ``--vectors`` and ``--set`` that may be paths of input files."""
    paths = list(vectors)
    for name, value in map(_parse_assignment, assignments):
        if name.endswith("vectors") and isinstance(value, list | tuple):
            paths += value
        elif name.endswith(("vectors", "_words")):
            paths.append(value)
    return [path for path in paths if isinstance(path, str)]


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise ValueError(f"--set takes name=value, such as max_epochs=10; got {assignment!r}.")
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        value = _KEYWORDS.get(text.lower(), text)
    return name.replace("-", "_"), value


def _convert_value(parameter: str, value: Any) -> Any:
    if parameter == "filter_sizes" and isinstance(value, int):
        return (value,)
    if parameter in ("stop_words", "user_words") and isinstance(value, str) and value != "english":
        is_file = _FILE_NAME.fullmatch(value) or os.path.isfile(expand_path(value))  # noqa: PTH113
        return _read_words(value) if is_file else re.split("[,，]", value)
    if parameter == "class_weight" and isinstance(value, dict):  # Labels in a file are strings.
        return {str(label): weight for label, weight in value.items()}
    return value


def _read_words(path: str) -> list[str]:
    """Read a word or a jieba dictionary entry from each line, or one comma-separated line."""
    from sk_textcnn.text.chinese import parse_dictionary_entry

    try:
        text = expand_path(path).read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    entries = re.split("[,，]", lines[0]) if len(lines) == 1 else lines
    return list(map(parse_dictionary_entry, entries))
