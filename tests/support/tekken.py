"""Mistral's real tokenizers, from mistral-common's wheel, and that library as the oracle for prompts."""

import json
import shutil
from functools import cache
from importlib.resources import files
from pathlib import Path

from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
from mistral_common.protocol.instruct.messages import AssistantMessage, SystemMessage, ToolMessage, UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import Tool
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

_DATA = Path(str(files("mistral_common") / "data"))
_TEKKEN_V3 = _DATA / "tekken_240911.json"
_ROLES = {"system": SystemMessage, "user": UserMessage, "assistant": AssistantMessage, "tool": ToolMessage}
_LATER_CONTROLS = ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"]
_EFFORT = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}


def save_tokenizer(folder, kind):
    """`kind` is "tekken-v3" or "sentencepiece-v7m1", say. Returns the file's path."""
    family, version = kind.split("-")
    if family == "sentencepiece":
        [source] = _DATA.glob(f"*.model.{version}")
        return Path(shutil.copy(source, Path(folder, f"tokenizer.model.{version}")))
    path = Path(folder, "tekken.json")
    if version == "v3":
        shutil.copy(_TEKKEN_V3, path)
    else:
        path.write_text(json.dumps(_later_tekken(version)))
    return path


@cache
def _short_tekken():
    tekken = json.loads(_TEKKEN_V3.read_bytes())
    tekken["config"]["default_vocab_size"] = 20_000
    del tekken["vocab"][20_000:]
    return tekken


def _later_tekken(version):
    """The wheel has only v3, so later versions get its vocabulary, cut short to load faster."""
    tekken = _short_tekken() | {"config": _short_tekken()["config"] | {"version": version}}
    if version != "v7":
        names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS] + _LATER_CONTROLS
        tekken["special_tokens"] = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)]
    if version == "v15":
        tekken["model_settings_builder"] = {"reasoning_effort": _EFFORT}
    return tekken


def reference_ids(tokenizer, messages, tools=None, continue_final_message=False, **settings):
    """What a `MistralTokenizer` makes of OpenAI's messages, whose images are `image_pil` parts."""
    converted = [_ROLES[message["role"]](**message | {"content": _content(message["content"])}) for message in messages]
    if continue_final_message:
        converted[-1].prefix = True
    request = ChatCompletionRequest(messages=converted, tools=tools and list(map(Tool.from_openai, tools)), **settings)
    return tokenizer.encode_chat_completion(request).tokens


def _content(content):
    if not isinstance(content, list):
        return content
    return [TextChunk(text=p["text"]) if p["type"] == "text" else ImageChunk(image=p["image_pil"]) for p in content]
