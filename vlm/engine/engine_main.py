"""The program of an engine that has its own process."""

import gc
import queue
from functools import partial
from typing import Any

from vlm.engine.commands import Start
from vlm.engine.core import Engine
from vlm.engine.executor.child import crash
from vlm.engine.executor.ipc import Channel
from vlm.engine.messages import Message

Incoming = Start | Message


def serve(inbox: queue.SimpleQueue[Any], channel: Channel) -> None:
    start: Start = inbox.get()
    engine = Engine(start.config, start.spec, start.replica, on_failure=partial(crash, channel))
    gc.freeze()  # or each full collection walks all of torch, and stalls the streams
    channel.send(engine.limits)
    while True:
        if not engine.busy:
            engine.handle(inbox.get())
        while not inbox.empty():
            engine.handle(inbox.get())
        # Even with no work, as an abort may have changed the stats.
        updates = engine.step()
        if updates.tokens or updates.failures or updates.stats:
            channel.send(updates)
