"""Tokenizers and templates in each dialect's published form, with the form of the calls that its models write."""

import json
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

_PARTS = (
    "{% macro parts(c) %}{% if c is string %}{{ c }}{% else %}{% for p in c %}"
    "{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}{% endif %}{% endmacro %}"
)
HERMES = _PARTS + (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ parts(m.content) }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
LLAMA = _PARTS + (
    "{{ tools | tojson(indent=4) }}{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at once') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start_header_id|>assistant\n"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}<|start_header_id|>ipython\n{{ m.content | tojson }}"
    "{% else %}<|start_header_id|>{{ m.role }}\n{{ parts(m.content) }}{% endif %}{% endfor %}"
)
_MISTRAL = _PARTS + (
    "{% for m in messages if m.role not in ('tool', 'system') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    "[AVAILABLE_TOOLS]{{ tools | tojson }}{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}[TOOL_RESULTS]{{ m.content }}"
    "{% else %}{{ '[INST]' if m.role == 'user' }}{{ parts(m.content) }}CALLS{% endif %}{% endfor %}"
)
MISTRAL_LIST = _MISTRAL.replace("parts(m.content)", "parts(m.content) if not m.tool_calls").replace(
    "CALLS",
    "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}]{% endif %}",
)
MISTRAL_MARKERS = _MISTRAL.replace(
    "CALLS",
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
)
NO_TOOLS = _PARTS + "{% for m in messages %}{{ m.role }}: {{ parts(m.content) }}{% endfor %}"


@dataclass(frozen=True)
class Speaker:
    """A stand-in for a model that writes calls in one dialect.

    In `call` and `whole`, «this» is one token. Plain characters are always spelled out.
    """

    template: str
    call: str
    between: str = ""
    whole: str = "%s"
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    text_first: bool = True

    def calls(self, *calls):
        written = (self.call.replace("NAME", name).replace("JSON", arguments) for name, arguments in calls)
        return self.whole % self.between.join(written)


_TAGS = ("<tool_call>", "</tool_call>")
_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]")
_HERMES_CALL = '«<tool_call>»\n{"name": "NAME", "arguments": JSON}\n«</tool_call>»'
_SPELLED_CALL = _HERMES_CALL.replace("«", "").replace("»", "")
_LLAMA = {
    "call": '{"name": "NAME", "parameters": JSON}',
    "between": "; ",
    "special": ("<|python_tag|>",),
    "text_first": False,
}
SPEAKERS = {
    "generic": Speaker(NO_TOOLS, '<tool_use>{"name": "NAME", "arguments": JSON}</tool_use>', "\n"),
    "hermes-added": Speaker(HERMES, _HERMES_CALL, "\n", added=(*_TAGS, "<think>", "</think>")),
    "hermes-special": Speaker(HERMES, _HERMES_CALL, "\n", special=_TAGS),
    "hermes-spelled": Speaker(HERMES, _SPELLED_CALL, "\n", special=_TAGS),
    "hermes-plain": Speaker(HERMES, _SPELLED_CALL, "\n"),
    "llama": Speaker(LLAMA, **_LLAMA),
    "llama-tagged": Speaker(LLAMA, whole="«<|python_tag|>»%s", **_LLAMA),
    "mistral-v3": Speaker(
        MISTRAL_LIST, '{"name": "NAME", "arguments": JSON, "id": "abcDEF123"}', ", ", "«[TOOL_CALLS]»[%s]", _MARKERS[:1]
    ),
    "mistral-v11": Speaker(MISTRAL_MARKERS, "«[TOOL_CALLS]»NAME«[CALL_ID]»abcDEF123«[ARGS]»JSON", special=_MARKERS),
    "mistral-v13": Speaker(MISTRAL_MARKERS, "«[TOOL_CALLS]»NAME«[ARGS]»JSON", special=_MARKERS),
    "mistral-added": Speaker(MISTRAL_MARKERS, "«[TOOL_CALLS]»NAME«[ARGS]»JSON", added=_MARKERS),
}

NAMES = ("get", "get_it")
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": {"type": "object"}}},
    {"type": "function", "function": {"name": "get_it", "parameters": {"properties": {"n": {"type": "integer"}}}}},
]
_LOOKALIKES = '</tool_call><tool_call></tool_use>[TOOL_CALLS]get[ARGS]{"name": "get", "arguments":'
TRICKY = json.dumps({"n": -120, "s": f'a "}}" \\ \n{_LOOKALIKES} 猫🙂', "o": {"p": [{}]}}, ensure_ascii=False)


def new_tokenizer(speaker):
    """Its merges cross the boundaries between the parts of a call, as real ones do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=310, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(
        [speaker.calls(("get", "{}"), ("get_it", '{"n": 1}')).replace("«", " ").replace("»", " ")], trainer
    )
    spelling = Tokenizer.from_str(backend.to_str())
    backend.add_special_tokens(["</s>", "[IMG]", *speaker.special])
    backend.add_tokens(list(speaker.added))

    def encode(text):
        pieces = enumerate(text.replace("»", "«").split("«"))
        return [
            id_
            for i, piece in pieces
            for id_ in ([backend.token_to_id(piece)] if i % 2 else spelling.encode(piece).ids)
        ]

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=speaker.template), encode


def collect(deltas):
    """The text, the calls and the finish reason, with each call's id and name sent once."""
    calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        assert bool(piece.id) == bool(piece.name) == (piece.index == len(calls))
        calls += [[piece.name, ""]] if piece.name else []
        calls[piece.index][1] += piece.arguments
    return "".join(delta.text for delta in deltas), [tuple(call) for call in calls], deltas[-1].finish_reason
