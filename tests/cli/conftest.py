import jax
import pytest

from hipjax.cli import main, runtime


@pytest.fixture
def hipjax(capsys, monkeypatch, tmp_path):
    """Runs a command in a fresh folder, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime, "start", jax.random.key)  # The cache is for a whole process.

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
