"""The program of a rank that has its own process."""

import gc
import queue
from concurrent.futures import ThreadPoolExecutor

from vlm.engine.commands import Command
from vlm.engine.executor.child import crash
from vlm.engine.executor.ipc import Channel
from vlm.engine.results import PendingResult
from vlm.engine.worker.worker import Worker

Incoming = Command


def serve(inbox: queue.SimpleQueue[Command], channel: Channel) -> None:
    def deliver(pending: PendingResult) -> None:
        try:
            channel.send(pending.result())
        except Exception as error:  # a GPU reports a fault to whoever waits for it
            crash(channel, error)

    worker = Worker()
    courier = ThreadPoolExecutor(1, "vlm-results")  # waits for a GPU, while this thread queues the next step
    gc.freeze()
    while True:
        answer = worker.obey(inbox.get())
        if not isinstance(answer, PendingResult):
            if answer is not None:
                channel.send(answer)
        elif worker.on_gpu:
            courier.submit(deliver, answer)
        else:
            channel.send(answer.result())
