"""The Ray actor that runs one rank."""

import ipaddress
import os
import secrets
import socket
from pathlib import Path

import psutil
import ray

from vlm.engine.executor import child
from vlm.engine.executor.ray.environment import adopt_variables
from vlm.engine.executor.ray.handshake import RankEndpoint, accept_driver, listen
from vlm.errors import ConfigError


class Rank:
    def open(self, host: str, local_ranks: int, hosts_store: bool, environment: dict[str, str]) -> RankEndpoint:
        """Listen for the driver and, if `hosts_store`, for the other ranks, which meet at this one's TCP store."""
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1
        adopt_variables(environment)
        interface = _interface_of(host)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # NCCL takes a bare name as a prefix
        self._listener = listen(host)
        self._store_listener = listen(host) if hosts_store else None
        self._endpoint = RankEndpoint(
            host=host,
            port=self._listener.getsockname()[1],
            driver_token=secrets.token_bytes(32),
            rank_token=secrets.token_bytes(32),
            rendezvous=self._rendezvous(host),
            local_ranks=local_ranks,
        )
        return self._endpoint

    def serve(self, max_threads: int) -> None:
        """Accept the driver and run the worker. Never returns."""
        try:
            connection = self._prepare(max_threads)
        finally:
            self._listener.close()  # also tells a waiting driver of a failure
        child.run("vlm.engine.worker.worker", connection)

    def _rendezvous(self, host: str) -> str:
        if self._store_listener:
            return f"tcp://{f'[{host}]' if ':' in host else host}:{self._store_listener.getsockname()[1]}"
        # Within a node a file will do, and spares the DNS queries that torch makes for a TCP store.
        context = ray.get_runtime_context()
        return str(Path(context.get_temp_dir(), context.get_session_name(), f"vlm-{secrets.token_hex(8)}"))

    def _prepare(self, max_threads: int) -> socket.socket:
        """Set the thread count, start the TCP store, and return the driver's connection."""
        # OpenMP reads the environment as torch is imported, so this must follow `open`.
        import torch

        from vlm.engine.host import usable_cores

        endpoint = self._endpoint
        if "OMP_NUM_THREADS" not in os.environ and not ray.get_gpu_ids():
            cores = min(torch.get_num_threads(), usable_cores())
            threads = max(1, min(max_threads, cores // endpoint.local_ranks))
            os.environ["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)
        if self._store_listener:
            # Left to make its own socket, the store would listen on every interface.
            self._store = torch.distributed.TCPStore(
                endpoint.host,
                self._store_listener.getsockname()[1],
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=self._store_listener.detach(),
            )
        return accept_driver(self._listener, endpoint)


def _interface_of(host: str) -> str:
    address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    wanted = "127.0.0.1" if address.is_loopback else str(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            return str(name)
    raise ConfigError(f"no network interface of the Ray node {host} has that address")
