"""The engine and the Triton back end on a pretended GPU: the meta device, with launches that run nothing."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig
from triton.runtime.jit import KernelInterface

from tests.support.checkpoints import save_text_model
from tests.support.families import FAMILIES
from tests.support.photos import noise, user
from tests.support.same import traced
from vlm import LLM, StructuredOutputsParams
from vlm.engine.commands import NewSequence, Sample, Scoring, StepPlan
from vlm.engine.executor.executor import LocalExecutor
from vlm.engine.scheduler import budgets
from vlm.engine.worker import device, sampler, worker
from vlm.errors import ConfigError, EngineError
from vlm.kernels import graphs
from vlm.kernels.triton.kernels import TritonKernels
from vlm.text.decoder import Decoder
from vlm.text.layers import DecoderLayer

GPU = torch.device("meta")
GIB = 2**30
OPTIONS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 256}
SETTINGS = [
    traced(3, prompt_logprobs=1),
    traced(3, temperature=1, top_p=0.9, repetition_penalty=1.2, logit_bias={40: 1}, min_tokens=2),
    traced(1, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[a-z]+")),
]
# Each makes the host wait for a GPU, to learn a value or the size of a result.
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount"}
READS |= {"unique", "masked_select", "equal"}


class HostWaitError(AssertionError):
    pass


class NeverWaits(TorchFunctionMode):
    """Refuses what would stall the host or mix devices, if the meta device were a GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        on_gpu = any(tensor.is_meta for tensor in tensors)
        if name in ("to", "copy_"):
            target = options.get("device") or next((a for a in arguments if isinstance(a, torch.device | str)), None)
            devices = {tensor.device for tensor in tensors} | ({torch.device(target)} if target else set())
            _refuse(len(devices) > 1 and not options.get("non_blocking"), "a blocking copy")
        elif on_gpu:
            _refuse(name in READS, name)
            _refuse(any(tensor.is_cpu and tensor.dim() for tensor in tensors), f"{name} mixes devices")
            if name in ("__getitem__", "__setitem__"):
                for index in arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]:
                    waits = isinstance(index, Tensor) and (index.dtype == torch.bool or index.dim() == 0)
                    _refuse(waits or isinstance(index, list), "an index that the host must read or copy")
        result = function(*arguments, **options)
        _refuse(name in ("tensor", "as_tensor", "new_tensor") and result.is_meta, "a blocking copy")
        return result


def _refuse(condition, what):
    if condition:
        raise HostWaitError(what)


class FakeGpu:
    """What the pretended GPU has done, and the memory that it reports."""

    def __init__(self):
        self.launches, self.copies_there, self.copies_back, self.replayed = 0, 0, [], []
        self.others, self.ours, self.total = 0, 7 * GIB, 10 * GIB
        self.tokens, self.tokens_when_measured = [], []

    def launch(self, *arguments, **options):
        self.launches += 1
        assert all(leaf.is_meta for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor))

    def read_back(self, tensor):
        self.copies_back.append(tensor.nbytes)
        return type("Arrived", (), {"wait": lambda _: torch.zeros(tensor.shape, dtype=tensor.dtype)})()

    def memory(self, device):
        self.tokens_when_measured = list(self.tokens)
        return self.total - self.others - (self.ours if self.tokens else 0), self.total


@pytest.fixture
def gpu(monkeypatch):
    fake, execute = FakeGpu(), worker.Worker.execute

    def counted(self, plan):
        fake.tokens.append((sum(plan.counts), len(plan.sampling_rows), [tile.width for tile in plan.encode]))
        return execute(self, plan)

    monkeypatch.setattr(device, "claim_device", lambda config, place: GPU)
    monkeypatch.setattr(device, "release_gpu_scratch", lambda: None)
    monkeypatch.setattr(worker, "select_kernels", lambda device, dtype, choice: TritonKernels(device, dtype))
    monkeypatch.setattr(worker.Worker, "execute", counted)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda self, grid: fake.launch)
    monkeypatch.setattr(sampler, "Readback", fake.read_back)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", fake.memory)
    return fake


@pytest.fixture
def watched(monkeypatch):
    for name in ("execute", "sample"):

        def guarded(self, command, method=getattr(LocalExecutor, name)):  # noqa: B008
            assert self.max_in_flight == 2
            with NeverWaits():
                return method(self, command)

        monkeypatch.setattr(LocalExecutor, name, guarded)


@pytest.mark.parametrize("family", ["pixtral", "idefics3", "qwen3_vl", "mixtral", "qwen3_5", "gemma3", "gemma4_small"])
def test_a_step_mixes_no_devices_and_reads_nothing_back(gpu, watched, request, saved, tmp_path, family):
    parts, options = [noise(40, 40), "What?"], OPTIONS | {"dtype": "bfloat16"}
    if family == "mixtral":
        model, parts = save_text_model(tmp_path, "mixtral", num_hidden_layers=1), parts[1:]
        options |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    else:
        model = saved(family) if family in FAMILIES else request.getfixturevalue(f"tiny_{family}")
    with LLM(model, max_image_edge=64, **options) as llm:
        gpu.launches, gpu.copies_back, gpu.tokens = 0, [], []
        llm.chat([[user(*parts)]] * len(SETTINGS), SETTINGS)
    assert gpu.launches > 0
    assert len(gpu.copies_back) == len(gpu.tokens)


def test_a_step_with_drafts_reads_nothing_back(gpu, watched, tiny_llama):
    with LLM(tiny_llama, **OPTIONS) as llm:
        gpu.copies_back, gpu.tokens = [], []
        llm.generate("Hi", traced(8, repetition_penalty=1.2, min_tokens=5, prediction=[0] * 8))  # it samples zeros
    assert len(gpu.copies_back) == len(gpu.tokens) < 8


def test_bans_and_the_window_of_a_penalty_read_nothing_back(gpu, watched, tiny_llama):
    with LLM(tiny_llama, **OPTIONS) as llm:
        gpu.copies_back, gpu.tokens = [], []
        llm.generate("Hi", traced(8, repeat_penalty=1.2, no_repeat_ngram_size=2, prediction=[0] * 8))
    assert len(gpu.copies_back) == len(gpu.tokens) < 8


class Counted(TorchDispatchMode):
    """Counts PyTorch's operations on the pretended GPU as launches, apart from views and allocations."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        given = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        on_gpu = any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(result))
        if on_gpu and any(tensor.is_cpu and tensor.dim() for tensor in given):
            self._gpu.copies_there += 1
        elif on_gpu and "empty" not in operation.__name__ and (operation._schema.is_mutable or not operation.is_view):
            self._gpu.launches += 1
        return result


EVERY_SETTING = [
    traced(temperature=1, top_k=9, top_p=0.9, min_p=0.01, logprobs=2),
    traced(repetition_penalty=1.2, frequency_penalty=0.5, presence_penalty=0.5, logprobs=5),
    traced(repeat_penalty=1.2, logit_bias={40: 1}, min_tokens=9, logprobs=40),
]


def steps_of(rows, vocab_size):
    """New prompts, a decode, and a decode with drafts. Every row has a grammar's mask and a ban."""
    batch_rows, mask, start = list(range(rows)), b"\xff" * -(-vocab_size // 8), 0
    for count, drafts in (3, []), (1, []), (3, [5, 6]):
        plan = StepPlan(batch_rows, [start] * rows, [count] * rows, [7] * count * rows, batch_rows)
        plan.drafts = dict.fromkeys(batch_rows, drafts) if drafts else {}
        for row in batch_rows if start == 0 else ():
            plan.new_sequences.append(NewSequence(row, EVERY_SETTING[row % 3], row, 0, 3, [7] * 3, recent=[7]))
            plan.new_blocks.append((row, 0, [row]))
        draws, start = 1 + len(drafts), start + count
        yield plan, Sample(dict.fromkeys(batch_rows, [mask] * draws), dict.fromkeys(batch_rows, [[8]] * draws))


def scored_step(lengths, tops):
    """Whole prompts that each want their logprobs."""
    rows = list(range(len(lengths)))
    plan = StepPlan(rows, [0] * len(rows), list(lengths), [7] * sum(lengths), rows)
    for row, length in enumerate(lengths):
        plan.new_sequences.append(NewSequence(row, EVERY_SETTING[row % 3], row, 0, length, [7] * length, recent=[7]))
        plan.new_blocks.append((row, 0, [0] * -(-length // 16)))
        plan.scorings.append(Scoring(row, sum(lengths[:row]), [7] * (length - 1), tops[row % len(tops)]))
    return plan, Sample()


@pytest.fixture
def count(gpu, monkeypatch):
    """Runs a step on the engine's rank. Gives its launches, its copies to the device, and those back."""

    def capture(device, step, shapes):
        def replay(shape):
            assert shape in shapes
            gpu.launches += 1
            gpu.replayed.append(shape)
            return outputs[: shape.tokens]

        outputs = step(max(shapes))
        return replay

    def run(plan, sample):
        gpu.launches, gpu.copies_there, gpu.copies_back = 0, 0, []
        with Counted(gpu):
            ranks[0].execute(plan)
            ranks[0].sample(sample)
        return gpu.launches, gpu.copies_there, len(gpu.copies_back)

    ranks, load = [], worker.Worker.load
    monkeypatch.setattr(worker.Worker, "load", lambda self, command: ranks.append(self) or load(self, command))
    monkeypatch.setattr(graphs, "capture_shapes", capture)
    return run


MANY_ROWS = {"max_num_seqs": 256, "max_num_batched_tokens": 256, "max_model_len": 256, "max_logprobs": 40}


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_launches_and_copies_do_not_grow_with_the_rows(gpu, count, tiny_llama, eager):
    vocab_size = AutoConfig.from_pretrained(tiny_llama).vocab_size
    with LLM(tiny_llama, enforce_eager=eager, **MANY_ROWS):
        gpu.replayed = []
        few, many = ([count(*step) for step in steps_of(rows, vocab_size)] for rows in (3, 84))
    assert few == many
    # The prompts, the decode and the drafts each replay one graph.
    assert gpu.replayed == ([] if eager else [(16, 8), (4, 4), (16, 16), (256, 255), (96, 96), (256, 256)])
    assert eager or many[1][0] <= 37  # as docs/gpu.md says
    assert all(0 < launches <= (80 if eager else 50) and there <= 6 and back == 1 for launches, there, back in many)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_launches_and_copies_do_not_grow_with_the_rows_that_want_prompt_logprobs(count, tiny_llama, eager):
    with LLM(tiny_llama, enforce_eager=eager, **MANY_ROWS):
        few, many = count(*scored_step([3] * 3, [0, 5, 40])), count(*scored_step([3] * 84, range(41)))
        assert few == many == count(*scored_step([80] * 3, [0, 5, 40]))
    assert many[2] == 1


def test_prompts_grow_a_step_only_by_pieces_of_logits_that_the_warm_up_has_held(count, tiny_llama, monkeypatch):
    def step(*lengths):
        return count(*scored_step([*lengths, 1, 1], [2]))  # so that each samples with every setting

    rows, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, x: rows.append(len(x)) or logits(self, x))
    monkeypatch.setattr(sampler, "_SCORED_LOGITS_ON_GPU", 64 * AutoConfig.from_pretrained(tiny_llama).vocab_size)
    with LLM(tiny_llama, **MANY_ROWS | {"max_num_seqs": 32}):
        in_warm_up = max(rows)
        rows.clear()
        one, two = step(3), step(66)
        assert one == step(65) == step(*[5] * 16)
        assert two == step(129) == step(40, 40, 51)
    assert one[0] < two[0] and one[1:] == two[1:]
    assert max(rows) == in_warm_up == 64


def test_a_read_back_in_a_layer_is_noticed(gpu, watched, tiny_llama, monkeypatch):
    with LLM(tiny_llama, **OPTIONS | {"max_num_batched_tokens": 1}) as llm:
        monkeypatch.setattr(DecoderLayer, "__call__", lambda self, stream, *rest: stream.base.max().item())
        with pytest.raises(EngineError, match="HostWaitError: item"):
            llm.generate("Hi", traced(2))


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.tolist(),
        lambda x: x[[0, 1]],
        lambda x: x[x > 0],
        lambda x: x[x.argmax()],
        lambda x: x + torch.ones(4),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(4).to(x.device),
    ],
)
def test_each_kind_of_wait_is_noticed(fault):
    with pytest.raises(HostWaitError), NeverWaits():
        fault(torch.empty(4, device=GPU))


@pytest.mark.parametrize(
    ("share", "others", "room"),
    # Of 25 GiB, 7 are ours. Another program does not count against our share, but 2 GiB stay free.
    [(0.5, 0, 5.5), (0.5, 10, 5.5), (0.875, 10, 6), (1, 0, 18)],
)
def test_the_pool_takes_what_the_largest_step_leaves(gpu, tiny_pixtral, monkeypatch, share, others, room):
    gpu.others, gpu.total = others * GIB, 25 * GIB
    allocations, allocate = [], LocalExecutor.allocate
    monkeypatch.setattr(LocalExecutor, "allocate", lambda self, it: allocations.append(it) or allocate(self, it))
    options = OPTIONS | {"mm_encoder_cache_gb": 0.25, "max_num_batched_tokens": 64}
    LLM(tiny_pixtral, gpu_memory_utilization=share, **options).close()
    assert gpu.tokens_when_measured[0] == (64, 4, [128, 128])
    block_bytes = 3 * 2 * 8 * 16 * 16 * 4  # layers, keys and values, heads, head size, tokens, float32
    assert (
        allocations[0].pools.blocks == (room - 0.5 - 0.25) * GIB // block_bytes
    )  # less the margin and the encoder cache


def test_a_paused_pass_reads_nothing_back_and_is_part_of_the_warm_up(gpu, watched, tiny_pixtral, monkeypatch):
    for module in ("scheduler.budgets", "worker.warmup"):
        monkeypatch.setattr(f"vlm.engine.{module}.step_budgets", lambda *_, on_cpu: (16, 1))
    with LLM(tiny_pixtral, **OPTIONS) as llm:
        whole, beside_a_paused_pass = gpu.tokens_when_measured[:2]
        assert whole == beside_a_paused_pass == (16, 4, [128])
        gpu.copies_back, gpu.tokens = [], []
        llm.chat([user(noise(40, 40))], traced(2))
    assert gpu.tokens[:2] == [(0, 0, [48]), (0, 0, [])] and len(gpu.copies_back) == len(gpu.tokens)


@pytest.mark.parametrize("top", [20, -1])
def test_no_step_holds_more_logprobs_than_the_warm_up(gpu, tmp_path, monkeypatch, top):
    monkeypatch.setattr(budgets, "_STEP_LOGPROBS", 2**14)
    model = save_text_model(tmp_path, num_hidden_layers=1)
    with LLM(model, max_logprobs=top, **OPTIONS | {"max_num_batched_tokens": 256}) as llm:
        in_warm_up, gpu.copies_back = max(gpu.copies_back), []
        llm.generate([{"prompt_token_ids": [40] * 60}] * 4, traced(2, logprobs=top, prompt_logprobs=top))
    assert max(gpu.copies_back) <= in_warm_up < 10 * 2**14


def test_a_gpu_with_no_room_is_refused(gpu, tiny_llama):
    gpu.ours = 9 * GIB
    with pytest.raises(ConfigError, match="no memory for a KV cache"):
        LLM(tiny_llama, **OPTIONS | {"max_num_batched_tokens": 1})


def test_weights_too_large_for_the_gpu_are_refused_with_remedies(gpu, tiny_llama, monkeypatch):
    def pack(*arguments, **options):
        raise torch.OutOfMemoryError("Tried to allocate 280.00 MiB")

    monkeypatch.setattr(TritonKernels, "pack", pack)
    with pytest.raises(ConfigError, match=r"too little free memory.*tensor_parallel_size.*280\.00 MiB"):
        LLM(tiny_llama, **OPTIONS)
