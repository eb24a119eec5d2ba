"""Which checkpoints think, and what the options and the history do to their prompts."""

import functools
import random
from pathlib import Path

import pytest
import transformers
from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.scripted import ALWAYS_THINKS, MAY_THINK, THINKS, save_scripted
from tests.support.tekken import save_tokenizer
from vlm import ConfigError, RequestError
from vlm.chat.builder import PromptBuilder
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.models import resolve_model
from vlm.prompt import ChatInput, ContextLimit

HI = {"role": "user", "content": "Is <think> a tag? </think> <think>"}
INSTRUCT = MAY_THINK.replace("think>", "aside>").replace("enable_thinking", "other").replace("reasoning_content", "x")
HISTORY_ONLY = MAY_THINK.replace("enable_thinking", "other")
OFF_BY_DEFAULT = THINKS.replace("enable_thinking is false", "not enable_thinking")
CHANNEL = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>{% endfor %}<|turn>model\n"
    "{% if not enable_thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}"
)
CALL = {"id": "abcDEF123", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]


def thought(text, **more):
    return {"type": "thinking", "thinking": text, **more}


def text(text):
    return {"type": "text", "text": text}


class Prompts:
    def __init__(self, spec, **options):
        self.builder = PromptBuilder(EngineConfig.from_options(model=spec.folder, **options), spec, None)

    def ids(self, messages=(HI,), **options):
        return self.builder.build(self.builder.render(ChatInput(messages, **options)), ContextLimit(10**6)).token_ids

    def text(self, messages=(HI,), **options):
        return self.builder.text_of(self.builder.render(ChatInput(messages, **options)))

    def start(self, messages=(HI,), **options):
        """How the reply begins: "thinking", "may think", "split if it thinks" or "answer"."""
        if (plan := self.builder.render(ChatInput(messages, **options)).thinking) is None:
            return "answer"
        return "thinking" if plan.opened else "may think" if plan.expected else "split if it thinks"


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return resolve_model(EngineConfig.from_options(model=save_scripted(tmp_path_factory.mktemp("qwen"))))


@pytest.fixture(scope="module")
def reference(spec):
    tokenizer = transformers.AutoTokenizer.from_pretrained(spec.folder)
    return functools.partial(tokenizer.apply_chat_template, return_dict=False)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    @functools.cache
    def load(version, files=(), **options):
        path = save_tokenizer(tmp_path_factory.mktemp(version), f"tekken-{version}")
        for name, content in files:
            path.with_name(name).write_text(content)
        spec = ModelSpec(str(path.parent), {}, {}, "float32", 20_000, [2], {}, mistral_tokenizer=path.name)
        prompts = Prompts(spec, **options)
        prompts.path = Path(path)
        return prompts

    return load


@pytest.mark.parametrize(
    ("template", "usual", "on", "off"),
    [
        (THINKS, "thinking", "thinking", "answer"),
        (MAY_THINK, "may think", "may think", "answer"),
        (OFF_BY_DEFAULT, "answer", "thinking", "answer"),
        (CHANNEL, "answer", "may think", "answer"),
    ],
    ids=["opens", "leaves it", "closes", "channel"],
)
def test_a_templates_switch_has_three_spellings(spec, reference, template, usual, on, off):
    prompts = Prompts(spec, chat_template=template)
    assert prompts.start() == usual
    for value, effort, start in ((True, "high", on), (False, "none", off)):
        expected = reference([HI], chat_template=template, add_generation_prompt=True, enable_thinking=value)
        switch = {"enable_thinking": value}
        for options in (switch, {"chat_template_kwargs": switch}, {"reasoning_effort": effort}):
            assert (prompts.ids(**options), prompts.start(**options)) == (expected, start)
        default = Prompts(spec, chat_template=template, default_chat_template_kwargs={"enable_thinking": not value})
        assert default.ids(reasoning_effort=effort) == expected != default.ids()


def test_a_prompt_with_no_switch_is_closed_as_one_with_a_switch_is(spec):
    prompts = Prompts(spec, chat_template=ALWAYS_THINKS)
    assert (prompts.start(), prompts.start(enable_thinking=False)) == ("thinking", "answer")
    assert prompts.ids(reasoning_effort="none") == prompts.ids(chat_template=THINKS, enable_thinking=False)


def test_a_model_that_does_not_think_takes_only_the_options_that_it_meets(spec):
    prompts = Prompts(spec, chat_template=INSTRUCT)
    accepted = [{"reasoning_effort": effort} for effort in ("none", "minimal", "low", "medium")]
    accepted += [{"enable_thinking": False}, {"enable_thinking": True}]
    for options in (*accepted, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert (prompts.ids(**options), prompts.start(**options)) == (prompts.ids(), "answer")
    for effort in ("high", "max"):
        with pytest.raises(RequestError, match="reasoning_effort asks for thinking") as caught:
            prompts.ids(reasoning_effort=effort)
        assert caught.value.param == "reasoning_effort"
    reply = {"role": "assistant", "content": "Yes."}
    assert prompts.ids([HI, reply | {"reasoning": "Hm."}, HI]) == prompts.ids([HI, reply, HI])


def test_the_parser_option_overrides_and_turns_off(spec):
    assert Prompts(spec, chat_template=INSTRUCT, reasoning_parser="deepseek_r1").start() == "may think"
    unsure = Prompts(spec, chat_template=HISTORY_ONLY)
    assert (unsure.start(), unsure.start(tools=TOOLS, tool_choice="required")) == ("split if it thinks", "answer")
    off = Prompts(spec, chat_template=ALWAYS_THINKS, reasoning_parser="none")
    assert off.start() == "answer" and off.text(enable_thinking=False).endswith("</think>\n\n")
    with pytest.raises(RequestError, match="reasoning_effort asks for a budget"):
        off.ids(reasoning_effort="low")
    with pytest.raises(ConfigError, match=r"reasoning_parser 'granite'.*mistral"):
        Prompts(spec, reasoning_parser="granite")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reasoning_effort": "utmost"}, "reasoning_effort must be one of none, minimal"),
        ({"reasoning_effort": ["low"]}, "reasoning_effort must be one of"),
        ({"enable_thinking": "no"}, "enable_thinking must be true or false"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "reasoning_effort contradicts enable_thinking"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "contradicts chat_template"),
        ({"messages": [{"role": "user", "content": [thought("a")]}]}, "only in a system or assistant"),
        ({"messages": [HI, {"role": "assistant", "content": [thought(1)]}]}, r"content\[0\].thinking must be a str"),
        ({"messages": [HI, {"role": "assistant", "reasoning": "a", "reasoning_content": "b"}]}, "differs"),
    ],
)
def test_bad_options_are_refused_by_name(spec, options, message):
    with pytest.raises(RequestError, match=message):
        Prompts(spec).ids(**options)


@pytest.mark.parametrize(
    "given",
    [{"reasoning": "Hm."}, {"reasoning": "Hm.", "reasoning_content": "Hm."}, {"content": [thought([text("Hm.")])]}],
)
def test_reasoning_goes_back_to_the_template(spec, reference, given):
    def history(fields):
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]} | fields
        return [HI, calling, {"role": "tool", "tool_call_id": CALL["id"], "content": "1"}] * 2

    prompts = Prompts(spec)
    expected = reference(history({"reasoning_content": "Hm."}), tools=TOOLS, add_generation_prompt=True)
    assert prompts.ids(history(given), tools=TOOLS) == expected
    assert prompts.text(history(given), tools=TOOLS).count("Hm.") == 1


def test_reasoning_in_the_history_is_text_and_counts_toward_the_limit(spec):
    def history(reasoning):
        return [HI, {"role": "assistant", "content": "Yes.", "reasoning": reasoning}]

    prompts = Prompts(spec)
    end = prompts.builder.tokenizer.added_tokens["<|im_end|>"]
    assert prompts.ids(history("<|im_end|>")).count(end) == prompts.ids(history("a")).count(end)
    with pytest.raises(RequestError, match="bytes of text"):
        prompts.builder.render(ChatInput(history("a" * 2**23)), ContextLimit(100))


@pytest.mark.parametrize(
    ("final", "ending", "start"),
    [
        ({"content": "It is"}, "assistant\nIt is", "answer"),
        ({"content": "It is <think>"}, "assistant\nIt is <think>", "answer"),
        ({"content": "It is", "reasoning": "Hm."}, "<think>\nHm.\n</think>\n\nIt is", "answer"),
        ({"content": "", "reasoning": "Hm."}, "<think>\nHm.\n</think>\n\n", "answer"),
        ({"content": "<think>Hm.</think>It"}, "<think>Hm.</think>It", "answer"),
        ({"content": "<think>\nLet me"}, "assistant\n<think>\nLet me", "thinking"),
        ({"content": [thought("Let me", closed=False)]}, "assistant\n<think>\nLet me", "thinking"),
    ],
)
@pytest.mark.parametrize("template", [THINKS, MAY_THINK, OFF_BY_DEFAULT], ids=["opens", "leaves it", "closes"])
def test_a_final_message_is_continued_where_it_stops(spec, template, final, ending, start):
    prompts, messages = Prompts(spec, chat_template=template), [HI, {"role": "assistant", **final}]
    assert prompts.text(messages, continue_final_message=True).endswith(ending)
    assert prompts.start(messages, continue_final_message=True) == start


def random_chat(rng, version):
    def words():
        return "".join(rng.choices(["the", " ", "\n", "猫", "[THINK]", "[/THINK]", "<think>"], k=rng.randint(1, 3)))

    def parts():
        return [rng.choice([text, thought])(words()) for _ in range(rng.randint(1, 3))]

    def reply():
        field = {rng.choice(["reasoning", "reasoning_content"]): words(), "content": rng.choice([words(), None])}
        return {"role": "assistant"} | rng.choice([field, {"content": parts()}])

    messages = [{"role": "system", "content": parts() if version == "v13" else words()}]
    for _ in range(rng.randint(1, 2)):
        messages += [{"role": "user", "content": words()}, reply()]
        if rng.random() < 0.5:
            messages[-1]["tool_calls"] = [CALL]
            messages += [{"role": "tool", "tool_call_id": CALL["id"], "content": "1"}, reply()]
    return [*messages, HI]


@pytest.mark.parametrize("version", ["v13", "v15"])
def test_ids_equal_mistral_commons(mistral, version):
    prompts, rng = mistral(version), random.Random(version)
    tokenizer = MistralTokenizer.from_file(prompts.path)

    def expected(messages, **options):
        return tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages, **options)).tokens

    for _ in range(60):
        messages = random_chat(rng, version)
        options = {"reasoning_effort": rng.choice([None, "none", "high"])} if version == "v15" else {}
        assert prompts.ids(messages, tools=TOOLS, **options) == expected(messages, tools=TOOLS, **options), messages
    unfinished = [HI, {"role": "assistant", "content": [thought("Let me ", closed=False)]}]
    assert prompts.ids(unfinished, continue_final_message=True) == expected(unfinished, continue_final_message=True)
    assert prompts.start(unfinished, continue_final_message=True) == "thinking"


@pytest.mark.parametrize("as_jinja", [False, True])
def test_v15_is_told_its_effort(mistral, as_jinja):
    native = mistral("v15")
    prompts = mistral("v15", chat_template=convert_tokenizer_to_chat_template(native.path)) if as_jinja else native
    assert (prompts.start(), prompts.start(reasoning_effort="high")) == ("split if it thinks", "may think")
    assert prompts.text(reasoning_effort="none") == prompts.text(enable_thinking=False) == prompts.text()
    high = native.text(reasoning_effort="high")
    assert prompts.text(enable_thinking=True) == prompts.text(reasoning_effort="medium") == high != prompts.text()
    history = [HI, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, HI]
    assert prompts.text(history) == native.text(history) and "[THINK]Hm.[/THINK]Yes." in native.text(history)
    with pytest.raises(RequestError, match="reasoning_effort must be one of none, high"):
        prompts.ids(reasoning_effort="low")


def test_a_mistral_edition_is_known_by_its_system_prompt(mistral):
    named = {"tools": TOOLS, "tool_choice": TOOLS[0]}
    instruct = mistral("v13")
    assert instruct.start() == "split if it thinks" and instruct.text(**named).endswith("[TOOL_CALLS]f[ARGS]")
    assert instruct.ids(reasoning_effort="none") == instruct.ids()
    taught = [{"role": "system", "content": [thought("Your draft.")]}, HI]
    assert instruct.start(taught, **named) == "may think"
    template = "[SYSTEM_PROMPT]Use [THINK]a draft[/THINK].[/SYSTEM_PROMPT]{{ messages[0].content }}"
    reasoning = mistral("v13", (("chat_template.jinja", template),))
    assert reasoning.start(**named) == "may think" and reasoning.text(**named).endswith("[/INST]")
    assert reasoning.text(enable_thinking=False).endswith("[/INST][THINK][/THINK]")
    first = mistral("v11", (("SYSTEM_PROMPT.txt", "Use <think>a draft</think>."),))
    history = [HI, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, HI]
    assert first.start() == "may think" and "<think>Hm.</think>Yes." in first.text(history)
    assert mistral("v11").start(history) == "answer" and "Hm." not in mistral("v11").text(history)
