"""A client that leaves ends its request, as in chat."""

import asyncio
import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.apis.wire import KEYS, LEAST, MESSAGES, RESPONSES
from tests.support.processes import wait_until
from vlm.sdk.reply import Reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_client_that_leaves_aborts_its_request(wire, monkeypatch, path, stream):
    replies, deltas = [], Reply.deltas

    async def watched(self):
        replies.append(self)
        async for delta in deltas(self):
            yield delta
            await asyncio.sleep(60)

    monkeypatch.setattr(Reply, "deltas", watched)
    wire.script.say("z" * 2000)
    body = LEAST[path] | {"stream": stream} | ({"max_tokens": 2000} if path == MESSAGES else {})
    with closing(HTTPConnection(wire.base_url.host, wire.base_url.port)) as connection:
        connection.request("POST", path, json.dumps(body), {"x-api-key": KEYS[0]})
        (reply,) = wait_until(lambda: replies)
    assert wait_until(lambda: reply.output.outputs[0].finish_reason) == "abort"
