import pytest
from click.testing import CliRunner

from sk_textcnn.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run a command line in a temporary directory, and check its exit code against ``fails``."""
    monkeypatch.chdir(tmp_path)

    def invoke_main(line, fails=False):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code == fails, result.stderr
        return result.stderr if fails else result.stdout

    return invoke_main
