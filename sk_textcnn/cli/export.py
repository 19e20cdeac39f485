"""``sk-textcnn export``: write a saved model as ONNX and tokenizer.json."""

import click

import sk_textcnn
from sk_textcnn.cli.io import check_model_path
from sk_textcnn.cli.io.writers import check_output
from sk_textcnn.utils.files import expand_path


@click.command()
@click.argument("model")
@click.argument("directory")
def export(model: str, directory: str) -> None:
    """Write MODEL into DIRECTORY as ONNX and tokenizer.json, which run without Python."""
    from sk_textcnn.export.files import FILES, export_directory

    if expand_path(directory).is_file():
        raise ValueError(f"{directory} is a file. Give the model first, and then a directory.")
    check_model_path(model)
    for name in FILES if expand_path(directory).is_dir() else ():
        check_output(str(expand_path(directory) / name), [model])
    export_directory(sk_textcnn.load(model), directory)
    click.echo(f"Wrote {', '.join(FILES)} in {directory}, and checked them against the model.")
