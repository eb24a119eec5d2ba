"""The kernels' check at start-up: it passes sound kernels, and replaces those with a planted fault."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from triton.runtime.errors import OutOfResources

from benchmarks import gpu_cases
from tests.gpu.test_engine import assert_triton_equals_reference
from tests.support import checkpoints
from tests.support.matrices import FOUR_BIT_FORMS, TOLERANCES, assert_near, random_matrix, reference_kernels
from vlm import LLM
from vlm.engine.worker.worker import Worker
from vlm.errors import EngineError
from vlm.kernels import DeltaHeads, DeltaRule, Draw, Experts, Heads, StateBatch, graphs
from vlm.kernels.triton import epilogue, linear, paged_attention, sdpa
from vlm.kernels.triton import kernels as backend
from vlm.kernels.triton.check import probes
from vlm.kernels.triton.check.fallback import FallbackKernels
from vlm.kernels.triton.kernels import TritonKernels

F16 = torch.float16


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch, _no_fallback):
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "1")
    if not torch.cuda.is_available():  # the interpreter takes its time over each tile
        monkeypatch.setattr(probes, "CONTEXT", 24)
        monkeypatch.setattr(sdpa, "LONG", 70)


def alone(choices):
    pass


class Faulty:
    """Stands for a kernel. `fault(launch, arguments, options)` runs in place of each launch."""

    def __init__(self, monkeypatch, module, name, fault):
        self._kernel, self._fault = getattr(module, name), fault
        monkeypatch.setattr(module, name, self)

    def __getitem__(self, grid):
        return lambda *arguments, **options: self._fault(self._kernel[grid], arguments, options)


def too_large(launch, arguments, options):
    if options["num_stages"] * options["ROWS"] * options["DEPTH"] >= 4 * 128 * 64:
        raise OutOfResources(240_000, 232_448, "shared memory")
    launch(*arguments, **options)


def does_not_compile(launch, arguments, options):
    raise RuntimeError("PassManager::run failed")


def misses_a_step(when):
    def fault(launch, arguments, options):
        x = arguments[0].clone()
        if when(options):
            x[:, -16:] = 0
        launch(x, *arguments[1:], **options)

    return fault


class Product:
    def __init__(self, device, form="int8"):
        matrix, self.x = random_matrix(form, 48, 128, F16), torch.randn(70, 128).half()
        self.kernels, reference = TritonKernels(device, F16), reference_kernels()
        self.weight = self.kernels.pack(matrix)
        self.expected = reference.linear(self.x.float(), reference.pack(matrix))

    def run(self, rows=70):
        return self.kernels.linear(self.x[:rows].to(self.kernels.device), self.weight)

    def assert_right(self):
        assert_near(self.run(), self.expected, TOLERANCES[F16])


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [
        (too_large, "OutOfResources", "a smaller tile"),
        (misses_a_step(lambda options: options["ROWS"] == 128), "is off by", "the smallest tile"),
        (misses_a_step(lambda options: True), "is off by", "PyTorch's operation"),
        (does_not_compile, "PassManager::run failed", "PyTorch's operation"),
    ],
    ids=["memory", "one tile", "every tile", "compiler"],
)
def test_a_faulty_product_is_replaced(device, monkeypatch, caplog, fault, cause, remedy):
    product = Product(device)
    product.kernels.target = replace(product.kernels.target, shared_bytes=100_000)
    Faulty(monkeypatch, linear, "_matmul", fault)
    with pytest.raises((AssertionError, RuntimeError, OutOfResources)):
        product.assert_right()
    product.kernels.self_check(lambda: product.run(1), alone)  # one row, which takes another tile
    product.assert_right()
    assert cause in caplog.text
    assert f"Using {remedy}" in caplog.messages[-1]
    assert f"{remedy} for linear (int8)" in product.kernels.describe()
    assert product.kernels.fits_graphs


def test_other_formats_keep_their_kernel(device, monkeypatch):
    product, formats = Product(device), []

    def fault(launch, arguments, options):
        formats.append(options["FORMAT"])
        misses_a_step(lambda options: options["FORMAT"] == "int8")(launch, arguments, options)

    Faulty(monkeypatch, linear, "_matmul", fault)
    other = product.kernels.pack(random_matrix("int4", 8, 128, F16))
    product.kernels.self_check(product.run, alone)
    formats.clear()
    product.run()
    product.kernels.linear(product.x[:1].to(device), other)
    assert formats == ["int4"]


def test_a_failure_at_a_size_beyond_the_probe_is_caught(device, monkeypatch):
    def fault(launch, arguments, options):
        (does_not_compile if len(arguments[0]) == 70 else misses_a_step(lambda _: False))(launch, arguments, options)

    product = Product(device)
    Faulty(monkeypatch, linear, "_matmul", fault)
    product.kernels.self_check(product.run, alone)
    product.assert_right()


def test_fallbacks_can_be_refused(device, monkeypatch):
    product = Product(device)
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "0")
    Faulty(monkeypatch, linear, "_matmul", does_not_compile)
    with pytest.raises(EngineError, match=r"linear \(int8\) raised RuntimeError: PassManager"):
        product.kernels.self_check(product.run, alone)


def test_a_kernel_whose_reference_fails_is_kept(device, monkeypatch, caplog):
    product = Product(device)
    monkeypatch.setattr(FallbackKernels, "linear", lambda *_, **__: does_not_compile(None, (), {}))
    product.kernels.self_check(product.run, alone)
    assert "linear (int8) is unchecked" in caplog.text
    product.assert_right()


def test_running_out_of_memory_is_no_fault_of_a_kernel(device, monkeypatch):
    def fault(launch, arguments, options):
        raise torch.OutOfMemoryError("Tried to allocate 2 MiB")

    product = Product(device)
    Faulty(monkeypatch, linear, "_matmul", fault)
    with pytest.raises(torch.OutOfMemoryError):
        product.kernels.self_check(product.run, alone)


def test_ranks_settle_on_the_safest_choice(device, monkeypatch, caplog):
    """Rank 0 needs the smallest tile. That fails on rank 1, which alone would never have tried it."""
    ranks, votes, local = [Product(device), Product(device)], [None, None], threading.local()
    turn, barrier = threading.Lock(), threading.Barrier(2, timeout=60)  # the interpreter is not thread-safe

    def largest(choices):
        votes[local.rank] = choices.clone()
        turn.release()
        barrier.wait()
        choices.copy_(torch.maximum(*votes))
        barrier.wait()
        turn.acquire()

    def check(rank):
        local.rank = rank
        with turn:
            ranks[rank].kernels.self_check(ranks[rank].run, largest)

    Faulty(monkeypatch, linear, "_matmul", misses_a_step(lambda tile: (tile["COLUMNS"] == 32) == (local.rank == 1)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(2)))
    assert all("PyTorch's operation for linear (int8)" in rank.kernels.describe() for rank in ranks)
    assert "on another rank" in caplog.text


@pytest.mark.parametrize("form", ["float", "int8", "fp8", "cut blocks", *FOUR_BIT_FORMS])
def test_the_fallback_reads_every_packed_format(device, form):
    matrix, bias, x = random_matrix(form, 22, 200, F16), torch.randn(22).half(), torch.randn(3, 200).half()
    kernels, fallback, reference = TritonKernels(device, F16), FallbackKernels(device, F16), reference_kernels()
    rows = torch.tensor([21, 0, 7])
    actual = fallback.lookup(kernels.pack(matrix), rows.to(device))
    assert_near(actual, reference.lookup(reference.pack(matrix), rows), TOLERANCES[F16])
    for gated in (False, True):
        actual = fallback.linear(x.to(device), kernels.pack(matrix, bias, gated=gated), activation="silu")
        expected = reference.linear(x.float(), reference.pack(matrix, bias, gated=gated), activation="silu")
        assert_near(actual, expected, TOLERANCES[F16])


@pytest.mark.parametrize("fault", [None, "raises", pytest.param("wrong", marks=pytest.mark.families)])
def test_long_tower_sequences_go_to_pytorch_unless_it_fails(device, monkeypatch, fault):
    heads, lengths, seen = Heads(2, 1, 16), [3, sdpa.LONG + 1, 9, sdpa.LONG], []
    kernels, qkv = TritonKernels(device, F16), torch.randn(sum(lengths), 64).half()

    class Functional:
        @staticmethod
        def scaled_dot_product_attention(q, k, v, **options):
            seen.append(q.shape[2])
            if fault == "raises":
                raise RuntimeError("No available kernel")
            return torch.nn.functional.scaled_dot_product_attention(q, k, v.flip(2) if fault else v, **options)

    def run():
        return kernels.packed_attention(qkv.to(device), heads, lengths, None, scale=0.4)

    monkeypatch.setattr(sdpa, "functional", Functional)
    kernels.self_check(run, alone)
    seen.clear()
    assert_near(run(), reference_kernels().packed_attention(qkv.float(), heads, lengths, None, scale=0.4), 2e-3)
    assert seen == ([] if fault else lengths[1::2])
    assert ("Triton's kernel for packed_attention" in kernels.describe()) == bool(fault)


def test_cudnn_plans_only_so_many_lengths(monkeypatch):
    monkeypatch.setattr(sdpa, "sdpa_kernel", lambda backend: torch.no_grad())
    fused, heads = sdpa.FusedAttention(sdpa.SDPBackend.CUDNN_ATTENTION), Heads(1, 1, 8)

    def is_taken(length):
        return bool(fused.attend(torch.zeros(length, 24), torch.zeros(length, 8), heads, [length], None))

    assert [is_taken(sdpa.LONG + more) for more in (*range(34), 0)] == [True] * 32 + [False, False, True]


@pytest.fixture
def starts_as_on_a_gpu(monkeypatch):
    """Gives the list of the engine's captures."""
    captures, capture = [], graphs.capture_shapes
    monkeypatch.setattr(graphs, "capture_shapes", lambda *arguments: captures.append(1) or capture(*arguments))
    on_gpu = property(lambda worker: isinstance(getattr(worker, "_kernels", None), TritonKernels), lambda *_: None)
    if not torch.cuda.is_available():
        monkeypatch.setattr(Worker, "on_gpu", on_gpu, raising=False)
    return captures


def spoiled(index):
    """The launch is right, and then some of one of its tensors is not."""

    def fault(launch, arguments, options):
        launch(*arguments, **options)
        arguments[index].view(-1)[1::7] *= -1

    return fault


def calls(kernels):
    """A tiny call of each operation, which leaves out most of what its probe covers."""
    heads, ones = Heads(2, 1, 16), partial(torch.ones, device=kernels.device)
    x, scale, angles = ones(1, 64).half(), ones(64).half(), gpu_cases.rotation(kernels, 1, 16)
    batch, _ = gpu_cases.paged_batch(kernels.device, [1], [1])
    cache, delta = kernels.new_kv_cache(1, 16, heads, ones(2, 1)), DeltaHeads(1, 1, 16, 16, 4)
    rule = DeltaRule(delta, ones(4, 48), ones(1), ones(1), ones(16), 1e-6)
    states = StateBatch(*(torch.tensor(part, device=kernels.device).int() for part in ([0, 1], [-1], [0])))
    up, down = ([kernels.pack(random_matrix("float", rows, 64, F16), gated=rows > 64)] * 2 for rows in (128, 64))
    fp8 = kernels.pack(random_matrix("fp8", 64, 64, F16))
    return {
        "norm": lambda: kernels.norm(x, scale, scale, 1e-5),
        "add_norm": lambda: kernels.add_norm(x, x.clone(), scale, None, 1e-5),
        "norm_heads": lambda: kernels.norm_heads(x, heads, scale[:16], scale[:16], 1e-5),
        "add": lambda: kernels.add(x, x, 0.5),
        "gate": lambda: kernels.gate(x, x[:, :1], "sigmoid"),
        "soft_cap": lambda: kernels.soft_cap(x.float(), 3),
        "lookup": lambda: kernels.lookup(kernels.pack(random_matrix("int4", 8, 64, F16)), ones(1).long()),
        "linear": lambda: kernels.linear(x, up[0], activation="silu"),
        "norm_for": lambda: kernels.norm_for(fp8, x, None, scale, None, 1e-5),
        "mlp": lambda: kernels.mlp(x, fp8, fp8, "gelu"),
        "experts": lambda: kernels.experts(x, x[:, :2], Experts(up, down), 2, "silu", x),
        "packed_attention": lambda: kernels.packed_attention(x, heads, [1], angles),
        "paged_attention": lambda: kernels.paged_attention(x, heads, angles, cache, batch, None),
        "delta_rule": lambda: kernels.delta_rule(x, x[:, :2], rule, ones(1, delta.state_size), states),
        "logit_rules": lambda: kernels.logit_rules(1, 64, [5]),
        "sample": lambda: kernels.sample(x.float(), [Draw(0, 0, 1, 0, 0)]),
    }


# For each operation, one of its kernels and the argument that it writes.
OUTPUTS = {
    **dict.fromkeys(("norm", "add_norm"), ("norm._norm", "out")),
    "norm_heads": ("rotary._norm_heads", "qkv"),
    **dict.fromkeys(("add", "gate", "soft_cap"), ("elementwise._elementwise", "out")),
    "lookup": ("four_bit._lookup", "out"),
    "linear": ("epilogue._epilogue", "out"),
    "norm_for": ("norm._norm", "scales"),
    "mlp": ("fp8._quantize_per_token", "scales"),
    "experts": ("routing._top_k_softmax", "weights"),
    "packed_attention": ("packed_attention._packed_attention", "out"),
    "paged_attention": ("paged_attention._prefill_attention", "out"),
    "delta_rule": ("delta_rule._recur", "states"),
    "logit_rules": ("logit_rules._adjust", "logits"),
    "sample": ("sampling._best_of_chunks", "best_tokens"),
}


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(name, marks=[] if name in ("norm", "logit_rules") else pytest.mark.families)
        for name in probes.PROBES
    ],
)
def test_each_probe_passes_a_sound_kernel_and_catches_a_faulty_one(device, monkeypatch, operation):
    kernels = TritonKernels(device, F16)
    if operation in ("norm_for", "mlp") and not kernels.fp8_activations:
        pytest.skip("this GPU has no FP8")
    kernels.self_check(calls(kernels)[operation], alone)
    assert "instead" not in kernels.describe()

    kernels, (kernel, output) = TritonKernels(device, F16), OUTPUTS[operation]
    module, name = import_module(f"vlm.kernels.triton.{kernel.partition('.')[0]}"), kernel.partition(".")[2]
    Faulty(monkeypatch, module, name, spoiled(getattr(module, name).arg_names.index(output)))
    kernels.self_check(calls(kernels)[operation], alone)
    assert "PyTorch's operation for" in kernels.describe()
    assert kernels.fits_graphs == (operation not in ("paged_attention", "experts", "delta_rule"))


def test_a_faulty_rounding_in_split_experts_is_caught(device, monkeypatch):
    kernels, x = TritonKernels(device, F16), torch.ones(1, 2048, device=device).half()
    if not kernels.fp8_activations:
        pytest.skip("this GPU has no FP8")
    monkeypatch.setattr(probes, "ROWS", (2,))
    up = kernels.pack(random_matrix("fp8", 64, 2048, F16), gated=True)
    down = kernels.pack(random_matrix("fp8", 2048, 32, F16))
    Faulty(monkeypatch, epilogue, "_epilogue_to_fp8", spoiled(epilogue._epilogue_to_fp8.arg_names.index("scales")))
    kernels.self_check(lambda: kernels.experts(x, x[:, :2], Experts([up] * 2, [down] * 2), 1, "silu", None), alone)
    assert "the smallest tile for experts (fp8)" in kernels.describe()


def test_a_cap_that_does_nothing_is_caught(device, monkeypatch):
    kernels = TritonKernels(device, F16)
    monkeypatch.setattr(backend, "elementwise", lambda target, operation, x, *_, **__: x)
    kernels.self_check(lambda: kernels.soft_cap(torch.ones(1, 64, device=device), 30), alone)
    assert "PyTorch's operation for soft_cap" in kernels.describe()


def test_every_operation_with_a_kernel_has_a_probe():
    others = {"describe", "self_check", "pack", "packed_bytes", "capture", "rounds_inputs"}
    methods = {name for name, value in vars(TritonKernels).items() if callable(value) and not name.startswith("_")}
    assert methods - others == set(probes.PROBES)


@pytest.mark.families
def test_a_layer_with_a_window_an_image_and_a_shared_cache_passes(device, monkeypatch):
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "0")
    kernels, heads = TritonKernels(device, F16), Heads(2, 1, 16)
    batch, _ = gpu_cases.paged_batch(device, [1], [1])
    cache, batch = kernels.new_kv_cache(1, 16, heads), replace(batch, last_visible=batch.context_lengths - 1)
    cache.keys.zero_()
    cache.values.zero_()
    arguments = gpu_cases.random(kernels, 1, 32), heads, gpu_cases.rotation(kernels, 1, 8), cache, batch, 512
    kernels.self_check(lambda: kernels.paged_attention(*arguments, scale=1, bidirectional=True, read_only=True), alone)
    assert kernels.fits_graphs


@pytest.mark.families
@pytest.mark.parametrize("family", ["gemma3", "gemma4_small", "gemma4_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_5_moe"])
def test_every_call_of_a_family_can_be_probed(device, saved, monkeypatch, starts_as_on_a_gpu, family):
    """Under the interpreter it would take minutes, so there the reference stands in for the kernels."""
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "0")
    if device.type == "cpu":
        monkeypatch.setattr(backend, "copy", lambda kernels: FallbackKernels(device, kernels.dtype))
    allocate = Worker.allocate

    def only_once(worker, command):
        assert not hasattr(worker, "_runner"), "the check is over"
        return allocate(worker, command)

    monkeypatch.setattr(Worker, "allocate", only_once)
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 128, "max_image_edge": 64}
    with pytest.raises(Exception, match="the check is over"):
        LLM(saved(family), device=device.type, kernels="triton", dtype="float32", enforce_eager=True, **options)


def test_an_engine_with_faulty_attention_answers_rightly_without_graphs(
    device, tmp_path, monkeypatch, caplog, starts_as_on_a_gpu
):
    def wrong_scale(launch, arguments, options):
        launch(*arguments, **options | {"SCALE": options["SCALE"] * 1.2})

    Faulty(monkeypatch, paged_attention, "_decode_attention", wrong_scale)
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    model = checkpoints.save_text_model(tmp_path, query_heads=2, kv_heads=1, **sizes)
    chats = [[{"role": "user", "content": text}] for text in ("What is it?", "Hi", "Go on")]
    assert_triton_equals_reference(model, device, chats, max_num_batched_tokens=16)
    failures = [message for message in caplog.messages if "instead" in message and "kernel for" in message]
    assert all("paged_attention is off by" in message for message in failures)
    assert "PyTorch's operation instead, without CUDA graphs" in failures[-1]
    assert not starts_as_on_a_gpu
