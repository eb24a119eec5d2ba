"""A driver's connections to its ranks on Ray."""

import os
from contextlib import ExitStack

import msgspec

from vlm.config import EngineConfig
from vlm.engine.commands import Answer, Place
from vlm.engine.executor.ipc import Peer
from vlm.engine.executor.launch import Launch
from vlm.engine.executor.ray.cluster import POSTS_VARIABLE, joined
from vlm.engine.executor.ray.handshake import Posts, call


def launch(config: EngineConfig, replica: int) -> Launch:
    with ExitStack() as cluster, ExitStack() as opened:
        if POSTS_VARIABLE not in os.environ:  # an engine with no SDK above it
            cluster.enter_context(joined(config))
        posts = msgspec.json.decode(os.environ[POSTS_VARIABLE], type=Posts)[replica]
        names = [f"rank {rank} on {post.host}" for rank, post in enumerate(posts)]
        connections = [opened.enter_context(call(post, name)) for post, name in zip(posts, names, strict=True)]
        peers = [
            Peer(name, connection, Answer, config.rank_timeout)
            for name, connection in zip(names, connections, strict=True)
        ]
        # Ray shows each rank only its own GPU.
        places = [Place(posts[0].rendezvous, 0, post.neighbours) for post in posts]
        opened.pop_all()
        return Launch(peers, places, cluster.pop_all().close)
