"""``sk-textcnn compare``: the TextCNN against the TF-IDF baselines."""

import sys
from collections import Counter
from typing import Any

import click

import sk_textcnn
from sk_textcnn.cli.io.labels import LabeledDataset, read_training_data
from sk_textcnn.cli.io.source import InputFile, ReadOptions
from sk_textcnn.cli.io.writers import check_output, check_plot_path, write_plot
from sk_textcnn.cli.options import add_training_options, get_model_inputs, make_model

CNN = "textcnn"
LANGUAGE_SAMPLE_SIZE = 2000


@click.command()
@click.argument("file", required=False)
@add_training_options
@click.option("--folds", type=click.IntRange(2), default=5, show_default=True)
@click.option("--plot", metavar="IMAGE", help="Also plot the scores, as .png, .svg or .pdf.")
def compare(
    file: str | None,
    read_options: ReadOptions,
    vectors: tuple[str, ...],
    assignments: list[str],
    folds: int,
    plot: str | None,
) -> None:
    """Cross-validate a TextCNN and TF-IDF baselines on FILE.

    With no FILE it runs on a small bundled sample.
    """
    from sk_textcnn.estimators.baselines import make_baselines

    if plot:
        check_output(plot, [file, *get_model_inputs(vectors, assignments)])
        check_plot_path(plot)
    if file:
        data = read_training_data(InputFile(file, read_options))
    else:
        texts, labels = sk_textcnn.load_sample()
        data = LabeledDataset(texts, labels, counts=Counter(labels))
    data.check_folds(folds)
    cnn = make_model(vectors, assignments)
    models, verbose = {CNN: cnn} | make_baselines(data.texts), sys.stderr.isatty()
    scores = sk_textcnn.compare(
        data.texts, data.labels, models, folds, random_state=cnn.random_state, verbose=verbose
    )
    name = file or "The bundled sample (model-written and model-labeled)"
    click.echo(f"{name}: {len(data.texts):,} texts, {data.describe_labels()}, {folds} folds")
    if n_duplicates := scores.attrs["repeated_texts"]:
        click.echo(f"Duplicates of earlier texts: {n_duplicates:,}. Duplicates share a fold.")
    output = f"\n{format_scores(scores)}\n\n{format_verdict(scores, 'accuracy')}"
    if data.is_imbalanced:
        output += f"\n{format_verdict(scores, 'macro_f1')}"
    if not cnn.tokenizer.vectors:
        output += f"\nTo improve {CNN}, try --vectors {_suggest_vectors(data.texts)}."
    click.echo(output)
    if plot:
        write_plot(sk_textcnn.ComparisonDisplay.from_scores(scores).figure_, plot)


def format_scores(scores: Any) -> str:
    from sk_textcnn.tools.comparison import SCORE_NAMES

    table = scores[[]].rename_axis(None)
    for score in filter(scores.__contains__, SCORE_NAMES):
        pairs = zip(100 * scores[score], 100 * scores[f"{score}_std"].fillna(0), strict=True)
        table[f"{SCORE_NAMES[score]}, %"] = [f"{mean:.1f} ± {std:.1f}" for mean, std in pairs]
    table["Fit, s"] = scores["fit_seconds"].map("{:.2f}".format)
    table["Texts/s"] = scores["texts_per_second"].map("{:,.0f}".format)
    return table.to_string(col_space=13)


def format_verdict(scores: Any, score: str) -> str:
    """Name the models within the margin of error of the best, and the CNN's lead or deficit."""
    from sk_textcnn.tools.comparison import MARGIN_COLUMNS

    gaps = (100 * (scores[score].max() - scores[score])).sort_values(kind="stable")
    margins, name = 100 * scores[MARGIN_COLUMNS[score]], score.replace("_f1", "-F1")
    best, runner_up = gaps.index[:2]
    tied = [model for model, gap in gaps.items() if gap <= margins[model] + 1e-9]
    result = f"{', '.join(tied[:-1])} and {tied[-1]} tie" if len(tied) > 1 else f"{best} wins"
    other = runner_up if best == CNN else CNN
    return (
        f"{result} on {name}. {other} is {gaps[other]:.1f} points behind {best}, "
        f"{'within' if other in tied else 'outside'} the margin of error (± {margins[other]:.1f})."
    )


def _suggest_vectors(texts: list[str]) -> str:
    from sk_textcnn.text.chinese import HAN

    sample = "".join(text[:200] for text in texts[:: len(texts) // LANGUAGE_SAMPLE_SIZE + 1])
    letters = "".join(filter(str.isalpha, sample))
    if len(letters.encode("ascii", "ignore")) >= 0.995 * len(letters):
        return "english"
    return "chinese" if len("".join(HAN.findall(letters))) >= 0.7 * len(letters) else "multilingual"
