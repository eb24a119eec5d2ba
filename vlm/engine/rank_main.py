"""The program of a rank that has its own process."""

import queue

from vlm.engine.channel import Channel, run_child
from vlm.engine.plan import Command
from vlm.engine.worker import Worker


def _serve(inbox: queue.SimpleQueue[Command], channel: Channel) -> None:
    worker = Worker()
    while True:
        if (answer := worker.obey(inbox.get())) is not None:
            channel.send(answer)


if __name__ == "__main__":
    run_child(Command, _serve)
