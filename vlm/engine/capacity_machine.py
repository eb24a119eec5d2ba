"""The memory that ranks would find, on this machine or on a described one."""

import msgspec
import torch

from vlm.config import EngineConfig
from vlm.engine.capacity.report import size_text
from vlm.engine.worker import device as hardware
from vlm.errors import ConfigError


class Machine(msgspec.Struct, frozen=True):
    device: str
    memory_bytes: int
    shared: bool = False  # all ranks draw on the one memory, where otherwise each has this much
    taken_bytes: int = 0  # by other programs, and by the GPU's driver

    @classmethod
    def of(cls, config: EngineConfig, device_memory: int | None) -> "Machine":
        if device_memory is not None:
            return cls("cpu" if config.device == "cpu" else "cuda", device_memory)
        if config.device != "cpu" and torch.cuda.device_count():
            free, total = torch.cuda.mem_get_info(0)
            return cls("cuda", total, taken_bytes=total - free)
        if config.device == "cuda":
            raise ConfigError("PyTorch sees no GPU; give the size of one, as in --device-memory 80GiB")
        return cls("cpu", int(hardware.available_memory()), shared=True)

    def spare_bytes(self, config: EngineConfig, held: list[int]) -> list[int]:
        """What is left on each rank's device, once the ranks of every replica hold this much."""
        if self.shared:
            spare = (self.memory_bytes // config.data_parallel_size - sum(held)) // config.ranks
            return [spare] * len(held)
        return [self.memory_bytes - self.taken_bytes - size for size in held]

    def free_bytes(self, config: EngineConfig, weights: list[int]) -> list[int]:
        """What `hardware.free_bytes` would tell ranks that have loaded these weights."""
        spares = self.spare_bytes(config, weights)
        return [hardware.spendable(config, self.device, spare, self.memory_bytes, self.taken_bytes) for spare in spares]

    def text(self) -> str:
        size = size_text(self.memory_bytes)
        if self.shared:
            return f"this machine's CPU, with {size} available"
        return f"a {'CPU' if self.device == 'cpu' else 'GPU'} with {size} for each rank"
