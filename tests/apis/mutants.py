"""Good requests with a few values changed, and what must hold for any of them. `fuzz/api_requests.py` uses it too."""

import copy
import json
import re

import msgspec

from tests.apis.conversations import CONVERSATIONS, SETTINGS
from tests.apis.wire import CHAT, LEAST, MESSAGES, RESPONSES, TOOLS
from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig
from vlm.errors import RequestError
from vlm.models import image_geometry, resolve_model
from vlm.prompt import ContextLimit
from vlm.protocol.chat import ChatRequest
from vlm.protocol.common import fault_of
from vlm.protocol.messages.request import MessagesMapping
from vlm.protocol.responses.request import ResponsesMapping
from vlm.protocol.responses.store import ResponseStore
from vlm.server.asgi import error_body
from vlm.server.schemas import SCHEMAS

_MAPPINGS = {
    RESPONSES: lambda body: ResponsesMapping(body, ["m"], ResponseStore(1)),
    MESSAGES: lambda body: MessagesMapping(body, ["m"]),
}
_ODD = [None, True, False, 0, -1, 1.5, 2**64, "", "text", "\ud800", "vlm1:/w==", [], [[]], [None], {}, {"type": []}]
_WORDS = sorted(set(re.findall(r'"([a-z_.]+)"', json.dumps(SCHEMAS))))  # every documented key and tag
# What the mappings write, and the client did not.
_CHAT_NAMES = {
    RESPONSES: r"messages\[|\.function\b|tool_call_id|\.tool_calls",
    MESSAGES: r"\.function\b|tool_call_id|\.tool_calls|\.image_url",
}


def builder_of(checkpoint):
    config = EngineConfig.from_options(model=checkpoint, max_image_edge=64)
    spec = resolve_model(config)
    return PromptBuilder(config, spec, image_geometry(spec, config.max_image_edge))


def render(builder, path, body):
    """A request's way as far as its prompt's text. No URL is opened, and no schema compiled."""
    mapping = _MAPPINGS[path](body) if path != CHAT else None
    request = mapping.request if mapping else ChatRequest.parse(body, ["m"])
    with (mapping or request).client_field_names(), request.client_field_names():
        request.sampling_params({})
        return builder.render(request.chat_input(), ContextLimit(2**16))


def _places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from _places(item)


def mutant(path, choose):
    """`choose` picks one of a list."""
    settings = choose(SETTINGS)[list(TOOLS).index(path)]
    body = copy.deepcopy(LEAST.get(path, {}) | CONVERSATIONS[path] | {"tools": TOOLS[path]} | settings)
    for _ in range(choose([1, 1, 2, 4])):
        places = list(_places(body))
        (holder, key), (other, other_key) = choose(places), choose(places)
        value = copy.deepcopy(choose(choose([_ODD, _WORDS, [other[other_key]]])))
        match choose(["replace", "replace", "remove", "add"]):
            case "replace":
                holder[key] = value
            case "remove" if len(places) > 1 and holder is not body:
                del holder[key]
            case _ if isinstance(holder, list):
                holder.insert(key, value)
            case _:
                holder[choose(_WORDS)] = value
    return body


def is_accepted(builder, path, body):
    """If not, it must be refused with an error that can be sent, about a field of the client's."""
    try:
        render(builder, path, body)
    except RequestError as error:
        msgspec.json.encode(error_body(path, fault_of(error)))
        field, said = re.match(r"\w*", error.param or "")[0], f"{error.param} {error}"
        assert field in body or "is required" in said or "the request body" in said, (said, body)
        if path != CHAT and (found := re.search(_CHAT_NAMES[path], said)):
            assert found[0].strip(".[") in json.dumps(body).split('"'), (said, body)
        return False
    return True
