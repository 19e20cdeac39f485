"""``sk-textcnn predict``: stream a table through a saved model."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import click

import sk_textcnn
from sk_textcnn.cli.io import check_model_path, open_table
from sk_textcnn.cli.io.source import InputFile, ReadOptions, Table, normalize_name
from sk_textcnn.cli.io.writers import Columns, check_output, check_table_path, open_writer
from sk_textcnn.cli.options import add_read_options

BATCH_ROWS, BATCH_CHARACTERS, BATCH_SCORES = 1536, 2**22, 2**22  # Maxima; scores = rows * classes.


@click.command()
@click.argument("model")
@click.argument("file", default="-")
@add_read_options
@click.option("--top-k", type=click.IntRange(1), default=1, help="Number of labels for each row.")
@click.option(
    "--min-probability",
    "thresholds",
    metavar="[LABEL=]P",
    multiple=True,
    help="Leave the prediction empty below P. Repeat it for per-label thresholds.  "
    "[default: 0, or a multi-label model's decision threshold]",
)
@click.option("--explain", is_flag=True, help="Add the phrases with the largest contributions.")
@click.option("--output", "-o", metavar="FILE", help="A .csv or .xlsx to write.  [default: print]")
def predict(
    model: str,
    file: str,
    read_options: ReadOptions,
    top_k: int,
    thresholds: list[str],
    explain: bool,
    output: str | None,
) -> None:
    """Add MODEL's prediction to each row of FILE.

    FILE may also have one text on each line. With no FILE, lines are read from standard input.
    """
    from tqdm import tqdm

    from sk_textcnn.cli.prediction_columns import Annotator
    from sk_textcnn.utils.parallel import get_thread_count

    output = None if output == "-" else output
    check_output(output, [model, file])
    check_table_path(output)
    n_jobs = max(get_thread_count(None) - 1, 1)  # One core reads and writes.
    predictor = sk_textcnn.Predictor.load(check_model_path(model), n_jobs=n_jobs)
    source = InputFile(file, read_options.add_model_columns(predictor))
    with open_table(source, lines_by_default=not read_options.text) as table:
        annotator = Annotator(predictor, top_k, thresholds, explain, read_options.separator or ",")
        for column in table.columns:
            if normalize_name(column) in annotator.names:
                raise table.source.make_error(f"there is already a column {column!r}. Rename it.")
        gc.freeze()  # Otherwise every full collection traverses all of numba's objects.
        prints_to_terminal = output is None and sys.stdout.isatty()
        batch_size = min(BATCH_ROWS, BATCH_SCORES // len(predictor.classes_) + 1)
        with (
            open_writer(output, [*table.columns, *annotator.names]) as write,
            tqdm(desc="Predicting", unit=" rows", disable=prints_to_terminal or None) as progress,
        ):
            for columns in _annotate_batches(_iter_batches(table, batch_size), annotator.annotate):
                write(columns)
                progress.update(len(columns[0]))


def _iter_batches(table: Table, batch_size: int) -> Iterator[tuple[Columns, list[str]]]:
    """Yield each batch's input columns and texts. The last batch may be empty."""
    rows: list[list[str]] = []
    texts, n_characters = [], 0
    for block in table.blocks:
        block_texts = table.get_texts(block)
        rows += block.rows
        texts += block_texts
        n_characters += sum(map(len, block_texts))
        if len(texts) >= batch_size or n_characters > BATCH_CHARACTERS:
            yield list(zip(*rows, strict=True)), texts
            rows, texts, n_characters = [], [], 0
    yield list(zip(*rows, strict=True)), texts


def _annotate_batches(
    batches: Iterator[tuple[Columns, list[str]]], annotate: Callable[[list[str]], Columns]
) -> Iterator[Columns]:
    """Predict each batch in a worker while this thread writes the previous and reads the next."""
    sys.setswitchinterval(2e-5)  # Otherwise the worker waits 5 ms for the GIL after each kernel.
    with ThreadPoolExecutor(1) as executor:
        submitted = ((columns, executor.submit(annotate, texts)) for columns, texts in batches)
        columns, future = next(submitted)
        for next_batch in submitted:
            yield [*columns, *future.result()]
            columns, future = next_batch
        yield [*columns, *future.result()]
