import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import asyncio, os, sys
from vlm import LLM, AsyncLLM, EngineError, SamplingParams

params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
llm, streams = LLM(sys.argv[1]), AsyncLLM(sys.argv[1])
rows = llm.chat_iter([[{"role": "user", "content": "a"}]] * 2, [params, SamplingParams(max_tokens=9, ignore_eos=True)])
next(rows)

async def stream():
    return await streams.generate("a", params)

calls = (lambda: llm.generate("a", params)[0], lambda: asyncio.run(stream()))
for closes in (False, True):
    if not (child := os.fork()):
        for call in (*calls, lambda: next(rows)):
            try:
                call()
                os._exit(2)
            except EngineError as error:
                assert "after a fork" in str(error)
        if closes:
            llm.close(), streams.close()
        sys.exit()  # with its finalizers
    assert os.waitpid(child, 0)[1] == 0
first, second = (call().outputs for call in calls)
assert first == second and next(rows).finished
"""


def test_a_forked_child_gets_an_error_and_leaves_the_parents_engines_alone(tiny_llama):
    subprocess.run([sys.executable, "-c", SCRIPT, tiny_llama], check=True, timeout=300)
