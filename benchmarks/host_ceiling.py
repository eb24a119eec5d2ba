"""What the host could serve if the GPU took no time: `vlm serve` over HTTP, with an executor that returns at once.

    python -m benchmarks.host_ceiling [--source FOLDER] [--workload NAME ...]

The model has Pixtral-12B's vocabulary size, prompt format and image geometry, and the engine has a GPU's defaults.
The workers' own host time (inputs, launches) is not included. `--source` measures another checkout's package.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image

from benchmarks import pixtral_12b
from vlm.bench.inputs import Pictures, unique_text

PAGE = 1680, 2240
STAGES = ("JPEG decoding", "Resizing and hashing", "HTTP loop", "Other threads", "Step loop", "Engine's other threads")
_SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_MODEL = pixtral_12b.resized(_SMALL | {"num_key_value_heads": 4, "head_dim": 16}, _SMALL)


class Workload(NamedTuple):
    title: str
    requests: int
    clients: int
    tokens: int
    pages: int = 0  # how many different ones; 0 streams text
    step_seconds: float = 0


WORKLOADS = {
    "documents": Workload("New 1680x2240 JPEGs", requests=48, clients=16, tokens=128, pages=48),
    # Steps that take no time hold one row each. These share their steps, as on a GPU.
    "paced-documents": Workload("New JPEGs, a step every 20 ms", 48, 48, tokens=128, pages=48, step_seconds=0.02),
    "seen": Workload("Four such JPEGs, asked about again", requests=96, clients=16, tokens=128, pages=4),
    "streams": Workload("256 streams", requests=256, clients=256, tokens=400),
    # An engine that outruns the HTTP process lets it write several tokens at once. A GPU would not.
    "paced-streams": Workload("256 streams, a step every 20 ms", 256, 256, tokens=200, step_seconds=0.02),
}


class Server(NamedTuple):
    port: int
    folder: Path

    def tell(self, step_seconds: float) -> Counter[str]:
        """Set the length of a step. Returns each stage's processor time so far, and the counts of steps and rows."""
        totals: Counter[str] = Counter()
        for process in ("http", "engine"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(str(self.folder / process))
                probe.sendall(b"%f\n" % step_seconds)
                totals.update(json.load(probe.makefile()))
        return totals


@contextmanager
def serving(source: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1], Path(folder))
        free.close()
        flags = f"--port {server.port} --load-format dummy --max-model-len 8192 --num-gpu-blocks-override 20000"
        command = [sys.executable, "-P", Path(__file__).with_name("host_probe.py"), folder, "vlm.cli", "serve"]
        command += [pixtral_12b.save(server.folder, fp8=False, config=_MODEL), *flags.split()]
        command += ["--host", "127.0.0.1", "--device", "cpu", "--kernels", "reference", "--served-model-name", "m"]
        with (log := server.folder / "log").open("w") as output:
            environment = os.environ | {"PYTHONPATH": str(source.resolve())}
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            while "Serving on" not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


def new_pages(count: int) -> list[str]:
    """Data URLs of one photo-like scene, each with a different corner."""
    scene, urls = Image.open(io.BytesIO(Pictures(PAGE).jpeg())), []
    for _ in range(count):
        scene.paste(Image.frombytes("RGB", (32, 32), os.urandom(32 * 32 * 3)))
        scene.save(encoded := io.BytesIO(), "JPEG", quality=90)
        urls.append("data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())
    return urls


def http_requests(workload: Workload, pages: list[str]) -> list[bytes]:
    requests = []
    for index in range(workload.requests):
        content = [{"type": "text", "text": unique_text("Transcribe it.")}]
        if pages:
            content.insert(0, {"type": "image_url", "image_url": {"url": pages[index % len(pages)]}})
        fields = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": workload.tokens}
        fields |= {"ignore_eos": True} | ({} if pages else {"stream": True, "stream_options": {"include_usage": True}})
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-type: application/json"
        requests.append(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(body := json.dumps(fields).encode()), body))
    return requests


async def send_all(port: int, requests: list[bytes], workload: Workload) -> None:
    """Replies are not parsed, so that the client takes little of the cores that it shares."""
    waiting = iter(requests)

    async def client() -> None:
        for request in waiting:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            reply = await reader.read()
            writer.close()
            if b'"completion_tokens":%d' % workload.tokens not in reply[-1000:]:
                raise RuntimeError(f"a reply is not whole: {reply[-500:]!r}")

    await asyncio.gather(*(client() for _ in range(workload.clients)))


def measure(server: Server, workload: Workload) -> dict[str, float]:
    """Rates, and core-milliseconds for each document or for each 256 tokens."""
    pages = new_pages(workload.pages) if workload.pages else []
    if 0 < workload.pages < workload.requests:
        asyncio.run(send_all(server.port, http_requests(workload, pages)[: workload.pages], workload))
    requests = http_requests(workload, pages)
    before, began = server.tell(workload.step_seconds), time.perf_counter()
    asyncio.run(send_all(server.port, requests, workload))
    seconds, spent = time.perf_counter() - began, server.tell(0)
    spent.subtract(before)
    tokens = workload.requests * workload.tokens
    units = workload.requests if pages else tokens / 256
    figures = {"Requests/s": workload.requests / seconds, "Tokens/s": tokens / seconds}
    figures["Rows a step"] = spent["rows"] / spent["steps"]
    costs = {stage: 1000 * spent[stage] / units for stage in STAGES}
    return figures | costs | {"All but JPEG decoding": sum(costs.values()) - costs["JPEG decoding"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1], help="the folder that holds vlm/")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeat", type=int, default=3, help="rounds, of which the median is shown (default: 3)")
    args = parser.parse_args()
    with serving(args.source) as server:
        measure(server, Workload("Warm-up", requests=4, clients=4, tokens=8, pages=4))
        results = {name: [measure(server, WORKLOADS[name]) for _ in range(args.repeat)] for name in args.workload}
    print("Stages are in core-milliseconds, for each document or for each 256 streamed tokens.\n")
    print("| |", " | ".join(WORKLOADS[name].title for name in results), "|\n" + "|---" * (len(results) + 1) + "|")
    for row in results[args.workload[0]][0]:
        medians = (median(figures[row] for figures in rounds) for rounds in results.values())
        print(f"| {row} |", " | ".join(f"{value:,.{0 if value >= 100 else 2}f}" for value in medians), "|")


if __name__ == "__main__":
    main()
