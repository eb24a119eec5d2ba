"""Works out, from the headers alone, what an adapter does to each tensor of its base."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vlm.checkpoint.adapters.config import AdapterConfig
from vlm.checkpoint.adapters.names import EMBEDDING, HEAD, STACKS, Key, Role, canonical
from vlm.checkpoint.headers import Entry
from vlm.errors import ConfigError

Shape = tuple[int, ...]
_FLOATS = ("F64", "F32", "F16", "BF16")


class LowRank(NamedTuple):
    """Adds `scale` times B·A. For stacked experts, A and B hold every expert's."""

    a: Entry
    b: Entry
    scale: float
    magnitude: Entry | None = None  # DoRA's length of each of B's rows, after the sum
    transposed: bool = False  # whether B·A is [in, out]


@dataclass
class Change:
    """What happens to one tensor, in this order."""

    whole: Entry | None = None  # takes the place of the base's
    tokens: tuple[Entry, list[int]] | None = None  # rows that take the place of these tokens'
    low_rank: LowRank | None = None
    addend: tuple[Entry, float] | None = None  # of a bias, with its scale


def needed_vocabulary(config: AdapterConfig, entries: Iterable[Entry], base_size: int) -> int:
    """The base's number of tokens, unless the fine-tune resized its embedding."""
    stored, trained = [], [base_size]
    for entry in entries:
        key = Key.parse(entry.name)
        if canonical(f"{key.module}.weight") in (EMBEDDING, HEAD):
            if key.role == "whole" and len(entry.shape) == 2:
                stored.append(entry.shape[0])
            elif key.role == "tokens":
                trained += [token + 1 for token in config.trained_tokens(key.module)]
    return max(stored or trained)


class Changes(dict[str, Change]):
    """By canonical name. Every tensor of the adapter has a place here, or is refused."""

    def __init__(
        self, config: AdapterConfig, entries: list[Entry], base: Mapping[str, Entry], vocabulary: int, tied: bool
    ) -> None:
        """`base` is by canonical name. `tied` says that the model's config ties its head to its embedding."""
        self._config, self._base, self._vocabulary = config, base, vocabulary
        self._shapes = {name: entry.shape for name, entry in base.items()}
        if EMBEDDING in base:
            shape = vocabulary, *base[EMBEDDING].shape[1:]
            self._shapes |= dict.fromkeys([EMBEDDING, HEAD] if tied or HEAD in base else [EMBEDDING], shape)
        self._add_expert_shapes()
        if not entries:
            raise ConfigError("the adapter's file has no tensors")
        modules: dict[tuple[str, int], dict[Role, Entry]] = defaultdict(dict)
        wholes: dict[str, dict[bool, Entry]] = defaultdict(dict)  # by whether each is the module's own copy
        for entry in entries:
            key = Key.parse(entry.name)
            if entry.kind not in _FLOATS:
                raise ConfigError(f"the adapter's tensor {entry.name} is stored as {entry.kind}, not as floats")
            if key.role == "whole":
                _check_shape(entry, self._shape(name := canonical(f"{key.module}.{key.leaf}"), entry))
                original = {"base_layer", "original_module"} & set(key.wrappers)
                wholes[name][config.copies(key.module) and not original] = entry
            elif modules[key.module, key.wrappers.count("base_layer")].setdefault(key.role, entry) is not entry:
                raise ConfigError(f"the adapter has a second tensor for the same purpose as {entry.name}")
        for name, versions in wholes.items():
            self._of(name).whole = versions[max(versions)]
        for (module, depth), parts in modules.items():
            self._add_module(module, parts, outermost=depth == 0 and (module, 1) in modules, inner=depth > 0)
        if tied:
            self._tie(wholes[EMBEDDING].get(False) or wholes[HEAD].get(False))
        self._check_new_tokens()

    def expert_count(self, stack: str) -> int:
        return self._shapes[stack][0]

    def _of(self, name: str) -> Change:
        return self.setdefault(name, Change())

    def _shape(self, name: str, entry: Entry) -> Shape:
        if name not in self._shapes:
            raise ConfigError(f"the adapter's tensor {entry.name} matches nothing in the base model")
        return self._shapes[name]

    def _add_expert_shapes(self) -> None:
        """An adapter may take experts one by one or stacked, however the base stores them. Stacks are [n, out, in]."""
        shapes = self._shapes
        for name in list(shapes):
            if name.endswith(".experts.down_proj") and len(shapes[name]) == 3:
                experts, (count, width, inner) = name.removesuffix(".down_proj"), shapes[name]
                if stacks_are_transposed(self._base, experts):
                    width, inner = inner, width
                for index, part in ((index, part) for index in range(count) for part in STACKS):
                    shapes[f"{experts}.{index}.{part}_proj.weight"] = (width, inner)[:: 1 if part == "down" else -1]
            elif name.endswith(".experts.0.down_proj.weight") and len(shapes[name]) == 2:
                experts, (width, inner), count = name.removesuffix(".0.down_proj.weight"), shapes[name], 1
                while f"{experts}.{count}.down_proj.weight" in shapes:
                    count += 1
            else:
                continue
            shapes[f"{experts}.gate_up_proj"] = count, 2 * inner, width
            shapes[f"{experts}.down_proj"] = count, width, inner

    def _add_module(self, module: str, parts: dict[Role, Entry], *, outermost: bool, inner: bool) -> None:
        some = next(iter(parts.values()))
        if rows := parts.pop("tokens", None):
            tokens = self._config.trained_tokens(module)
            count, *width = self._shape(name := canonical(f"{module}.weight"), rows)
            _check_shape(rows, (len(tokens), *width))
            if not all(0 <= token < count for token in tokens):
                raise ConfigError(f"the trainable_token_indices of {rows.name} are not all from 0 to {count - 1}")
            self._of(name).tokens = rows, tokens
            if not parts:
                return
        parameter = f"{module}.{self._parameter_of(module, outermost, inner)}"
        shape = self._shape(name := canonical(parameter), some)
        matched = parameter if self._config.targets_parameter(parameter) else module
        rank, scale = self._config.rank(matched), self._config.scale(matched)
        is_table = "embedding_a" in parts
        needed: list[Role] = ["embedding_a", "embedding_b"] if is_table else ["a", "b"]
        needed += ["magnitude"] if self._config.use_dora else []
        if parts.keys() - {"bias"} != set(needed):
            found = ", ".join(sorted(entry.name for entry in parts.values()))
            wanted = "an A, a B and a magnitude, with use_dora" if self._config.use_dora else "an A and a B alone"
            raise ConfigError(f"the adapter has {found}, but a module needs {wanted}")
        low_rank = LowRank(parts[needed[0]], parts[needed[1]], scale, parts.get("magnitude"), is_table)
        if self._of(name).low_rank:
            raise ConfigError(f"the adapter has a second tensor for the same purpose as {some.name}")
        if name.endswith(tuple(f".experts.{stack}" for stack in STACKS.values())):
            self[name].low_rank = self._checked_stack(low_rank, shape, rank)
        else:
            self[name].low_rank = _checked(low_rank, shape, rank)
        if bias := parts.get("bias"):
            if (name := canonical(f"{module}.bias")) not in self._shapes:
                raise ConfigError(f"the adapter's tensor {bias.name} (lora_bias) is for a layer that has no bias")
            _check_shape(bias, self._shapes[name])
            self._of(name).addend = bias, scale

    def _parameter_of(self, module: str, outermost: bool, inner: bool) -> str:
        """peft does not store which of `target_parameters` a pair is for. It wraps a module once for each, in order."""
        if module.endswith(".experts") and (outermost or inner):
            return "gate_up_proj" if inner else "down_proj"
        leaves = (target.rpartition(".")[2] for target in self._config.target_parameters)
        targeted = (leaf for leaf in leaves if self._config.targets_parameter(f"{module}.{leaf}"))
        return next((leaf for leaf in targeted if canonical(f"{module}.{leaf}") in self._shapes), "weight")

    def _checked_stack(self, low_rank: LowRank, shape: Shape, rank: int) -> LowRank:
        """Before 0.19, peft took a stack to be [n, in, out], so its factors depend on the version of transformers."""
        count, rows, columns = shape
        version = tuple(map(int, re.findall(r"\d+", self._config.peft_version)[:2]))
        if rows == columns and version < (0, 19):
            raise ConfigError(
                f"the experts under {low_rank.a.name} are square, and a peft before 0.19 does not record which way "
                "round it took them; merge this adapter with the versions that trained it"
            )
        transposed = rows != columns and low_rank.a.shape[1:] == (rows,)
        return _checked(low_rank._replace(transposed=transposed), (rows, columns), count * rank)

    def _tie(self, shared: Entry | None) -> None:
        """In peft, tied modules share the stored matrix and trained tokens. A LoRA or a copy belongs to one alone."""
        embedding = self.get(EMBEDDING, Change())
        common = Change(shared, embedding.tokens)
        if shared and not embedding.whole:
            self[EMBEDDING] = embedding = replace(embedding, whole=shared)
        if head := self.get(HEAD):
            head.whole, head.tokens = head.whole or shared, head.tokens or embedding.tokens
        elif embedding != common or (HEAD in self._base and common != Change()):
            self[HEAD] = common

    def _check_new_tokens(self) -> None:
        for name in (EMBEDDING, HEAD):
            if (name in self._base or name in self) and not (change := self.get(name, Change())).whole:
                size = self._base.get(name, self._base[EMBEDDING]).shape[0]
                trained = set(change.tokens[1] if change.tokens else ())
                for token in (token for token in range(size, self._vocabulary) if token not in trained):
                    raise ConfigError(
                        f"the adapter has {self._vocabulary} tokens and its base {size}, but neither has the row of "
                        f"{name} for token {token}; save the adapter with save_embedding_layers=True"
                    )
                if size != self._vocabulary:
                    self._of(name)


def stacks_are_transposed(base: Mapping[str, Entry], experts: str) -> bool:
    """Older checkpoints store [experts, in, out]."""
    gate_up = base.get(f"{experts}.gate_up_proj")
    count, rows, columns = base[f"{experts}.down_proj"].shape
    return gate_up is not None and gate_up.shape == (count, columns, 2 * rows)


def _checked(low_rank: LowRank, shape: Shape, rank: int) -> LowRank:
    """A convolution's A has its kernel, and its B a kernel of 1."""
    if len(shape) < 2:
        raise ConfigError(f"the adapter's tensor {low_rank.a.name} is for a tensor that is no matrix")
    rows, *rest = shape[::-1] if low_rank.transposed else shape
    _check_shape(low_rank.a, (rank, *rest))
    _check_shape(low_rank.b, (rows, rank, *[1] * (len(rest) - 1)))
    if low_rank.magnitude and math.prod(low_rank.magnitude.shape) != rows:
        _check_shape(low_rank.magnitude, (rows,))
    return low_rank


def _check_shape(entry: Entry, shape: Shape) -> None:
    if entry.shape != shape:
        raise ConfigError(
            f"the adapter's tensor {entry.name} has shape {list(entry.shape)}, "
            f"but its config and the base model need {list(shape)}"
        )
