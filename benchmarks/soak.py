"""Mixed traffic against a tiny model's server: `python -m benchmarks.soak`. Exits 1 unless all is well."""

import argparse
import asyncio
import base64
import io
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak_inputs import unusual_requests
from tests.support.checkpoints import save_pixtral
from tests.support.processes import descendants_of
from tests.support.same import Trace, assert_same
from tests.support.server import RunningServer, running_server

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
COMMON = "--max-model-len 1024 --max-num-seqs 64"
# Every cache is small enough to fill early, so that later growth is a leak.
LOADED = f"{COMMON} --num-gpu-blocks-override 96 --mm-processor-cache-gb 0.002 --mm-encoder-cache-gb 0.0005"
LOADED += " --max-stored-responses 16"
UNLOADED = f"{COMMON} --no-enable-prefix-caching --mm-processor-cache-gb 0 --mm-encoder-cache-gb 0"
MAX_GROWTH_MIB = 16  # over the second half of the requests
HELD = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "encoder_cache_rows_in_use"]
WORDS = ["What", "is", "in", "this", "picture", "Describe", "the", "image", "compare", "two", "weather"]


def image_part(data: bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()}}


def noise(rng: random.Random) -> bytes:
    size, png = (rng.randint(8, 64), rng.randint(8, 64)), io.BytesIO()
    Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).save(png, "PNG")
    return png.getvalue()


def schema(rng: random.Random) -> Json:
    properties = {"n": {"type": "integer", "maximum": rng.randrange(20), "minimum": 0}, "ok": {"type": "boolean"}}
    return {"type": "object", "properties": properties, "required": ["n", "ok"], "additionalProperties": False}


def case(number: int) -> tuple[str, Json, list[bytes]]:
    """A good request, the same for the same number: its path, its body and its images."""
    rng = random.Random(number)
    text = "Describe the image, then compare the two images. " * rng.randrange(4) + " ".join(rng.choices(WORDS, k=6))
    body: Json = {"max_tokens": rng.randint(2, 24), "temperature": 0}
    if rng.random() < 0.2:
        body |= {"n": 2, "temperature": 1, "seed": number}
    if rng.random() < 0.1:
        return COMPLETIONS, body | {"prompt": text, "logprobs": 4}, []
    images = [noise(rng) for _ in range(rng.choice([0, 1, 1, 2]))]
    content = [{"type": "text", "text": text}, *map(image_part, images)]
    body |= {"messages": [{"role": "user", "content": content}], "logprobs": True, "top_logprobs": 4}
    if (kind := rng.random()) < 0.1:
        body["tools"] = [{"type": "function", "function": {"name": "count", "parameters": schema(rng)}}]
        body |= {"tool_choice": rng.choice(["auto", "required"]), "max_tokens": 48}
    elif kind < 0.2:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "count", "schema": schema(rng)}}
    return CHAT, body, images


def bad_body(rng: random.Random) -> bytes:
    def said(content: object) -> Json:
        return {"messages": [{"role": "user", "content": content}]}

    faults = [
        said([image_part(noise(rng)[:100])]),
        said([image_part(b"not an image")]),
        said("~" * 2000),
        said(7),
        {"max_tokens": 10**6},
        {"temperature": -1},
        {"model": "another"},
        {"structured_outputs": {"regex": "(unclosed"}},
        {"structured_outputs": {"json": {"$ref": "#/$defs/missing"}}},
        {"tool_choice": {"type": "function", "function": {"name": "missing"}}},
    ]
    return rng.choice([b'{"messages": [', *(json.dumps(said("Hi") | fault).encode() for fault in faults)])


@dataclass
class Choice:
    """What a stream and a whole reply have in common. Tokens go by their text, as the API gives them."""

    trace: Trace = field(default_factory=lambda: Trace([], []))
    text: str = ""  # with the calls' names and arguments
    finish_reason: str | None = None

    def extend(self, part: Json) -> None:
        message, scores = part.get("message") or part.get("delta") or {}, part["logprobs"] or {}
        self.text += part.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            self.text += call["function"].get("name", "") + call["function"]["arguments"]
        self.finish_reason = part["finish_reason"]
        for entry in scores.get("content") or ():
            top = {(each["token"], *(each["bytes"] or ())): each["logprob"] for each in entry["top_logprobs"]}
            self._add((entry["token"], *(entry["bytes"] or ())), entry["logprob"], top)
        for row in zip(*(scores.get(key, ()) for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True):
            self._add(*row)

    def _add(self, token: Any, logprob: float, top: dict[Any, float]) -> None:
        self.trace.token_ids.append(token)
        self.trace.logprobs.append(top | {token: logprob})


def choices_of(response: httpx.Response, stream: bool) -> dict[int, Choice]:
    assert response.status_code == 200, f"status {response.status_code}: {response.text[:200]}"
    events = [response.text]
    if stream:
        *events, done, _ = response.text.split("\n\n")
        assert done == "data: [DONE]", "the stream has no end"
    choices: dict[int, Choice] = defaultdict(Choice)
    for event in events:
        chunk = json.loads(event.removeprefix("data: "))
        assert "error" not in chunk, f"an error in the stream: {chunk}"
        for part in chunk["choices"]:
            choices[part["index"]].extend(part)
    return choices


def compare(actual: dict[int, Choice], expected: dict[int, Choice]) -> None:
    assert actual.keys() == expected.keys(), "a choice is missing"
    for index, wanted in expected.items():
        ours = actual[index]
        assert_same(ours.trace, wanted.trace)
        if ours.trace.token_ids == wanted.trace.token_ids:
            assert (ours.text, ours.finish_reason) == (wanted.text, wanted.finish_reason), "the text or ending differs"


def resident_mib(pid: int) -> float:
    kib = 0
    for process in {pid, *descendants_of(pid)}:
        with suppress(OSError):
            kib += sum(map(int, re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())))
    return kib / 1024


def scrape(url: str) -> dict[str, float]:
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            name = sample.name.removeprefix("vllm:")
            totals[name] = totals.get(name, 0) + sample.value
    return totals


class Soak:
    def __init__(self, requests: int, clients: int) -> None:
        self.requests, self.clients = requests, clients
        self.answers: defaultdict[int, list[dict[int, Choice]]] = defaultdict(list)  # by case
        self.sent: Counter[str] = Counter()
        self.images: set[int] = set()
        self.memory: list[float] = []
        self.problems: list[str] = []

    async def load(self, server: RunningServer) -> None:
        numbers = iter(range(1, self.requests + 1))

        async def client() -> None:
            # A new connection for each request, so that none is reused just as the server times it out.
            limits = httpx.Limits(max_keepalive_connections=0)
            async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=limits) as http:
                for number in numbers:
                    if number % (self.requests // 10) == 0:
                        self.memory.append(resident_mib(server.process.pid))
                    try:
                        await self._send(http, random.Random(f"request {number}"))
                    except (AssertionError, httpx.HTTPError) as error:
                        self.problems.append(f"request {number}: {error!r}")

        await asyncio.gather(*(client() for _ in range(self.clients)))

    async def _send(self, http: httpx.AsyncClient, rng: random.Random) -> None:
        if (draw := rng.random()) < 0.1:
            self.sent["bad"] += 1
            response = await http.post(CHAT, content=bad_body(rng), headers={"content-type": "application/json"})
            assert response.status_code in (400, 404), f"status {response.status_code} for a bad request"
            return
        if draw > 0.95:
            name, send = rng.choice(list(unusual_requests().items()))
            self.sent[name] += 1
            await send(http, rng)
            return
        # Cases repeat, so the caches are hit as well as churned.
        number, stream = rng.randrange(self.requests * 3 // 10), rng.random() < 0.5
        path, body, images = case(number)
        body |= {"stream": stream, "cache_salt": rng.choice([None, None, "tenant"])}
        if draw < 0.2:
            self.sent["disconnecting"] += 1
            endless = not body.keys() & {"response_format", "tools"}
            await self._leave(http, path, body | {"max_tokens": 300, "ignore_eos": endless}, rng)
            return
        self.sent.update(["good", *(key for key in ("stream", "n", "tools", "response_format") if body.get(key)), path])
        self.images.update(map(hash, images))
        self.answers[number].append(choices_of(await http.post(path, json=body), stream))

    async def _leave(self, http: httpx.AsyncClient, path: str, body: Json, rng: random.Random) -> None:
        """After a time, which finds the request anywhere from unread to running, or after a stream's first tokens."""
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.choice([0.01, 0.1, 0.5, 2])), http.stream("POST", path, json=body) as reply:
                assert reply.status_code == 200, f"status {reply.status_code}"
                lines = 0
                async for _ in reply.aiter_lines():
                    if (lines := lines + 1) == 10:
                        break

    def check_state(self, server: RunningServer) -> None:
        deadline = time.monotonic() + 5
        while any((totals := scrape(server.url))[name] for name in HELD) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.problems += [f"{name} is {totals[name]} at the end" for name in HELD if totals[name]]
        exercised = ["num_preemptions", "request_cut_short", "prefix_cache_hits", "encoder_cache_hits"]
        self.problems += [f"the traffic caused no {name}" for name in exercised if not totals[f"{name}_total"]]
        if (growth := self.memory[-1] - self.memory[4]) > MAX_GROWTH_MIB:
            self.problems.append(f"memory grew by {growth:.0f} MiB over the second half")
        log = server.log()
        if "Traceback" in log:
            self.problems.append(f"the server logged a traceback:\n{log[log.index('Traceback') :][:4000]}")
        self.problems += re.findall(r".* (?:status|stream_error)=5\d\d .*", log)  # also those that no client read
        print("Sent:", dict(self.sent), f"with {len(self.images)} distinct images")
        print("Statuses:", dict(Counter(re.findall(r" status=(\d+)", log))))
        print("Caused:", {name: int(totals[f"{name}_total"]) for name in exercised})
        print("Held at the end:", {name: totals[name] for name in HELD})
        print("Resident MiB at each tenth:", [round(mib) for mib in self.memory])

    def check_answers(self, server: RunningServer) -> None:
        with httpx.Client(base_url=server.url, timeout=120) as http:
            for number, answers in self.answers.items():
                path, body, _ = case(number)
                expected = choices_of(http.post(path, json=body), stream=False)
                for answer in answers:
                    try:
                        compare(answer, expected)
                    except (AssertionError, KeyError) as error:
                        self.problems.append(f"a wrong answer to case {number}: {error!r}")
        print(f"Compared {sum(map(len, self.answers.values()))} answers with {len(self.answers)} unloaded runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    soak = Soak(options.requests, options.clients)
    with tempfile.TemporaryDirectory() as folder:
        model = save_pixtral(Path(folder))
        with running_server(model, *LOADED.split()) as server:
            began = time.monotonic()
            asyncio.run(soak.load(server))
            print(f"{soak.requests} requests from {soak.clients} clients took {time.monotonic() - began:.0f} s")
            soak.check_state(server)
        with running_server(model, *UNLOADED.split()) as server:
            soak.check_answers(server)
    print(*soak.problems[:20], f"{len(soak.problems)} problems", sep="\n")
    sys.exit(1 if soak.problems else 0)


if __name__ == "__main__":
    main()
