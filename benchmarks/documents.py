"""granite-docling on each page of a folder of PDFs: with the text layer's drafts against none, and beside a peer.

    python benchmarks/documents.py drafts FOLDER [--rounds N] [--quantization int8]
    python benchmarks/documents.py servers FOLDER vlm=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080

The first server gets the PDF. The others get the page as a PNG, whose drawing is not counted. Start them all afresh,
since a page that was seen before is in their caches.
"""

import argparse
import base64
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import openai

from vlm import LLM, SamplingParams
from vlm.media.documents import page_as_png, page_count

MODEL = "ibm-granite/granite-docling-258M"
QUESTION = {"type": "text", "text": "Convert this page to docling."}
MAX_TOKENS = 4096


class Page(NamedTuple):
    file: Path
    number: int
    png: bytes
    text: str

    def __str__(self) -> str:
        return f"{self.file.stem}, {self.number}" + ("" if self.text else " (no text)")


def pages_in(folder: Path) -> list[Page]:
    numbered = [(file, n) for file in sorted(folder.glob("*.pdf")) for n in range(1, page_count(file) + 1)]
    return [Page(file, number, *page_as_png(file, number)) for file, number in numbered]


def compare_drafts(pages: list[Page], rounds: int, quantization: str | None) -> None:
    """After its first round a page is in the prefix cache, so what is left of a request is its decoding."""
    print("| Page | Tokens | New page, s | Off, s | On, s | Ratio (range) |\n|---|---|---|---|---|---|")
    totals = {"on": 0.0, "off": 0.0}
    with LLM(MODEL, quantization=quantization) as on, LLM(MODEL, quantization=quantization, speculation=False) as off:
        for page in pages:
            messages = [
                {"role": "user", "content": [{"type": "image", "image": page.file, "pages": page.number}, QUESTION]}
            ]
            seconds: dict[str, list[float]] = {"on": [], "off": []}
            for turn in range(rounds + 1):
                # The first round compares logprobs too, which would add their own time to the others.
                params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, logprobs=None if turn else 1)
                replies = []
                for kind, llm in [("on", on), ("off", off)][:: -1 if turn % 2 else 1]:
                    start = time.perf_counter()
                    [choice] = llm.chat(messages, params, use_tqdm=False)[0].outputs
                    seconds[kind].append(time.perf_counter() - start)
                    replies.append((choice.token_ids, choice.logprobs))
                if replies[0] != replies[1]:
                    raise SystemExit(f"{page}: the replies differ")
            ratios = [slow / fast for fast, slow in zip(seconds["on"][1:], seconds["off"][1:], strict=True)]
            typical = {kind: median(values[1:]) for kind, values in seconds.items()}
            cells = [
                page,
                len(choice.token_ids),
                f"{seconds['off'][0]:.1f}",
                f"{typical['off']:.2f}",
                f"{typical['on']:.2f}",
            ]
            print("", *cells, f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})", "", sep=" | ", flush=True)
            for kind in totals if page.text else ():
                totals[kind] += typical[kind]
    print(f"Pages with text: {totals['off']:.1f} s off, {totals['on']:.1f} s on, {totals['off'] / totals['on']:.2f}x")


def convert(client: openai.OpenAI, part: dict) -> tuple[float, float, openai.types.CompletionUsage]:
    """The seconds to the first token and to the last, and the token counts."""
    start, first = time.perf_counter(), None
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": [part, QUESTION]}],
        temperature=0,
        max_tokens=MAX_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"skip_special_tokens": False},
    ):
        if first is None and chunk.choices and chunk.choices[0].delta.content:
            first = time.perf_counter() - start
    if chunk.usage.prompt_tokens_details.cached_tokens > chunk.usage.prompt_tokens / 2:
        raise SystemExit(f"{client.base_url} has seen this page before; start it again")
    return first, time.perf_counter() - start, chunk.usage


def compare_servers(pages: list[Page], servers: dict[str, str]) -> None:
    clients = {name: openai.OpenAI(base_url=f"{url}/v1", api_key="unused") for name, url in servers.items()}
    ours, totals = next(iter(clients)), {name: [0.0, 0.0, 0] for name in clients}
    print("| Page | Server | Prompt | Reply | First token, s | Whole page, s |\n|---|---|---|---|---|---|")
    for turn, page in enumerate(pages):
        as_pdf = {"file_data": _data_url("application/pdf", page.file.read_bytes()), "pages": page.number}
        as_png = {"type": "image_url", "image_url": {"url": _data_url("image/png", page.png)}}
        for name in list(clients)[:: -1 if turn % 2 else 1]:
            first, whole, usage = convert(clients[name], {"type": "file", "file": as_pdf} if name == ours else as_png)
            cells = [page, name, usage.prompt_tokens, usage.completion_tokens, f"{first:.1f}", f"{whole:.1f}"]
            print("", *cells, "", sep=" | ", flush=True)
            if page.text:
                totals[name] = [
                    sum(pair) for pair in zip(totals[name], (first, whole, usage.completion_tokens), strict=True)
                ]
    for name, (first, whole, tokens) in totals.items():
        ratio = whole / totals[ours][1]
        print(f"{name}, pages with text: {whole:.1f} s ({ratio:.2f}x), {first:.1f} s to first tokens, {tokens} tokens")


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    drafts, servers = modes.add_parser("drafts"), modes.add_parser("servers")
    for mode in (drafts, servers):
        mode.add_argument("folder", type=Path)
    drafts.add_argument("--rounds", type=int, default=3)
    drafts.add_argument("--quantization")
    servers.add_argument("servers", nargs="+", metavar="NAME=URL")
    args = parser.parse_args()
    if args.mode == "drafts":
        compare_drafts(pages_in(args.folder), args.rounds, args.quantization)
    else:
        compare_servers(pages_in(args.folder), dict(server.split("=", 1) for server in args.servers))


if __name__ == "__main__":
    main()
