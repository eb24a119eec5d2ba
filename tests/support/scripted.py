"""The real server around a tiny Qwen3-VL whose next replies a test dictates.

Only the logits are changed: the script's next token is made the likeliest. Grammars, budgets and stops still have the
last word, and the tower, the caches and the parsers all run.
"""

import json
import queue
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import openai

from tests.support.qwen import save_qwen3_vl
from vlm.engine.core import Engine
from vlm.engine.executor.executor import start_executor
from vlm.engine.messages import Request
from vlm.errors import EngineError
from vlm.prompt import Prompt
from vlm.sdk.serving import ServingLLM
from vlm.server.app import create_app
from vlm.server.lifecycle import Server
from vlm.server.listener import listen
from vlm.server.options import ServerOptions

MODEL = "scripted"
_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_END = "<|im_end|>"

# Like Qwen's, this keeps a turn's reasoning only until the user speaks again.
_HISTORY = r"""
{%- macro show(content) %}
    {%- if content is string %}{{ content }}{% else %}
        {%- for part in content or [] %}
            {%- if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>
            {%- elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>
            {%- else %}{{ part.text }}{% endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
    {{- '<|im_start|>system\n' + (show(messages[0].content) if has_system else '') }}
    {%- if tools %}
        {{- '\n\n' if has_system else '' }}<tools>
        {%- for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
        {{- '\n</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {{- '<|im_start|>user\n' + show(m.content) + '<|im_end|>\n' }}
    {%- elif m.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if m.reasoning_content and loop.index0 > last.question %}
            {{- '<think>\n' + m.reasoning_content.strip('\n') + '\n</think>\n\n' }}
        {%- endif %}
        {{- show(m.content) }}
        {%- for call in m.tool_calls or [] %}
            {{- '\n' if show(m.content) or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' else '' }}
        {{- '\n<tool_response>\n' + show(m.content) + '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}OPENING{% endif %}"""
_TURNED_OFF = r"{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}"
MAY_THINK = _HISTORY.replace("OPENING", _TURNED_OFF + "{% endif %}")  # the model opens the block, or does not
THINKS = _HISTORY.replace("OPENING", _TURNED_OFF + r"{% else %}{{ '<think>\n' }}{% endif %}")  # the prompt opens it
ALWAYS_THINKS = _HISTORY.replace("OPENING", r"{{ '<think>\n' }}")  # as in Qwen3-VL's Thinking editions


def think(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n"


def call(name: str, /, **arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def save_scripted(folder: Path, template: str = MAY_THINK) -> str:
    return save_qwen3_vl(folder, template=template, tags=_TAGS, max_position_embeddings=16384, num_attention_heads=8)


class Script:
    """The replies still to come, and the prompts that the engine has been given since the last `say`."""

    def __init__(self) -> None:
        self.replies: deque[str] = deque()
        self.requests: list[Request] = []
        self.tokenizer = None

    def say(self, *replies: str) -> None:
        """One reply for each of the next requests, as the model writes it. Further requests get random tokens.

        Whatever of a reply's start the prompt has already written, such as `<think>`, is left out.
        """
        self.replies, self.requests = deque(replies), []

    @property
    def prompts(self) -> list[Prompt]:
        return [request.prompt for request in self.requests]

    @property
    def prompt_texts(self) -> list[str]:
        return [self._text(prompt.token_ids) for prompt in self.prompts]

    def take(self, request: Request) -> list[int] | None:
        self.requests.append(request)
        if not self.replies:
            return None
        reply, opened = self.replies.popleft(), self._text(request.prompt.token_ids).rpartition("assistant\n")[2]
        written = next(opened[at:] for at in range(len(opened) + 1) if reply.startswith(opened[at:]))
        return self.tokenizer.encode(reply.removeprefix(written) + _END)

    def next_token(self, script: list[int], reply: list[int]) -> int:
        """A tag that the engine forced early, such as `</think>` at a budget, skips the script ahead to that tag."""
        at, tags = 0, self.tokenizer.added_tokens.values()
        for token in reply:
            if token == script[at] or (token in tags and token in script[at:]):
                at = min(script.index(token, at) + 1, len(script) - 1)
        return script[at]

    def _text(self, token_ids: list[int]) -> str:
        return b"".join(map(self.tokenizer.token_bytes, token_ids)).decode(errors="replace")


class _ScriptedEngine:
    """An `EngineClient` that runs the real engine on the thread that polls it."""

    def __init__(self, script: Script) -> None:
        self._script, self._inbox = script, queue.SimpleQueue()
        self._replies: dict[str, list[int] | None] = {}  # by request id

    def load(self, config, spec):
        executor = start_executor(config, replica=0, on_failure=lambda error: None)
        self._engine = Engine(config, spec, executor)
        sampler = executor._worker._sampler
        self._sample, sampler.sample = sampler.sample, self._sample_the_script

    def wait_ready(self):
        return self._engine.limits

    def send(self, message):
        if isinstance(message, Request):
            self._replies[message.id] = self._script.take(message)
        self._inbox.put(message)
        return 0

    def poll(self):
        idle = not self._engine.busy
        while idle or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                self._engine.close()
                raise EngineError("the engine is closed")
            self._engine.handle(message)
            idle = False
        return self._engine.step()

    def close(self):
        self._inbox.put(None)

    def _sample_the_script(self, logits, rows):
        sequences = {s.batch_row: s for choices in self._engine._unfinished.values() for s in choices}
        for row in rows:
            if (sequence := sequences.get(row.batch_row)) and (script := self._replies[sequence.request.id]):
                reply = sequence.tokens[sequence.prompt_length :]
                for offset in range(1 + len(row.drafts)):
                    # Where a grammar forbids the script, the reply ends as soon as it may.
                    logits[row.first + offset, script[-1]] += 500
                    logits[row.first + offset, self._script.next_token(script, [*reply, *row.drafts[:offset]])] += 1000
        return self._sample(logits, rows)


class ScriptedLLM(ServingLLM):
    """An `AsyncLLM` over a checkpoint from `save_scripted`. Dictate to its `script`."""

    def __init__(self, checkpoint: str, **options: object) -> None:
        self.script = Script()
        with patch("vlm.sdk.frontend.start_engine", return_value=_ScriptedEngine(self.script)):
            super().__init__(checkpoint, device="cpu", **options)
        self.script.tokenizer = self.tokenizer


@dataclass(frozen=True)
class ScriptedServer:
    url: str
    llm: ScriptedLLM
    script: Script

    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=180)


@contextmanager
def scripted_server(
    folder: Path, template: str = MAY_THINK, server_options: ServerOptions | None = None, **options: object
) -> Iterator[ScriptedServer]:
    """Serves `MODEL` on a free loopback port, from threads of this process. `options` are the engine's."""
    server_options, stop = server_options or ServerOptions(stats_interval=None), threading.Event()
    with listen("127.0.0.1", 0) as listener, ScriptedLLM(save_scripted(folder, template), **options) as llm:
        server = Server(server_options, stop)
        server.open(create_app(llm, [MODEL], MODEL, server_options, server.registry), llm)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield ScriptedServer(url, llm, llm.script)
        finally:
            stop.set()
            thread.join()
