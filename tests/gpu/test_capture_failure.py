"""An engine whose CUDA graphs cannot be captured answers without them, or says how to."""

import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from tests.support.families import full_only
from tests.support.oracle import Oracle
from tests.support.photos import noise, user
from tests.support.processes import forked_ranks
from tests.support.same import traced
from vlm import LLM
from vlm.engine.worker.worker import Worker
from vlm.errors import ConfigError, EngineError
from vlm.kernels import graphs
from vlm.kernels.reference import ReferenceKernels
from vlm.text.layers import DecoderLayer
from vlm.vision.vit import Block

CHAT = [user(noise(40, 40), "What?")]
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 256, "num_gpu_blocks_override": 16}
SMALL |= {"dtype": "float32"}
ON_CPU = SMALL | {"device": "cpu", "kernels": "reference"}
LAYERS = {"the decoder": DecoderLayer, "the tower": Block}


class Cuda:
    """Stands for CUDA's graphs on a CPU. A capture in which `error` is raised may be `broken`, and then cannot end."""

    def __init__(self):
        self.capturing, self.failures, self.broken = False, 0, False
        self.part, self.error = "the decoder", RuntimeError

    def capture_begin(self, pool, capture_error_mode):
        self.capturing = True

    def capture_end(self):
        self.capturing = False
        if self.broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def check(self):
        if self.capturing:
            self.failures += 1
            raise self.error("not permitted when capturing\nand some advice")


def before_each(monkeypatch, layer, check):
    call = layer.__call__
    monkeypatch.setattr(layer, "__call__", lambda *arguments: check() or call(*arguments))


def pretend(monkeypatch):
    fake = Cuda()

    def capture_shapes(device, step, shapes):
        part = "the decoder" if any(shape.tokens > shape.sequences for shape in shapes) else "the tower"
        return graphs._Graphs(device, step, shapes) if part == fake.part else step

    for layer in LAYERS.values():
        before_each(monkeypatch, layer, fake.check)
    for name in ("graph_pool_handle", "Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: fake)
    monkeypatch.setattr(graphs, "capture_shapes", capture_shapes)
    monkeypatch.setattr(ReferenceKernels, "fits_graphs", True)
    monkeypatch.setattr(ReferenceKernels, "capture", lambda self, *arguments: graphs.capture(self.device, *arguments))
    monkeypatch.setattr(Worker, "on_gpu", property(lambda _: True, lambda *_: None), raising=False)
    return fake


@pytest.fixture
def cuda(monkeypatch):
    return pretend(monkeypatch)


@contextmanager
def in_a_rank(part):
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend(monkeypatch).part = part
        yield


@pytest.mark.parametrize(("part", "broken"), [("the decoder", False), ("the tower", True)])
def test_the_part_runs_eagerly(cuda, tiny_idefics3, monkeypatch, caplog, part, broken):
    cuda.part, cuda.broken = part, broken
    monkeypatch.setattr(graphs, "_SURVIVES_BROKEN_CAPTURES", broken)
    caches, most_alive, new_cache = weakref.WeakValueDictionary(), [], ReferenceKernels.new_kv_cache

    def counted(*arguments):
        caches[len(most_alive)] = cache = new_cache(*arguments)
        most_alive.append(len(caches))
        return cache

    monkeypatch.setattr(ReferenceKernels, "new_kv_cache", counted)
    with LLM(tiny_idefics3, **ON_CPU) as llm:
        [output] = llm.chat(CHAT, traced(3))
        assert max(most_alive) == len(caches)  # a GPU has no room for two pools
    Oracle(tiny_idefics3).check(output, CHAT)
    assert f"{part} could not be captured (RuntimeError: not permitted when capturing)" in caplog.text
    assert cuda.failures == 1


@pytest.mark.parametrize("why", ["broken", "refused"])
def test_where_that_is_unsafe_the_error_names_the_flag(cuda, tiny_llama, monkeypatch, why):
    cuda.broken = why == "broken"
    monkeypatch.setattr(graphs, "_SURVIVES_BROKEN_CAPTURES", False)
    monkeypatch.setattr(ReferenceKernels, "may_fall_back", why != "refused")
    with pytest.raises(EngineError, match=r"not permitted when capturing\).*--enforce-eager"):
        LLM(tiny_llama, **ON_CPU)


@pytest.mark.slow
@pytest.mark.parametrize(("part", "mode"), [("the decoder", "data"), full_only("the tower", "weights")])
def test_ranks_that_sum_together_stop(tiny_idefics3, part, mode):
    with forked_ranks(in_a_rank, part), pytest.raises(EngineError, match=f"{part} could not.*--enforce-eager"):
        LLM(tiny_idefics3, tensor_parallel_size=2, mm_encoder_tp_mode=mode, **ON_CPU)


@pytest.mark.slow
@pytest.mark.families
def test_ranks_that_each_have_a_whole_tower_run_it_eagerly(tiny_idefics3):
    layout = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"}
    with forked_ranks(in_a_rank, "the tower"), LLM(tiny_idefics3, **layout, **ON_CPU) as llm:
        Oracle(tiny_idefics3).check(llm.chat(CHAT, traced(3))[0], CHAT)


def test_running_out_of_memory_is_reported_as_that(cuda, tiny_llama):
    cuda.error = torch.OutOfMemoryError
    with pytest.raises(ConfigError, match=r"too little free memory.*enforce_eager"):
        LLM(tiny_llama, **ON_CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("part", LAYERS)
@pytest.mark.parametrize("broken", [False, True])
def test_on_a_gpu(tiny_idefics3, monkeypatch, caplog, part, broken):
    if broken and not graphs._SURVIVES_BROKEN_CAPTURES:
        pytest.skip("with this PyTorch it would spoil the tests that follow")

    def check():
        if torch.cuda.is_current_stream_capturing():
            if broken:
                torch.cuda.current_stream().synchronize()
            raise RuntimeError("planted")

    before_each(monkeypatch, LAYERS[part], check)
    monkeypatch.setenv("VLM_KERNEL_FALLBACK", "1")
    with LLM(tiny_idefics3, device="cuda", **SMALL) as llm:
        Oracle(tiny_idefics3).check(llm.chat(CHAT, traced(3))[0], CHAT)
    assert f"{part} could not be captured" in caplog.text
