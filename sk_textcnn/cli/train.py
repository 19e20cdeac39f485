"""``sk-textcnn train``: fit a model and save it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import sk_textcnn
from sk_textcnn.cli.io import FORMAT_BY_SUFFIX, check_model_path, open_table
from sk_textcnn.cli.io.labels import read_training_data
from sk_textcnn.cli.io.source import InputFile, ReadOptions
from sk_textcnn.cli.io.writers import check_output
from sk_textcnn.cli.options import add_training_options, get_model_inputs, make_model
from sk_textcnn.utils.files import expand_path, is_stream


@click.command()
@click.argument("file")
@add_training_options
@click.option("--from", "base_path", metavar="MODEL", help="Continue training this model.")
@click.option("--unlabelled", metavar="FILE", help="Unlabeled texts, for --teacher to label.")
@click.option("--teacher", metavar="NAME", help="A sentence-transformers model to distill from.")
@click.option("--compact", is_flag=True, help="Quantize the weights to int8, for a smaller file.")
@click.option("--output", "-o", metavar="MODEL", required=True, help="The model file to write.")
def train(
    file: str,
    read_options: ReadOptions,
    vectors: tuple[str, ...],
    assignments: list[str],
    base_path: str | None,
    unlabelled: str | None,
    teacher: str | None,
    compact: bool,
    output: str,
) -> None:
    """Train a model on every labeled row of FILE."""
    inputs = [file, base_path, unlabelled, teacher, *get_model_inputs(vectors, assignments)]
    check_output(output, inputs)
    if Path(output).suffix.lower() in FORMAT_BY_SUFFIX:
        raise ValueError(f"--output {output} has a data file's extension. End it in .model.")
    if bool(unlabelled) != bool(teacher):
        raise ValueError("--unlabelled and --teacher require each other. Give both or neither.")
    if base_path and (vectors or teacher):
        raise ValueError("--vectors and --teacher need a new model. Remove them, or --from.")
    from sk_textcnn.estimators.serialization import find_steps
    from sk_textcnn.text.inputs import JoinedTexts

    base_model = sk_textcnn.load(check_model_path(base_path)) if base_path else None
    fitted = find_steps(base_model).classifier if base_model else None
    old_labels = list(map(str, fitted.classes_)) if fitted else []
    source = InputFile(file, read_options.add_model_columns(base_model))
    data = read_training_data(source, old_labels)
    model = make_model(vectors, assignments, fitted)
    model.set_params(verbose=model.verbose or sys.stderr.isatty())
    texts = JoinedTexts(data.texts, data.column_names)
    summary = f"Saved {output}: {len(texts):,} texts"
    if unlabelled:
        unlabeled = _read_unlabeled(unlabelled, read_options, is_same_file=unlabelled == file)
        model = sk_textcnn.distill(
            model, texts, data.labels, unlabelled=unlabeled, teacher=teacher, verbose=model.verbose
        )
        summary += f" and {len(unlabeled):,} unlabeled"
    elif fitted:
        label_lists = data.match_labels([] if read_options.labels_as_typed else old_labels)
        y = _convert_labels(label_lists, fitted, data.multilabel)
        model.set_params(warm_start=True).fit(data.texts, y).set_params(warm_start=False)
    else:
        model.fit(texts, data.labels)
    model.set_params(verbose=0)
    sk_textcnn.save(base_model or model, output, compact=compact)
    summary += f", {data.describe_labels(len(model.classes_))}."
    if fitted and (new_labels := sorted(set(map(str, model.classes_)) - set(old_labels))):
        summary += f"\nNew labels: {new_labels!r:.200}."
    if data.is_imbalanced and model.class_weight is None and not fitted:
        summary += "\nThe classes are imbalanced. For higher recall, --set class_weight=balanced."
    click.echo(summary, err=is_stream(expand_path(output)))  # The model may be on standard output.


def _convert_labels(label_lists: list[list[str]], model: Any, multilabel: bool) -> list[Any]:
    """Give the labels the type and the target format of the model's, which may come from Python."""
    by_name, dtype = {str(label): label for label in model.classes_}, model.classes_.dtype
    for name in set().union(*label_lists) - set(by_name):
        try:
            by_name[name] = dtype.type(name) if dtype.kind in "iuf" else name
        except (ValueError, OverflowError):
            raise ValueError(f"The label {name!r} is not a number like the model's.") from None
    is_single_label = model._result.model.classes.format == "values" and not multilabel
    return [
        by_name[row[0]] if is_single_label else set(map(by_name.get, row)) for row in label_lists
    ]


def _read_unlabeled(path: str, options: ReadOptions, is_same_file: bool) -> list[str]:
    """Read the non-blank texts. ``--format`` and ``--sheet`` apply to the labeled file only."""
    source = InputFile(path, options if is_same_file else replace(options, format=None, sheet=None))
    with open_table(source, lines_by_default=not is_same_file) as table:
        texts = [text for block in table.blocks for text in table.get_texts(block) if text.strip()]
    if not texts:
        raise source.make_error("no row has a text.")
    return texts
