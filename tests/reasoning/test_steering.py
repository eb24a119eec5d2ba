"""Budgets and grammars in the engine, on random weights."""

import functools
import json

import pytest
from msgspec.structs import replace

from tests.support.checkpoints import save_text_model
from tests.support.drafts import assert_some_accepted_and_some_rejected, engine_of, predicting
from tests.support.photos import user
from tests.support.qwen import save_qwen3_vl
from tests.support.scripted import MAY_THINK, THINKS, save_scripted
from tests.support.tekken import save_tokenizer
from vlm import LLM, SamplingParams, StructuredOutputsParams
from vlm.engine.executor.executor import LocalExecutor
from vlm.kernels.cpu import choose_isa

INSTRUCT = MAY_THINK.replace("think>", "aside>").replace("enable_thinking", "other")
DIGITS = StructuredOutputsParams(regex=r"\d{3}-\d{3}")
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": FLAG}} for name in ("f", "g")]
TIGHT = {"block_size": 4, "num_gpu_blocks_override": 40, "max_model_len": "auto", "max_num_batched_tokens": 37}
BUDGETS = [0, 1, 7, 12, 20, 25]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(markers):
        folder = tmp_path_factory.mktemp(markers)
        return save_scripted(folder, THINKS) if markers == "tokens" else save_qwen3_vl(folder, template=THINKS)

    return save


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint("tokens"), max_model_len=1024) as llm:
        yield llm


def token(llm, name):
    return llm._frontend.builder.tokenizer.added_tokens[name]


@pytest.mark.skipif(not choose_isa(), reason="needs the native kernels")
@pytest.mark.parametrize(
    ("markers", "dtype", "steps_in_flight"), [("tokens", "bfloat16", 1), ("tokens", "float32", 2), ("text", "auto", 2)]
)
def test_the_budget_is_exact_with_drafts_and_preemption(checkpoint, monkeypatch, markers, dtype, steps_in_flight):
    chats = [[user("What? " * index)] for index in range(len(BUDGETS))]
    with LLM(checkpoint(markers), dtype=dtype, speculation=False, max_num_seqs=1, max_model_len=256) as llm:
        tokenizer = llm._frontend.builder.tokenizer
        never = {id_: -100 for name, id_ in tokenizer.added_tokens.items()} | {tokenizer.encode("<")[0]: -100}
        free = SamplingParams(n=2, seed=3, max_tokens=45, logprobs=0, logit_bias=never)
        settings = [
            replace(free, thinking_token_budget=budget, structured_outputs=DIGITS if index % 2 else None)
            for index, budget in enumerate(BUDGETS)
        ]
        unlimited, alone = llm.chat(chats, free), llm.chat(chats, settings)
    for params, output, unsteered in zip(settings, alone, unlimited, strict=True):
        budget = params.thinking_token_budget
        for choice, other in zip(output.outputs, unsteered.outputs, strict=True):
            assert (other.text, other.finish_reason, other.reasoning_tokens) == ("", "length", 45)
            assert choice.token_ids[:budget] == other.token_ids[:budget] and choice.reasoning_tokens == budget
            assert b"".join(map(tokenizer.token_bytes, choice.token_ids[budget:])).startswith(b"</think>")
            assert choice.text.replace("-", "").isdigit() if params.structured_outputs else choice.text

    monkeypatch.setattr(LocalExecutor, "max_in_flight", steps_in_flight)
    with LLM(checkpoint(markers), dtype=dtype, **TIGHT) as llm:
        # Drafts that follow the steered reply, and drafts that run on past its budget.
        for predicted in (alone, unlimited):
            outputs = llm.chat(chats, predicting(settings, predicted))
            for output, expected in zip(outputs, alone, strict=True):
                for choice, other in zip(output.outputs, expected.outputs, strict=True):
                    assert (choice.token_ids, choice.logprobs) == (other.token_ids, other.logprobs)
        assert_some_accepted_and_some_rejected(llm)
        assert engine_of(llm).scheduler.preemptions > 0


@pytest.mark.parametrize("template", [THINKS, MAY_THINK], ids=["by the prompt", "by the model"])
@pytest.mark.parametrize(("choice", "reason"), [("required", "tool_calls"), (TOOLS[1], "stop")])
def test_a_forced_call_follows_the_thinking(llm, template, choice, reason):
    # The model would rather end than think, and rather think than call.
    bias = {token(llm, "<|im_end|>"): 100, token(llm, "<think>"): 50, token(llm, "</think>"): -100}
    params = SamplingParams(n=2, seed=1, max_tokens=150, thinking_token_budget=5, logit_bias=bias)
    [output] = llm.chat([user("Hi")], params, tools=TOOLS, tool_choice=choice, chat_template=template)
    for reply in output.outputs:
        [call] = reply.tool_calls
        assert (reply.reasoning_tokens, reply.text, reply.finish_reason) == (5, "", reason)
        assert json.loads(call.arguments).keys() == {"on"} and (call.name == "g" or choice == "required")


@pytest.mark.parametrize(("version", "options"), [("v13", {}), ("v15", {"reasoning_effort": "high"})])
def test_mistrals_control_tokens_hold_the_thinking(tmp_path, version, options):
    save_text_model(tmp_path, "mistral", vocab_size=20_000)
    save_tokenizer(tmp_path, f"tekken-{version}")
    if version == "v13":
        (tmp_path / "SYSTEM_PROMPT.txt").write_text("Use [THINK]a draft[/THINK].")
    with LLM(tmp_path, tokenizer_mode="mistral", max_model_len=512) as llm:
        opener, closer, calls = (token(llm, name) for name in ("[THINK]", "[/THINK]", "[TOOL_CALLS]"))

        def reply(bias, constraint=None, **tools):
            params = SamplingParams(seed=1, max_tokens=150, thinking_token_budget=4, structured_outputs=constraint)
            params = replace(params, logit_bias={opener: 50} | bias)
            return llm.chat([user("Hi")], params, **options, **tools)[0].outputs[0]

        for choice in (reply({}, DIGITS), named := reply({}, tools=TOOLS, tool_choice=TOOLS[1])):
            assert (choice.token_ids[:6], choice.reasoning_tokens) == ([opener] * 5 + [closer], 4)
            assert (choice.finish_reason, len(choice.text)) == ("stop", 0 if choice is named else 7)
        assert named.tool_calls[0].name == "g"
        # A call needs no closer before it. The penalty soon makes it likelier than one more opener.
        params = SamplingParams(seed=1, max_tokens=150, logit_bias={opener: 100, calls: 90}, frequency_penalty=2)
        called = llm.chat([user("Hi")], params, tools=TOOLS, parallel_tool_calls=False, **options)[0].outputs[0]
        assert called.token_ids[0] == opener and closer not in called.token_ids
        assert (len(called.tool_calls), called.text, called.finish_reason) == (1, "", "tool_calls")


def test_a_model_that_may_think_may_also_answer_at_once(llm):
    params = SamplingParams(seed=1, structured_outputs=DIGITS, logit_bias={token(llm, "<think>"): -100})
    [reply] = llm.chat([user("Hi")], params, chat_template=MAY_THINK)[0].outputs
    assert (reply.reasoning, len(reply.text), reply.finish_reason) == ("", 7, "stop")


def test_a_model_that_does_not_think_is_neither_split_nor_steered(llm):
    def reply(params, **options):
        [output] = llm.chat([user("Hi")], params, chat_template=INSTRUCT, **options)
        return output, output.outputs[0]

    eager = SamplingParams(seed=1, max_tokens=9, logit_bias={token(llm, "<think>"): 100}, logprobs=0)
    limited = replace(eager, thinking_token_budget=1)
    assert (reply(limited)[1].text, reply(limited)[1].reasoning_tokens) == ("<think>" * 9, 0)
    # A raw prompt has never been split.
    output, constrained = reply(replace(limited, structured_outputs=DIGITS))
    [raw] = llm.generate({"prompt_token_ids": output.prompt_token_ids}, replace(eager, structured_outputs=DIGITS))
    assert (constrained.token_ids, constrained.text) == (raw.outputs[0].token_ids, raw.outputs[0].text)
    output, called = reply(limited, tools=TOOLS, tool_choice=TOOLS[1])
    assert output.prompt.endswith('{"name": "g", "arguments":') and called.tool_calls[0].name == "g"
