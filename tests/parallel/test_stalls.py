"""A slow step is left to finish, and an engine that cannot go on says so."""

from contextlib import closing

import pytest

from tests.support.photos import noise, user
from tests.support.processes import forked_ranks, slow_tower
from tests.support.same import traced
from vlm import LLM, EngineError
from vlm.engine.client import EngineProcess
from vlm.engine.executor.executor import LocalExecutor, ProcessExecutor
from vlm.engine.executor.ipc import Peer
from vlm.engine.messages import Abort

pytestmark = pytest.mark.slow

TIMEOUT, LONGER = 2, 4
PHOTO = [user(noise(64, 64))]


def test_a_lone_rank_that_computes_has_not_stalled(tiny_pixtral, monkeypatch):
    errors = []
    monkeypatch.setattr(LocalExecutor, "fail", lambda self, error: errors.append(str(error)))
    with slow_tower(LONGER), LLM(tiny_pixtral, device="cpu", rank_timeout=TIMEOUT) as llm:
        llm.chat(PHOTO, traced(1))
    assert not errors


def test_one_stage_may_wait_while_another_computes(tiny_pixtral):
    with (
        forked_ranks(slow_tower, LONGER),
        LLM(tiny_pixtral, device="cpu", pipeline_parallel_size=2, rank_timeout=TIMEOUT) as llm,
    ):
        assert llm.chat(PHOTO, traced(1))[0].finished


def test_a_collective_that_one_rank_never_joins_is_a_stall(tiny_llama, monkeypatch):
    monkeypatch.setattr(ProcessExecutor, "execute", lambda self, plan: self._ranks[0].send(plan))
    monkeypatch.setattr(ProcessExecutor, "sample", lambda self, command: self._expect(0))
    with (
        forked_ranks(),
        LLM(tiny_llama, device="cpu", tensor_parallel_size=2, rank_timeout=TIMEOUT) as llm,
        pytest.raises(EngineError, match="a step stalled"),
    ):
        llm.generate("Hi")


def test_an_error_while_reading_a_ranks_answer_fails_the_engine(tiny_llama, monkeypatch):
    def receive(self):
        raise MemoryError("no room for the answer")

    monkeypatch.setattr(Peer, "receive", receive)
    with forked_ranks(), pytest.raises(EngineError, match=r"rank \d: MemoryError: no room"):
        LLM(tiny_llama, tensor_parallel_size=2)


def test_a_message_that_cannot_be_sent_fails_the_engine():
    with closing(EngineProcess()) as engine, pytest.raises(EngineError, match=r"cannot write.*UnicodeEncodeError"):
        engine.send(Abort("\ud800"))
        engine.poll()
