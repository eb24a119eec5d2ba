"""Starts each of the published vLLM command lines with a tiny checkpoint in the model's place, and asks it a question.

    python -m benchmarks.published_commands [NUMBER...]

Only the address is changed, to a free port on loopback. Many lines start eight ranks, so this takes minutes.
"""

import base64
import io
import json
import re
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

from tests.support.checkpoints import save_pixtral
from tests.support.mistral import save_mistral3, save_mistral_layout
from tests.support.photos import noise
from tests.support.qwen import save_qwen3_vl
from tests.support.server import running_server
from tests.support.tekken import save_tokenizer

LINES = Path(__file__).parents[1] / "tests/cli/published_commands.txt"


def main() -> None:
    lines = re.findall(r"(?m)^vllm serve (.*)", LINES.read_text())
    chosen = [int(number) for number in sys.argv[1:]] or range(len(lines))
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        models = save_models(Path(scratch))
        for number in chosen:
            name, *flags = shlex.split(lines[number])
            model = next(folder for prefix, folder in models.items() if name.startswith(prefix))
            try:
                with redirect_stdout(io.StringIO()):  # the server's log
                    result = f"answered, from a prompt of {prompt_tokens(model, flags)} tokens"
            except Exception as error:
                result, failed = f"FAILED: {error}", failed + 1
            print(f"{number:2} {name}: {result}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} lines started and answered")
    sys.exit(bool(failed))


def prompt_tokens(model: Path, flags: list[str]) -> int:
    noise(64, 64).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    with running_server(model, *flags, "--host", "127.0.0.1", "--port", "0") as server:
        messages = [{"role": "user", "content": content}]
        reply = server.client().chat.completions.create(model=str(model), messages=messages, max_tokens=2)
    return reply.usage.prompt_tokens


def save_models(root: Path) -> dict[str, Path]:
    """By the start of the published names. Each has its original's layout, kind of tokenizer and context length."""
    qwen = Path(save_qwen3_vl(root / "qwen", dtype=torch.bfloat16))
    config = json.loads((qwen / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 262_144
    (qwen / "config.json").write_text(json.dumps(config))
    return {
        "Qwen/": qwen,
        "mistralai/Pixtral": in_mistrals_layout(save_pixtral(root / "pixtral"), image_patch_size=16),
        "mistralai/": in_mistrals_layout(save_mistral3(root / "small"), image_patch_size=14, spatial_merge_size=2),
    }


def in_mistrals_layout(source: str, **image_sizes: int) -> Path:
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    model.resize_token_embeddings(20_000, mean_resizing=False)
    folder = save_mistral_layout(model, source, Path(f"{source}-native"), max_position_embeddings=131_072)
    tekken = json.loads((path := save_tokenizer(folder, "tekken-v7")).read_text())
    path.write_text(json.dumps(tekken | {"multimodal": {"max_image_size": 112, **image_sizes}}))
    return folder


if __name__ == "__main__":
    main()
