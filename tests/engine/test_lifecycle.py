"""An engine lives in other people's programs, and leaves nothing behind."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from tests.support.processes import children_of
from tests.support.same import traced
from vlm import LLM
from vlm.text.decoder import Decoder


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_close_frees_the_weights_at_once(tiny_llama, monkeypatch, kernels):
    decoders, run = weakref.WeakSet(), Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, *given: decoders.add(self) or run(self, *given))
    gc.disable()
    try:
        with LLM(tiny_llama, kernels=kernels, device="cpu") as llm:
            llm.generate("Hi", traced(4))
            assert len(decoders) == 1
        assert len(decoders) == 0
    finally:
        gc.enable()


@pytest.mark.slow
def test_dropping_an_llm_ends_its_ranks(tiny_llama, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("scripts add paths like this one")])
    before = children_of(os.getpid())
    llm = LLM(tiny_llama, tensor_parallel_size=2)
    assert len(children_of(os.getpid()) - before) == 2
    del llm
    assert children_of(os.getpid()) <= before


def test_the_callers_default_dtype_does_not_matter(tiny_llama):
    with LLM(tiny_llama) as llm:
        torch.set_default_dtype(torch.bfloat16)
        try:
            [output] = llm.generate("Hi", traced(2, logit_bias={50: 100}, frequency_penalty=0.1))
        finally:
            torch.set_default_dtype(torch.float32)
    assert list(output.outputs[0].token_ids) == [50, 50]


FORKING = """
import os, pathlib, sys
from vlm import LLM, SamplingParams

def sockets():
    return sum(path.is_socket() for path in list(pathlib.Path("/proc/self/fd").iterdir()))

before, greedy = sockets(), SamplingParams(temperature=0, max_tokens=5)
llm = LLM(sys.argv[1], device="cpu", **{sys.argv[2]: 2})
[first] = llm.generate("Hi", greedy)
if (child := os.fork()) == 0:
    sys.exit(sockets() - before)
assert os.waitpid(child, 0)[1] == 0
[second] = llm.generate("Hi", greedy)
assert second.outputs[0].token_ids == first.outputs[0].token_ids
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "data_parallel_size"])
def test_a_fork_holds_no_socket_and_exits_without_harming_the_engine(tiny_llama, layout):
    run = subprocess.run([sys.executable, "-c", FORKING, tiny_llama, layout], capture_output=True, timeout=120)
    assert run.returncode == 0 and b"Traceback" not in run.stderr, run.stderr.decode()
