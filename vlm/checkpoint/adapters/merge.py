"""A TensorSource that gives a base model's tensors with an adapter merged in."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm.checkpoint.adapters.changes import Change, Changes, LowRank, stacks_are_transposed
from vlm.checkpoint.adapters.config import AdapterConfig
from vlm.checkpoint.adapters.names import EMBEDDING, EXPERT, HEAD, STACKS, canonical
from vlm.checkpoint.files import weight_files
from vlm.checkpoint.headers import Entry, file_entries, refuse_cut_off
from vlm.checkpoint.spec import ModelSpec
from vlm.checkpoint.tensors import StoredTensors
from vlm.errors import ConfigError

_PIECE = 2**20  # elements that are in float32 at once
_ROTATED = re.compile(r".*\.[qk]_proj\.weight")


class AdapterFiles(StoredTensors):
    """A TensorSource of an adapter's own tensors, while `files` is open."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        super().__init__([entry for file in weight_files(folder, "adapter") for entry in file_entries(folder, file)])
        refuse_cut_off(folder, self.entries.values())
        self._folder, self._files = folder, files
        self._opened: dict[str, Any] = {}

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        entry = self.entries[name]
        path = self._folder / entry.file
        try:
            # The factors are small and many, so they share one mapping. A whole tensor's pages leave with it.
            if ".lora_" not in name:
                with safe_open(path, "pt") as file:
                    return file.get_tensor(name)
            if entry.file not in self._opened:
                self._opened[entry.file] = self._files.enter_context(safe_open(path, "pt"))
            return self._opened[entry.file].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"cannot read the tensor {name} from {path}: {error}") from None


class MergedTensors:
    """A TensorSource. It has two things that the base may lack: an untied head, and stacked experts one by one."""

    def __init__(
        self,
        base: StoredTensors,
        adapter: StoredTensors,
        config: AdapterConfig,
        spec: ModelSpec,
        *,
        tied: bool,
        head_sizes: tuple[int, int],
    ) -> None:
        """`head_sizes` are the decoder's and the tower's."""
        self._base, self._adapter = base, adapter
        self._head_sizes = head_sizes if spec.weights_format == "mistral" else None
        self._dtype = getattr(torch, spec.dtype)
        # A sum is rounded once: here if the model holds it in `dtype`, and else by the quantizer.
        self._sum_dtype = torch.float32 if spec.rounding else self._dtype
        self._names = {canonical(name): name for name in base.entries}
        self._entries = {name: base.entries[stored] for name, stored in self._names.items()}
        for entry in (entry for entry in self._entries.values() if entry.kind.startswith("F8")):
            raise ConfigError(f"an adapter needs a base that is not quantized, but {entry.name} is in FP8")
        self._changes = Changes(config, [*adapter.entries.values()], self._entries, spec.vocab_size, tied)
        self._experts = {match[0] for name in self._changes if (match := re.match(r".*\.experts(?=\.)", name))}

    @property
    def unread(self) -> set[str]:
        """The base's. Each of the adapter's tensors has been matched to one of those."""
        return self._base.unread

    def __contains__(self, name: str) -> bool:
        if name in self._base:
            return True
        name = canonical(name).removesuffix(".weight")
        if expert := re.fullmatch(r"(.*\.experts)\.\d+(\.(gate|up|down)_proj)?", name):
            return expert[1] in self._experts and f"{expert[1]}.down_proj" in self._entries
        return f"{name}.weight" == HEAD and HEAD in self._changes

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        key = canonical(name)
        if (expert := EXPERT.fullmatch(key)) and expert["experts"] in self._experts:
            tensor = self._expert(name, expert["experts"], int(expert["index"]), expert["part"])
        elif key not in self._changes:
            return self._base.read(name, shape)
        elif key in (EMBEDDING, HEAD):
            stored = self._base.read(self._names.get(key) or self._names[EMBEDDING], None)
            tensor = self._changed(self._resized(stored, shape, self._changes[key]), self._changes[key])
        elif self._head_sizes and _ROTATED.fullmatch(key):
            # Mistral's layout has each rotary pair side by side, and the adapter has it half a head apart.
            half = self._head_sizes[key.startswith("vision_tower.")] // 2
            tensor = self._changed(_regrouped(self._base.read(name, shape), half, 2), self._changes[key])
            tensor = _regrouped(tensor, 2, half)
        else:
            tensor = self._changed(self._base.read(name, shape), self._changes[key])
        if shape not in (None, tensor.shape):
            raise ConfigError(f"the tensor {name} has shape {list(tensor.shape)}, but the config needs {shape}")
        return tensor

    def _resized(self, stored: Tensor, shape: tuple[int, ...] | None, change: Change) -> Tensor:
        """With the adapter's number of tokens. New rows are among its trained tokens."""
        if change.whole or not shape or shape[0] <= len(stored):
            return stored[: shape[0] if shape else None]
        return torch.nn.functional.pad(stored, (0, 0, 0, shape[0] - len(stored)))

    def _expert(self, name: str, experts: str, index: int, part: str) -> Tensor:
        """One matrix at a time, since a whole stack in float32 takes gigabytes."""

        def own(matrix: Tensor) -> Tensor:
            return matrix if part == "down" else matrix.chunk(2)[part == "up"]

        stack_name = f"{experts}.{STACKS[part]}"
        if stack_name in self._names and f"{experts}.down_proj" in self._names:
            stack = self._base.read(self._names[stack_name], None)
            if index >= len(stack):
                raise ConfigError(f"the tensor {self._names[stack_name]} has only {len(stack)} experts")
            tensor = own(stack[index].T if stacks_are_transposed(self._entries, experts) else stack[index])
        else:
            tensor = self._base.read(name, None)
        stacked = self._changes.get(stack_name, Change())
        if stacked.whole:
            tensor = _finite(stacked.whole, own(self._adapter.read(stacked.whole.name, None)[index]))
        if low_rank := stacked.low_rank:
            count = self._changes.expert_count(stack_name)
            # A has each expert's rows together, and B has their columns interleaved.
            a = _finite(low_rank.a, self._adapter.read(low_rank.a.name, None).chunk(count)[index])
            b = _finite(low_rank.b, self._adapter.read(low_rank.b.name, None)[:, index::count])
            left, right = (a.T, b.T) if low_rank.transposed else (b, a)
            tensor = _summed(tensor, own(left).float() * low_rank.scale, right.float(), self._sum_dtype)
        return self._changed(tensor, self._changes.get(canonical(name), Change()))

    def _changed(self, tensor: Tensor, change: Change) -> Tensor:
        if change.whole:
            tensor = self._read(change.whole)
        if change.tokens:
            entry, tokens = change.tokens
            tensor = tensor.to(torch.promote_types(tensor.dtype, self._dtype), copy=True)
            if not tensor.is_meta:
                tensor[tokens] = self._read(entry).to(tensor.dtype)
        if change.low_rank:
            tensor = self._with_low_rank(tensor, change.low_rank)
        if change.addend:
            entry, scale = change.addend
            tensor = tensor.float() if tensor.is_meta else tensor.float() + scale * self._read(entry).float()
        return tensor

    def _with_low_rank(self, tensor: Tensor, low_rank: LowRank) -> Tensor:
        if tensor.is_meta:
            return tensor.to(self._sum_dtype)
        a, b = (self._read(entry).float().flatten(1) for entry in (low_rank.a, low_rank.b))
        left, right = (a.T * low_rank.scale, b.T) if low_rank.transposed else (b * low_rank.scale, a)
        matrix, gains = tensor.flatten(1), None
        if low_rank.magnitude:
            magnitude = self._read(low_rank.magnitude).float().flatten()
            squares = [piece.square_().sum(0 if low_rank.transposed else 1) for piece in _sums(matrix, left, right)]
            if low_rank.transposed:
                gains = (magnitude / torch.stack(squares).sum(0).sqrt()).expand(matrix.shape)
            else:
                gains = (magnitude / torch.cat(squares).sqrt())[:, None]
        return _summed(matrix, left, right, self._sum_dtype, gains).view(tensor.shape)

    def _read(self, entry: Entry) -> Tensor:
        return _finite(entry, self._adapter.read(entry.name, None))


def _finite(entry: Entry, tensor: Tensor) -> Tensor:
    """A run that diverged saves NaN, which would otherwise show only as nonsense in every reply."""
    if not tensor.is_meta and tensor.numel() and not (tensor.amax().isfinite() and tensor.amin().isfinite()):
        raise ConfigError(f"the adapter's tensor {entry.name} holds NaN or infinity")
    return tensor


def _sums(matrix: Tensor, left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """`matrix + left @ right` in float32, some rows at a time."""
    rows = max(1, _PIECE // matrix.shape[1])
    for piece, factor in zip(matrix.split(rows), left.split(rows), strict=True):
        yield (factor @ right).add_(piece)


def _summed(matrix: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, gains: Tensor | None = None) -> Tensor:
    out, start = matrix.new_empty(matrix.shape, dtype=dtype), 0
    for piece in () if matrix.is_meta else _sums(matrix, left, right):
        rows = slice(start, start := start + len(piece))
        out[rows] = piece if gains is None else piece.mul_(gains[rows])
    return out


def _regrouped(matrix: Tensor, outer: int, inner: int) -> Tensor:
    """Each head's rows, seen as [outer, inner], in the transposed order."""
    return matrix.unflatten(0, (-1, outer, inner)).transpose(1, 2).flatten(0, 2)
