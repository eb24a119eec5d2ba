"""`vlm plan` on the published sizes, from their configs alone."""

import json
import math

import pytest

from benchmarks.published_sizes import SIZES
from tests.support.families import full_only
from vlm.cli import main
from vlm.models.dummy import DummyTensors

_SLOW_TO_PLAN = 5e9  # parameters


@pytest.mark.parametrize("name", [n if size.parameters < _SLOW_TO_PLAN else full_only(n) for n, size in SIZES.items()])
def test_the_weights_are_the_published_count(name, tmp_path, capsys, monkeypatch):
    shapes, read = {}, DummyTensors.read
    monkeypatch.setattr(DummyTensors, "read", lambda *given: shapes.update([given[1:]]) or read(*given))
    assert main(["plan", SIZES[name].save(tmp_path), "--device-memory", "16TiB", "--json"]) == 0
    assert sum(map(math.prod, shapes.values())) == SIZES[name].parameters
    # A few small tensors are kept in float32.
    [rank] = json.loads(capsys.readouterr().out)["capacity"]["ranks"]
    assert rank["weight_bytes"] == pytest.approx(2 * (SIZES[name].parameters + SIZES[name].surplus), rel=1e-3)
