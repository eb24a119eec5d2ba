"""The kernels' check at start-up: it passes sound kernels, and replaces those with a planted fault."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from triton.runtime.errors import OutOfResources

from tests.gpu.test_engine import assert_triton_equals_reference
from tests.support import checkpoints
from tests.support.matrices import FOUR_BIT_FORMS, TOLERANCES, assert_near, random_matrix, reference_kernels
from vlm.engine.worker.worker import Worker
from vlm.errors import EngineError
from vlm.kernels import Heads, graphs
from vlm.kernels.triton import kernels as backend
from vlm.kernels.triton import linear, paged_attention, sdpa
from vlm.kernels.triton.check import probes
from vlm.kernels.triton.check.fallback import FallbackKernels
from vlm.kernels.triton.kernels import TritonKernels

F16 = torch.float16


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch):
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
    product.kernels.target = backend.replace(product.kernels.target, shared_bytes=100_000)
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


@pytest.mark.parametrize("fault", [None, "raises", "wrong"])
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
