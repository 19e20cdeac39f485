"""Labeled samples from a table: parsing of label cells, and checks for mistyped labels."""

import ast
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any

import click

from sk_textcnn.cli.io import open_table
from sk_textcnn.cli.io.source import (
    InputFile,
    count_to_last_name,
    is_nested,
    normalize_name,
    to_cell,
)

MANY_CLASSES = 100
IMBALANCE_RATIO = 3  # The size of the largest class over that of the smallest.
MAX_LIST_LENGTH = 10_000  # In characters.

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(VALUE|REF|DIV/0|NUM|NULL|SPILL|CALC)!)", re.I)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))
_OUTER_PUNCTUATION = re.compile(r"""(?<=\w)[.,;。]$|^["'](?=[-+\w])|(?<=\w)["']$""")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?")
# Lists and sets, as JSON, pandas and NumPy write them into a cell.
_STRING_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_STRING_LIST = re.compile(rf"set\(\)|[\[{{(]\s*+(?:(?:{_STRING_ITEM})[,\s]*+)*+[\]}})]")
_NUMBER_ITEM = r"[\d.]++|[Tt]rue|[Ff]alse"
_NUMBER_LIST = re.compile(rf"\[\s*(?:(?:{_NUMBER_ITEM})[,\s]*+)++\]")
_FULL_WIDTH = {",": "，", ";": "；", "|": "｜"}  # Chinese input methods type these instead.
_COMMON_SEPARATORS, _RARE_SEPARATORS = ",;|，；、\n", "/+ "


@dataclass
class LabeledDataset:
    texts: list[str] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)  # Strings, or lists of them if multilabel.
    lines: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # The samples with each label.
    first_lines: dict[str, int] = field(default_factory=dict)  # Each label's first occurrence.
    skipped: Counter[str] = field(default_factory=Counter)  # The skipped rows, by reason.
    multilabel: bool = False
    column_names: tuple[str, ...] = ()  # The --text columns, as spelled in the header.

    @property
    def is_imbalanced(self) -> bool:
        sizes = self.counts.values()
        return not self.multilabel and max(sizes) > IMBALANCE_RATIO * min(sizes)

    def describe_labels(self, count: int | None = None) -> str:
        return f"{count or len(self.counts):,} {'labels' if self.multilabel else 'classes'}"

    def match_labels(self, classes: list[str]) -> list[list[str]]:
        """Return each sample's labels as ``classes`` spells them, such as "1" for "1.0"."""
        counts = Counter(keys := list(map(canonicalize_label, classes)))
        by_key = {key: name for key, name in zip(keys, classes, strict=True) if counts[key] == 1}
        spellings = {label: by_key.get(canonicalize_label(label), label) for label in self.counts}
        label_lists = self.labels if self.multilabel else ([label] for label in self.labels)
        return [[spellings[label] for label in label_list] for label_list in label_lists]

    def add_sample(self, line: int, text: str, label: str | list[str]) -> None:
        self.texts.append(text)
        self.labels.append(label)
        self.lines.append(line)
        self.multilabel |= isinstance(label, list)
        for name in dict.fromkeys(label) if isinstance(label, list) else [label]:
            self.counts[name] += 1
            self.first_lines.setdefault(name, line)

    def check_folds(self, n_folds: int) -> None:
        counts = self.counts.most_common()
        if len(counts) > 1 and counts[1][1] < n_folds:
            raise ValueError(
                f"{n_folds} folds need two classes of at least {n_folds} rows, but "
                f"{counts[1][0]!r} has {counts[1][1]}. Add rows, or lower --folds."
            )
        if counts[-1][1] < n_folds:
            warnings.warn(f"{counts[-1][0]!r} has fewer rows than there are folds.", stacklevel=1)


def read_training_data(source: InputFile, known_labels: Collection[str] = ()) -> LabeledDataset:
    """Read the samples, and check that their labels are classes that a model can learn."""
    data = read_samples(source, known_labels)
    first_lines, n_samples = data.first_lines, len(data.texts)
    new_labels = [label for label in first_lines if label not in known_labels]
    if len(new_labels) > max(MANY_CLASSES, 0.9 * n_samples):
        raise source.make_error(
            f"{n_samples:,} rows have {len(first_lines):,} different labels, so there is nothing "
            "to learn. Check that --label names the column of classes."
        )
    spellings: dict[object, str] = {}
    for label, line in () if source.options.labels_as_typed else first_lines.items():
        if (earlier := spellings.setdefault(canonicalize_label(label), label)) != label:
            raise source.make_error(
                f"the labels {label!r} and {earlier!r} (line {first_lines[earlier]}) are equal "
                "numbers, or differ only in letter case or punctuation. Use one spelling or, if "
                "they are two classes, add --labels-as-typed.",
                line,
            )
    if singletons := [label for label in new_labels if data.counts[label] == 1]:
        listing = ", ".join(
            f"{label!r:.40} (line {first_lines[label]})" for label in singletons[:5]
        )
        listing += f" and {len(singletons) - 5:,} more" if len(singletons) > 5 else ""
        warnings.warn(f"{source}: only one row has the label {listing}.", stacklevel=1)
    return data


def read_samples(source: InputFile, known_labels: Collection[str] = ()) -> LabeledDataset:
    """Read the rows with a text and a label. ``known_labels`` may contain separators."""
    data, options = LabeledDataset(), source.options
    overflows = []  # The line, label and last cell of each row that uses unnamed last columns.
    with open_table(source, with_labels=True) as table:
        text_indices = table.text_indices
        if (label_index := table.find_column(options.label_column, "--label")) in text_indices:
            raise source.make_error("--text and --label name the same column.")
        if options.text and not options.no_header:
            data.column_names = tuple(table.columns[index] for index in text_indices)
        header = tuple(map(normalize_name, [options.label_column, " ".join(options.text_columns)]))
        n_named = count_to_last_name(table.columns)
        blocks = (zip(*block, table.get_texts(block), strict=True) for block in table.blocks)
        for line, cells, text in chain.from_iterable(blocks):
            if is_nested(cell := cells[label_index]) and not _is_flat_list(cell):
                raise source.make_error("the label must be a string, a number or a list.", line)
            name, label = _parse_label_cell(cell, options.label_separator, options.separator)
            if extra_cells := list(filter(str.strip, cells[n_named:])):
                overflows.append((line, _clean_label(cell), _clean_label(extra_cells[-1])))
            is_header = name in header and {name, normalize_name(text)} == set(header)
            if not text.strip():
                data.skipped["with no text"] += 1
            elif label == "":
                data.skipped["with no label"] += 1
            elif options.no_header or not is_header:
                data.add_sample(line, str(text), label)
            elif name == header[0]:
                data.skipped["repeating the header"] += 1
            else:
                raise source.make_error("a second header swaps the columns. Use one order.", line)
    if not data.counts:
        raise source.make_error("no row has both a text and a label.")
    _check_overflows(source, overflows, data.counts)
    _check_label_lists(source, data, known_labels)
    if data.multilabel:
        data.labels = [label if isinstance(label, list) else [label] for label in data.labels]
    for reason, count in data.skipped.items():
        click.echo(f"Skipped {count:,} {'row' if count == 1 else 'rows'} {reason}.", err=True)
    if n_empty := data.labels.count([]):
        click.echo(
            f"Rows with no label, which are negative for every label: {n_empty:,}.", err=True
        )
    return data


def canonicalize_label(label: str) -> str | Decimal:
    """Return a number's value, or else the label without case, quotes and final punctuation."""
    text = _OUTER_PUNCTUATION.sub("", normalize_name(unicodedata.normalize("NFKC", label)))
    number = text.replace(",", "" if _THOUSANDS.fullmatch(text) else ".")
    return Decimal(number) if _NUMBER.fullmatch(number) else text


def _clean_label(cell: str) -> str:
    label = unicodedata.normalize("NFC", cell).translate(_INVISIBLE).strip()
    return "" if _SPREADSHEET_ERROR.fullmatch(label) else label


def _is_flat_list(cell: Any) -> bool:
    return isinstance(cell.value, list) and not any(isinstance(x, list | dict) for x in cell.value)


@lru_cache(2**16, typed=True)
def _parse_label_cell(cell: Any, option: str | None, separator: str | None) -> tuple[str, Any]:
    """Return the normalized cell, and its label or list of labels. ``option`` is the raw flag."""
    name, text = normalize_name(cell), cell.strip()
    if is_nested(cell):
        items = list(map(to_cell, cell.value))
    elif (option is not None and not separator) or _SPREADSHEET_ERROR.fullmatch(text):
        return name, _clean_label(cell)
    elif len(cell) < MAX_LIST_LENGTH and _STRING_LIST.fullmatch(text):
        items = list(map(_unquote_string, re.findall(_STRING_ITEM, cell)))
    elif _NUMBER_LIST.fullmatch(text):
        items = re.findall(_NUMBER_ITEM, cell)
    elif separator:
        separator = separator.strip() or separator
        items = cell.replace(_FULL_WIDTH.get(separator, separator), separator).split(separator)
    else:
        return name, _clean_label(cell)
    return name, list(filter(None, map(_clean_label, items)))


def _unquote_string(literal: str) -> str:
    try:
        return ast.literal_eval(literal) if "\\" in literal else literal[1:-1]
    except (SyntaxError, ValueError):
        return literal[1:-1]


def _detect_separator(labels: Collection[str]) -> tuple[str, str]:
    """Return a character that seems to separate labels and an example, or two empty strings.

    The parts of a label list recur in other cells. Those of "Smith, John" mostly don't.
    """
    for separator in _COMMON_SEPARATORS + _RARE_SEPARATORS:
        parts = {label: set(map(str.strip, label.split(separator))) - {""} for label in labels}
        recurring = set(labels)
        if separator in _COMMON_SEPARATORS:
            recurring = {part for part, n in Counter(chain(*parts.values())).items() if n > 1}
        compound = [label for label in labels if len(parts[label]) > 1]
        examples = [label for label in compound if parts[label] <= recurring]
        if 2 * len(examples) > len(compound):
            return separator, examples[0]
    return "", ""


def _check_label_lists(source: InputFile, data: LabeledDataset, known: Collection[str]) -> None:
    options, is_list = source.options, [isinstance(label, list) for label in data.labels]
    sizes = {len(label) for label in data.labels if isinstance(label, list)}
    if max(sizes, default=0) > 1:
        is_binary = set(map(canonicalize_label, data.counts)) <= {0, 1, "true", "false"}
        if is_binary and len(sizes) == 1:
            raise source.make_error("the labels are rows of 0 and 1. List the labels by name.")
        return
    if sizes and not all(is_list) and not options.separator:
        raise source.make_error(
            "the label is a list, but other rows have single labels and none has two. Correct the "
            "cell, or give --label-separator: ',' for multi-label data, 'none' to read it as text.",
            data.lines[is_list.index(True)],
        )
    # No cell has two labels, so --label-separator may be wrong or missing.
    if options.separator or (options.label_separator is None and not sizes):
        separator, label = _detect_separator(dict.fromkeys([*data.counts, *known]))
        if label in data.counts and label not in known:
            raise source.make_error(
                f"the label {label!r:.80} looks like a list of labels. If it is, give "
                f"--label-separator {separator!r}. Otherwise give --label-separator none.",
                data.first_lines[label],
            )


def _check_overflows(source: InputFile, overflows: list[tuple], counts: Counter[str]) -> None:
    """Detect an unquoted delimiter in a text, which shifts later cells into unnamed columns."""
    other_labels = counts - Counter(label for _, label, _ in overflows)
    for line, label, last_cell in overflows:
        if last_cell in other_labels and label not in other_labels:
            raise source.make_error(
                f"the label {last_cell!r:.40} is in a column with no name, and {label!r:.40} is in "
                "the label column. Put quotes around the text.",
                line,
            )
    if overflows:
        message = f"{len(overflows):,} of the rows use them (first on line {overflows[0][0]})."
        warnings.warn(f"{source}: columns with no name are not read, and {message}", stacklevel=1)
