import pytest

from vlm.engine.speculation.costs import RowCosts


@pytest.fixture
def every_draft(monkeypatch):
    """Verify every guess, so that the machine's speed does not decide what a test covers."""
    monkeypatch.setattr(RowCosts, "worthwhile", lambda self, sequences, chances: len(chances))
