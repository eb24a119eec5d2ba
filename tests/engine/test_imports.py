"""The SDK runs where the server's and the grammars' packages are not installed."""

import subprocess
import sys

SCRIPT = """
import sys

for name in ("fastapi", "starlette", "uvicorn", "llguidance", "prometheus_client"):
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
