import pytest

from sparsetable.cli import main


@pytest.fixture
def run(capsys):
    """Runs the command, and returns what it printed."""

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return out + err

    return run
