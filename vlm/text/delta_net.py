"""The gated delta-net, which takes attention's place in a layer and keeps a state of fixed size."""

from dataclasses import replace

import torch
from torch import Tensor

from vlm.kernels.interface import DeltaHeads, DeltaRule, StateBatch
from vlm.parallel.layers import Residual, RowParallelLinear, sections, stack_rows
from vlm.parallel.loader import Loader
from vlm.parallel.partition import HeadShard, scaled
from vlm.text.state import RecurrentState


class DeltaNet:
    """Ranks divide the value heads as they do attention's queries: by whole key heads, or with copies of one."""

    rotary = None

    def __init__(self, loader: Loader, width: int, heads: DeltaHeads, norm_eps: float) -> None:
        self._kernels = loader.kernels
        shard = HeadShard.of(heads.value, heads.key, loader.group.size, loader.group.rank)
        own = replace(heads, key=len(shard.kv), value=len(shard.query))
        keys, values = scaled(shard.kv, heads.key_size), scaled(shard.query, heads.value_size)
        value_width = heads.value * heads.value_size

        convolved = sections(loader, ["in_proj_qkv"] * 3, heads.widths[:3], (keys, keys, values))
        self.inputs = stack_rows([*convolved, (loader.at("in_proj_z"), value_width, values)], width, bias=False)
        # Rounding these would save next to nothing, and its error would add up in the state.
        steps = loader.unquantized()
        self._steps = stack_rows(
            [(steps.at(f"in_proj_{x}"), heads.value, shard.query) for x in "ba"], width, bias=False
        )
        self._output = RowParallelLinear(loader.at("out_proj"), (width, value_width), values, bias=False)

        def kept(tensor: Tensor) -> Tensor:
            return loader.keep(tensor, torch.float32)

        taps = [loader.read("conv1d.weight", (heads.channels, 1, heads.taps), rows) for _, _, rows in convolved]
        self._rule = DeltaRule(
            own,
            convolution=kept(torch.cat(taps)[:, 0].T),
            decay_rates=kept(loader.read("A_log", (heads.value,), shard.query).float().exp()),
            time_bias=kept(loader.read("dt_bias", (heads.value,), shard.query)),
            norm_scale=kept(loader.read("norm.weight", (heads.value_size,))),
            norm_eps=norm_eps,
        )
        self.state = RecurrentState(own.state_size)

    def add_to(self, residual: Tensor, x: Tensor, rotation: None, states: Tensor, batch: StateBatch) -> Residual:
        inputs, steps = self._kernels.linear(x, self.inputs), self._kernels.linear(x, self._steps)
        return self._output.add_to(residual, self._kernels.delta_rule(inputs, steps, self._rule, states, batch))
