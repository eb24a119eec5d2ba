"""`--quantization int4` beside llama.cpp's Q4_0 and Q4_K_M on SmolVLM-500M: bytes, mean KL and speed.

    python benchmarks/four_bit.py LLAMA_SERVER FOLDER [--only accuracy|speed]

FOLDER has the decoders F32.gguf, Q4_0.gguf and Q4_K_M.gguf, and the towers mmproj-F32.gguf, mmproj-BF16.gguf and
mmproj-Q8_0.gguf, converted with a longest edge of 1024.

Every format is fed the same replies about real photos, a token at a time. The engines resize and word an image a
little differently, so each is compared with its own float32 run. llama.cpp's server gives only the likeliest tokens,
so for both engines the tokens that are not among the likeliest of both runs count as one.
"""

import argparse
import base64
import io
import json
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from urllib.request import Request, urlopen

import servers
from agreement import PHOTOS, QUESTION, Example, our_logits
from bandwidth import print_share, weight_bytes
from footprint import serving, started, wait_ready
from PIL import Image, ImageOps
from skimage import data

from vlm.bench import WORKLOADS, Load, Server, run_round
from vlm.cli.values import positive
from vlm.config import EngineConfig

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
SIZE = 1024, 512
PEERS = "Q4_0", "Q4_K_M"
TOKENS, LIKELIEST = 64, 256

Logprobs = dict[int, float]  # of the likeliest tokens at one position


@dataclass(frozen=True)
class LlamaCpp:
    program: str
    folder: Path
    flags: Sequence[str]

    def files(self, decoder: str, tower: str) -> tuple[Path, Path]:
        return self.folder / f"{decoder}.gguf", self.folder / f"mmproj-{tower}.gguf"

    @contextmanager
    def serving(self, decoder: str, tower: str) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        model, mmproj = map(str, self.files(decoder, tower))
        with started([self.program, "-m", model, "--mmproj", mmproj, "--port", str(port), *self.flags]) as server:
            wait_ready(server, url := f"http://127.0.0.1:{port}")
            yield url


def photos(count: int) -> list[Image.Image]:
    return [ImageOps.fit(Image.fromarray(getattr(data, name)()).convert("RGB"), SIZE) for name in PHOTOS[:count]]


def peer_reply(url: str, photo: Image.Image, forced: Sequence[int] = ()) -> tuple[list[int], list[Logprobs]]:
    """The greedy reply, or the `forced` one. The server takes the probabilities before it applies a grammar."""
    file = io.BytesIO()
    photo.save(file, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "ignore_eos": not forced}
    body |= {"max_tokens": TOKENS, "logprobs": True, "top_logprobs": LIKELIEST, "cache_prompt": False}
    if forced:
        body["grammar"] = "root ::= " + " ".join(f"<[{token}]>" for token in forced)
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        steps = json.load(response)["choices"][0]["logprobs"]["content"]
    reply = [step["id"] for step in steps]
    if len(reply) != TOKENS or (forced and reply != list(forced)):
        raise RuntimeError(f"llama.cpp did not give the {TOKENS} tokens that were asked for: {reply}")
    return reply, [{entry["id"]: entry["logprob"] for entry in step["top_logprobs"]} for step in steps]


def our_logprobs(cases: Sequence[Example], **options: str) -> list[Logprobs]:
    values, tokens = our_logits(cases, MODEL, max(SIZE), **options).log_softmax(1).topk(LIKELIEST)
    return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def divergence(exact: Logprobs, rounded: Logprobs) -> float:
    pairs = [(math.exp(exact[token]), math.exp(rounded[token])) for token in exact.keys() & rounded.keys()]
    rest = (max(1 - sum(pair[side] for pair in pairs), 1e-7) for side in (0, 1))
    return sum(p * math.log(p / q) for p, q in [*pairs, rest])


def print_accuracy(name: str, size: int, exact: list[Logprobs], rounded: list[Logprobs]) -> None:
    pairs = list(zip(exact, rounded, strict=True))
    agreement = mean(max(a, key=a.get) == max(b, key=b.get) for a, b in pairs)
    print(f"| {name} | {size / 1e6:.1f} | {agreement:.1%} | {mean(divergence(a, b) for a, b in pairs):.4f} |")


def accuracy(peer: LlamaCpp, config: EngineConfig, count: int) -> None:
    cases, exact = [], []
    with peer.serving("F32", "F32") as url:
        for photo in photos(count):
            reply, logprobs = peer_reply(url, photo)
            cases.append(Example(photo, [], reply))
            exact += logprobs
    ours = our_logprobs(cases, dtype="float32"), our_logprobs(cases, quantization="int4")
    print("| Format | Weights, MB | Top-1 agreement | Mean KL |\n|---|---|---|---|")
    print_accuracy("vlm", weight_bytes(config).held, *ours)
    for name in PEERS:
        with peer.serving(name, "Q8_0") as url:
            rounded = [row for case in cases for row in peer_reply(url, case.photo, case.reply)[1]]
        print_accuracy(name, sum(file.stat().st_size for file in peer.files(name, "Q8_0")), exact, rounded)


def speed(peer: LlamaCpp, config: EngineConfig, rounds: int, towers: Sequence[str]) -> None:
    with ExitStack() as stack:
        flags = "--quantization", "int4", "--max-image-edge", str(max(SIZE)), "--no-speculation"
        urls = [("vlm", stack.enter_context(serving(MODEL, *flags))[1])]
        for name in PEERS:  # with each tower, of which the faster counts
            urls += [(name, stack.enter_context(peer.serving(name, tower))) for tower in towers]
        running = [(name, Server.connect(url)) for name, url in urls]
        for _, server in running:
            run_round(server, WORKLOADS["new-image"], Load(4))  # a first request pays for buffers and page faults
        results = {"new-image": servers.measure(running, "new-image", rounds)}
        results["text"] = servers.measure(list(dict(running).items()), "text", 3 * rounds)
        servers.print_table(results)
        print_share(running[0][1], weight_bytes(config).step, TOKENS, 2 * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", metavar="LLAMA_SERVER")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--flags", type=str.split, default="-t 2 -np 1 -c 4096 -fa on", help="for llama-server")
    parser.add_argument("--only", choices=("accuracy", "speed"))
    parser.add_argument("--photos", type=positive, default=len(PHOTOS), help="for accuracy (default: all ten)")
    parser.add_argument("--repeat", type=positive, default=5, help="rounds of new photos (default: 5)")
    parser.add_argument("--towers", nargs="+", default=["Q8_0", "BF16"], help="for speed (default: Q8_0 BF16)")
    args = parser.parse_args()
    peer, config = LlamaCpp(args.program, args.folder, args.flags), EngineConfig(model=MODEL, quantization="int4")
    if args.only != "speed":
        accuracy(peer, config, args.photos)
    if args.only != "accuracy":
        speed(peer, config, args.repeat, args.towers)


if __name__ == "__main__":
    main()
