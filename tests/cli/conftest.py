"""What the tests of the commands share."""

import json

import pytest

from clair_nb.cli.app import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a scratch folder. It must succeed, or else fail with `error` in its message."""
    monkeypatch.chdir(tmp_path)

    def command(line, error=None):
        status = main(line.split())
        out, command.notes = capsys.readouterr()
        assert bool(status) == (error is not None), command.notes
        if error is not None:
            assert error in command.notes and "Traceback" not in command.notes and not out
        return json.loads(out) if "--json" in line and error is None else out

    return command
