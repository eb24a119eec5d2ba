"""The program of an engine that has its own process."""

import gc
import queue
from typing import Any

from vlm.engine.channel import Channel, run_child
from vlm.engine.core import Engine
from vlm.engine.messages import Abort, Request
from vlm.engine.plan import Load
from vlm.errors import VLMError


def _serve(inbox: queue.SimpleQueue[Any], channel: Channel) -> None:
    load: Load = inbox.get()
    engine = Engine(load.config, load.spec, on_failure=inbox.put)
    gc.freeze()  # or each full collection walks all of torch, and stalls the streams
    channel.send(engine.limits)
    while True:
        while not (engine.busy and inbox.empty()):
            message = inbox.get()
            if isinstance(message, VLMError):
                raise message
            engine.handle(message)
        updates = engine.step()
        if updates.tokens or updates.failures:
            channel.send(updates)


if __name__ == "__main__":
    run_child(Load | Request | Abort, _serve)
