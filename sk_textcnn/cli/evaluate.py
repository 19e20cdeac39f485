"""``sk-textcnn evaluate``: score a saved model, or cross-validate a new one."""

import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

import sk_textcnn
from sk_textcnn.cli.io import check_model_path, labels, writers
from sk_textcnn.cli.io.labels import LabeledDataset
from sk_textcnn.cli.io.source import InputFile, ReadOptions, TypedCell, to_cell
from sk_textcnn.cli.options import add_training_options, get_model_inputs, make_model

if TYPE_CHECKING:
    from sk_textcnn.tools.evaluation import Evaluation


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="[MODEL] FILE")
@add_training_options
@click.option("--against", metavar="OTHER", help="Another saved model, to compare MODEL with.")
@click.option("--folds", type=click.IntRange(2), help="With no MODEL.  [default: 5]")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--plot", metavar="IMAGE", help="Also plot them, as .png, .svg or .pdf.")
@click.option("--mistakes", metavar="FILE", help="Write the misclassified rows, as .csv or .xlsx.")
def evaluate(
    paths: tuple[str, ...],
    read_options: ReadOptions,
    against: str | None,
    folds: int | None,
    vectors: tuple[str, ...],
    assignments: list[str],
    as_json: bool,
    plot: str | None,
    mistakes: str | None,
) -> None:
    """Evaluate MODEL on the labeled rows of FILE.

    With no MODEL, cross-validate a new one. --mistakes then starts with the likeliest label errors.
    """
    *models, file = paths
    if len(models) > 1:
        raise ValueError("Give one MODEL and one FILE. A second model goes after --against.")
    if not models and (against or file.endswith(".model")):
        raise ValueError("Give a MODEL, and then the FILE of labeled rows to evaluate it on.")
    if models and (folds or vectors or assignments):
        raise ValueError("--folds, --vectors and --set are for cross-validation, with no MODEL.")
    for output in (None, plot, mistakes):
        writers.check_output(output, [*paths, against, *get_model_inputs(vectors, assignments)])
    writers.check_table_path(mistakes)
    if plot:
        writers.check_plot_path(plot)

    from sk_textcnn.tools.evaluation import Evaluation

    source = InputFile(file, read_options)
    if models:
        data, evaluation, extras = _evaluate_saved_model(models[0], against, source)
    else:
        data, folds, extras = labels.read_training_data(source), folds or 5, {"rows_trained_on": 0}
        model, verbose = make_model(vectors, assignments), sys.stderr.isatty()
        data.check_folds(folds)
        click.echo(f"Cross-validating on {folds} folds.", err=True)
        evaluation = Evaluation.from_cross_validation(
            model, data.texts, data.labels, folds, verbose
        )
    summary = evaluation.summarize() | extras
    report = [json.dumps(summary, ensure_ascii=False)] if as_json else _format_report(summary)
    click.echo("\n".join(report))
    if mistakes:
        _write_errors(mistakes, evaluation, data, read_options.separator or ",")
    if plot:
        writers.write_plot(evaluation.plot(), plot)


def _evaluate_saved_model(
    path: str, other_path: str | None, source: InputFile
) -> tuple[LabeledDataset, "Evaluation", dict[str, Any]]:
    """Return the samples, the model's evaluation, and the extra entries for its summary."""
    from sk_textcnn.tools.evaluation import Evaluation, count_training_samples

    def evaluate_model(model: Any) -> tuple[Evaluation, dict[str, Any]]:
        true_labels = data.match_labels(list(map(str, model.classes_)))
        extras = {"rows_trained_on": count_training_samples(model, data.texts, true_labels)}
        return Evaluation.from_model(model, data.texts, true_labels), extras

    model: Any = sk_textcnn.load(check_model_path(path))
    other_model = sk_textcnn.load(check_model_path(other_path)) if other_path else model
    options, other_options = map(source.options.add_model_columns, (model, other_model))
    if options.text_columns != other_options.text_columns:
        raise ValueError(
            f"{path} reads the columns {list(options.text_columns)}, but {other_path} reads "
            f"{list(other_options.text_columns)}. Name the columns for both with --text."
        )
    data = labels.read_samples(replace(source, options=options), list(map(str, model.classes_)))
    if (n_extra := len(data.counts) - len(model.classes_)) > labels.MANY_CLASSES:
        raise source.make_error(f"it has {n_extra:,} more labels than the model. Check --label.")
    evaluation, extras = evaluate_model(model)
    if other_path:
        other, other_extras = evaluate_model(other_model)
        extras["against"] = {"model": other_path} | other_extras | evaluation.compare_with(other)
    return data, evaluation, extras


def _write_errors(
    path: str, evaluation: "Evaluation", data: LabeledDataset, separator: str
) -> None:
    rows = []
    for index in evaluation.find_errors():
        predictions = evaluation.get_predictions(index)
        probability = separator.join(f"{value:.4f}" for value in predictions.values())
        if not evaluation.multilabel:
            probability = TypedCell.from_value(max(predictions.values()), probability)
        label_cells = map(separator.join, (evaluation.true_labels[index], predictions))
        rows.append([to_cell(data.lines[index]), data.texts[index], *label_cells, probability])
    with writers.open_writer(path, ["line", "text", "label", "prediction", "probability"]) as write:
        write(list(zip(*rows, strict=True)))
    click.echo(f"Wrote {len(rows):,} rows to {path}.", err=True)


def _format_report(summary: dict[str, Any]) -> Iterator[str]:
    template = "{rows:,} rows. Accuracy {accuracy:.1%}, macro-F1 {macro_f1:.1%}."
    coverage = "keeps {kept:.1%} of the rows"
    if summary["multilabel"]:
        template += " Micro-F1 {micro_f1:.1%}. Accuracy counts exact matches of a row's labels."
        coverage = "has {recall:.1%} recall"
    yield template.format(**summary)
    if count := summary["rows_trained_on"]:
        yield f"The model was trained on {count:,} of these rows, which inflates its scores."
    if unknown_labels := summary["unknown_labels"]:
        listing = ", ".join(f"{label!r} ({count:,})" for label, count in unknown_labels.items())
        yield f"Labels unknown to the model, whose rows count as errors: {listing}."
    if classes := [{"label": name, **scores} for name, scores in summary["classes"].items()]:
        yield "\n" + _format_table(classes)
    if summary["confusions"]:
        yield "\nMost frequent confusions:\n" + _format_table(summary["confusions"])
    yield (
        "\nCalibration: the predicted labels have a mean probability of {confidence:.1%}, and "
        "{precision:.1%} are correct. The calibration error is {error:.3f}.\n"
    ).format(**summary["calibration"])
    yield from _format_thresholds(summary["thresholds"], "", coverage)
    if len(by_label := summary["label_thresholds"]) == 2 and not summary["multilabel"]:
        minority = min(by_label, key=lambda label: summary["classes"][label]["rows"])
        yield f"\nFor the minority class, {minority!r}:"
        yield from _format_thresholds(by_label[minority], f"{minority}=", "has {recall:.1%} recall")
    if "against" in summary:
        yield from _format_comparison(summary["against"])


def _format_thresholds(entries: list[dict[str, Any]], prefix: str, template: str) -> Iterator[str]:
    for entry in entries:
        advice = "no threshold reaches it with enough supporting predictions"
        if entry["threshold"] is not None:
            value = shlex.quote(f"{prefix}{entry['threshold']:g}")
            advice = f"--min-probability {value} {template.format(**entry)}"
            advice += f" (support: {entry['support']:,} predictions)"
        yield f"For {entry['precision']:.0%} precision: {advice}."


def _format_comparison(comparison: dict[str, Any]) -> Iterator[str]:
    from sk_textcnn.tools.comparison import MARGIN_COLUMNS, SCORE_NAMES

    yield f"\nAgainst {comparison['model']}:"
    if count := comparison["rows_trained_on"]:
        yield f"That model was trained on {count:,} of these rows, which inflates its scores."
    for score in MARGIN_COLUMNS:
        other, gap, margin = (100 * comparison[score][key] for key in ("other", "gap", "margin"))
        verdict = "a tie" if abs(gap) <= margin else "better" if gap > 0 else "worse"
        yield f"{SCORE_NAMES[score]} {gap:+.1f} ± {margin:.1f} points from {other:.1f}%: {verdict}."
    worse = "\n" + _format_table(comparison["worse"]) if comparison["worse"] else " none."
    yield f"Labels whose F1 decreased:{worse}"


def _format_table(rows: list[dict[str, Any]]) -> str:
    import pandas as pd

    with pd.option_context("display.unicode.east_asian_width", True):
        return pd.DataFrame(rows).to_string(index=False, float_format="{:.1%}".format)
