"""Which process imports what, and when."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.processes import ENGINE, RANK, assert_gone, descendants_of, has_torch, running, wait_until
from vlm.config import EngineConfig
from vlm.engine.client import start_engine

SCRIPT = """
import sys

for name in ("starlette", "uvicorn", "llguidance", "prometheus_client"):
    sys.modules[name] = None

from PIL import Image
from vlm import LLM, SamplingParams

content = [{"type": "image_pil", "image_pil": Image.new("RGB", (40, 40))}, {"type": "text", "text": "What?"}]
with LLM(sys.argv[1], device="cpu") as llm:
    [reply] = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=3, ignore_eos=True))
print(len(reply.outputs[0].token_ids))
"""


def test_an_unconstrained_reply_needs_no_server_or_grammar_package(tiny_pixtral):
    run = subprocess.run([sys.executable, "-c", SCRIPT, tiny_pixtral], capture_output=True, text=True, timeout=120)
    assert run.stdout.strip() == "3", run.stderr


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("vlm.engine.client, vlm.engine.replicas", {"torch", "numpy", "PIL", "huggingface_hub", "vlm.models"}),
        (ENGINE, {"torch", "transformers"}),
    ],
)
def test_only_a_rank_imports_torch(modules, unwanted):
    script = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    assert not unwanted & set(imported)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "program"), [(1, ENGINE), (2, RANK)])
def test_ranks_import_torch_before_the_model_is_known(tiny_llama, monkeypatch, ranks, program):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    config, before = EngineConfig(model=tiny_llama, tensor_parallel_size=ranks), descendants_of(os.getpid())
    with closing(start_engine(config, inline=False)):
        wait_until(lambda: sum(has_torch(pid) for pid in set(running(program, os.getpid())) - before) == ranks)
        started = descendants_of(os.getpid()) - before
    assert_gone(started)
