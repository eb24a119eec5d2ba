"""The program of a rank that has its own process."""

import gc
import queue

from vlm.engine.channel import Channel
from vlm.engine.plan import Command
from vlm.engine.worker import Worker

Incoming = Command


def serve(inbox: queue.SimpleQueue[Command], channel: Channel) -> None:
    worker = Worker()
    gc.freeze()
    while True:
        if (answer := worker.obey(inbox.get())) is not None:
            channel.send(answer)
