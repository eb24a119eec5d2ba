import gc
import itertools
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.photos import noise, user
from tests.support.processes import descendants_of, running
from vlm import LLM, EngineError, RequestError, SamplingParams
from vlm.engine.client import InlineEngine
from vlm.errors import VLMError
from vlm.sdk import feeder


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def questions(count=None):
    return ([user(f"Question {index}")] for index in itertools.islice(itertools.count(), count))


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def assert_idle(llm):
    assert not llm._frontend.engine.poll().tokens


@pytest.fixture(scope="module")
def llm(tiny_pixtral):
    with LLM(tiny_pixtral, max_num_seqs=2) as llm:
        yield llm


def test_results_come_in_order_with_errors_in_their_rows(llm):
    good = [[user(noise(32, 32, seed), "What?")] for seed in range(6)]
    params = [greedy(7 - index) for index in range(6)]
    results = list(llm.chat_iter(iter([[user(b"junk")], *good, 3, good[0]]), iter([None, *params, None, "hot"])))
    assert tokens(results[1:7]) == tokens(llm.chat(good, params))
    assert [type(error) for error in (results[0], *results[7:])] == [RequestError] * 3
    assert "not an image" in str(results[0]) and results[8].param == "sampling_params"
    assert list(llm.chat_iter([])) == []


@pytest.mark.parametrize("given", [("text",), ([user("a")],), (3,), ([[user("a")]], "hot"), ([[user("a")]], [])])
def test_bad_arguments_are_refused_at_the_call(llm, given):
    with pytest.raises(RequestError, match=r"conversations|sampling_params"):
        llm.chat_iter(*given)


def test_a_failing_input_raises_after_the_rows_before_it(llm):
    results = llm.chat_iter(([user(str(1 / divisor))] for divisor in (2, 1, 0)), greedy(2))
    assert next(results).finished and next(results).finished
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(RequestError, match="ran out after 1"):
        list(llm.chat_iter(questions(), [greedy(1)]))


def test_little_is_held_behind_a_slow_row(llm):
    images = []

    def endless():
        yield [user("slow")]
        for seed in itertools.count():
            images.append(weakref.ref(image := noise(16, 16, seed)))
            yield [user(image, b"junk" if seed % 2 else "What?")]

    results = llm.chat_iter(endless(), itertools.chain([greedy(60)], itertools.repeat(greedy(1))))
    assert not images
    next(results)
    assert len(images) == feeder.WINDOW_BATCHES * 4 - 1
    gc.collect()
    assert sum(image() is not None for image in images) <= 2
    assert len(list(itertools.islice(results, 40))) == 40


def test_pixels_limit_what_runs_at_once(llm, monkeypatch):
    monkeypatch.setattr(feeder, "MAX_PIXEL_BYTES_IN_FLIGHT", 1)
    outputs = list(llm.chat_iter(([user(noise(16, 16, seed))] for seed in range(3)), greedy(3)))
    assert all(a.metrics.finished_time <= b.metrics.first_token_time for a, b in itertools.pairwise(outputs))


def test_leaving_the_loop_aborts_the_rest(llm):
    for _ in llm.chat_iter(questions(), itertools.chain([greedy(1)], itertools.repeat(greedy(1000)))):
        break
    assert_idle(llm)


def test_closing_the_iterator_stops_a_row_between_its_images(llm, held_decoding):
    results = llm.chat_iter([3, [user(*(noise(18, 18, seed) for seed in range(3)))]], greedy(1))
    assert isinstance(next(results), RequestError) and held_decoding.entered.wait(60)
    results.close()
    assert held_decoding.finish() == 1


def test_the_model_works_inside_the_loop_and_inside_the_input(llm):
    params = [greedy(count) for count in (1, 6, 3, 5, 2)]
    expected = tokens(llm.chat(list(questions(5)), params))
    with ThreadPoolExecutor(1) as thread:
        for index, output in enumerate(llm.chat_iter(questions(5), params)):
            again = [user(f"Question {index}")], params[index]
            inner = llm.chat(*again) if index % 2 else thread.submit(llm.chat, *again).result(60)
            assert tokens([output, *inner]) == [expected[index]] * 2
    chained = (question for question, _ in zip(questions(), llm.chat_iter(questions(5), params), strict=False))
    assert tokens(llm.chat_iter(chained, params)) == expected


def test_an_interrupt_elsewhere_never_leaves_a_reply_with_a_gap(llm, monkeypatch):
    def interrupted(engine, poll=InlineEngine.poll):
        poll(engine)
        raise KeyboardInterrupt

    results = llm.chat_iter(questions(2), [greedy(1), greedy(50)])
    next(results)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InlineEngine, "poll", interrupted)
        llm.generate("a")
    with pytest.raises(VLMError, match="interrupted"):
        next(results)
    assert_idle(llm)


def test_a_call_from_inside_a_step_is_refused(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(VLMError, match="during its own step"):
        patch.setattr(InlineEngine, "poll", lambda engine: llm.generate("b"))
        llm.generate("a")
    assert_idle(llm)


def test_closing_the_model_ends_the_loop(tiny_llama):
    with LLM(tiny_llama, max_num_seqs=1) as llm, pytest.raises(EngineError, match="closed"):
        for _ in llm.chat_iter(questions(), greedy(1)):
            llm.close()


@pytest.mark.slow
def test_a_lost_replicas_rows_go_to_the_other(tiny_llama, monkeypatch):
    before = descendants_of(os.getpid())
    with LLM(tiny_llama, data_parallel_size=2, max_num_seqs=2) as llm:
        params = [greedy(1), *[greedy(12)] * 9]
        expected = tokens(llm.chat(list(questions(10)), params))
        victim = next(pid for pid in running("vlm.engine.core", os.getpid()) if pid not in before)
        send, sent = llm._frontend.engine.send, []

        def send_and_kill(message):
            sent.append(send(message))
            if len(sent) == 4:
                os.kill(victim, signal.SIGKILL)
            return sent[-1]

        monkeypatch.setattr(llm._frontend.engine, "send", send_and_kill)
        os.kill(victim, signal.SIGSTOP)  # so that it dies with rows open
        assert tokens(llm.chat_iter(questions(10), params)) == expected
        assert len(sent) > 10
