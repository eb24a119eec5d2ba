"""Batch jobs: throughput against the saturated engine, and peak memory against the number of rows.

python benchmarks/batch.py throughput [--model M] [--rows N]
python benchmarks/batch.py memory [--rows N]
"""

import argparse
import base64
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

import vlm


def conversation(number: int, edge: int | None) -> list[dict[str, Any]]:
    """A request with an image of its own, so that no cache helps, or with none if `edge` is None."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": f"Describe picture {number}."}]
    if edge:
        image = Image.frombytes("RGB", (16, 16), random.Random(number).randbytes(768)).resize((edge, edge))
        image.save(buffer := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        parts.insert(0, {"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": parts}]


def write_rows(path: Path, conversations: Iterable[object], sampling: dict[str, Any]) -> Path:
    with path.open("w") as file:
        for number, messages in enumerate(conversations):
            print(json.dumps({"custom_id": str(number), "body": {"messages": messages, **sampling}}), file=file)
    return path


def throughput(folder: Path, model: str, rows: int) -> None:
    """Compare a job with `LLM.chat`. Both times leave out loading the model, and include the first step."""
    conversations = [conversation(number, 512) for number in range(rows)]
    sampling: dict[str, Any] = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
    # Fewer running sequences than rows, so that the job has to refill the engine.
    options: dict[str, Any] = {"max_num_seqs": max(1, rows // 3), "max_model_len": 1024, "max_image_edge": 512}
    path = write_rows(folder / "in.jsonl", conversations, sampling)
    job = vlm.run_batch(path, folder / "out.jsonl", model, progress=False, **options)
    with vlm.LLM(model, **options) as llm:
        start = time.perf_counter()
        outputs = llm.chat(conversations, vlm.SamplingParams(**sampling), use_tqdm=False)
        seconds = time.perf_counter() - start
    assert job.completion_tokens == sum(len(output.outputs[0].token_ids) for output in outputs)
    print(f"LLM.chat   {rows / seconds:.3f} rows/s")
    print(f"run-batch  {rows / job.seconds:.3f} rows/s, {seconds / job.seconds:.1%} of that")


def memory(folder: Path, rows: int) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.checkpoints import save_pixtral

    (folder / "model").mkdir()
    model = save_pixtral(folder / "model")
    peaks = []
    for count in (rows // 10, rows):
        conversations = (conversation(number, None if number % 50 else 16) for number in range(count))
        path = write_rows(folder / f"in-{count}.jsonl", conversations, {"temperature": 0, "max_tokens": 1})
        flags = ["-i", path, "-o", folder / f"out-{count}.jsonl", "--max-model-len=128", "--num-gpu-blocks-override=1k"]
        job, engine = peak_mebibytes([sys.executable, "-m", "vlm.cli", "run-batch", model, *flags])
        print(f"{count:>9,} rows: job {job:.0f} MiB, engine {engine:.0f} MiB", flush=True)
        peaks.append(job + engine)
    print(f"ten times the rows take {peaks[1] / peaks[0] - 1:+.1%} memory")


def peak_mebibytes(command: list[Any]) -> tuple[float, float]:
    """The resident high-water marks of the command's own process, and of its children together."""
    peaks: dict[int, float] = {}
    with subprocess.Popen(command) as job:
        while job.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                for process in (own := psutil.Process(job.pid), *own.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
            time.sleep(0.2)
    if job.returncode:
        sys.exit(job.returncode)
    return peaks.pop(job.pid), sum(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("throughput", "memory"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="for throughput")
    parser.add_argument("--rows", type=int, help="15 for throughput, 100,000 for memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.part == "throughput":
            throughput(Path(folder), args.model, args.rows or 15)
        else:
            memory(Path(folder), args.rows or 100_000)


if __name__ == "__main__":
    main()
