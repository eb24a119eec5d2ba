import json

import pytest

from vlm.cli import main


@pytest.fixture
def verify(capsys):
    """Runs the command, checks that its status fits its report, and returns the report."""

    def run(*argv):
        status = main(["verify", *map(str, argv), "--json"])
        captured = capsys.readouterr()
        assert captured.out, captured.err
        report = json.loads(captured.out)
        assert status == (1 if report["first_difference"] else 0)
        return report

    return run
