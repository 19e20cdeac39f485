"""The ``sk-textcnn`` command, and ``python -m sk_textcnn``."""

import sys


def main() -> None:
    try:
        from sk_textcnn import cli
    except ModuleNotFoundError as error:
        sys.exit(f"Error: The command needs {error.name}. Run: pip install click tqdm")
    cli.main(prog_name="sk-textcnn")


if __name__ == "__main__":
    main()
