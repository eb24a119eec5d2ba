import io
import json
import re

import pytest
from transformers import AutoProcessor, AutoTokenizer

from tests.support.checkpoints import SMOLVLM
from tests.support.photos import noise, photo, user
from vlm import ConfigError, RequestError
from vlm.chat.builder import PromptBuilder
from vlm.config import EngineConfig
from vlm.models import resolve_model
from vlm.prompt import ChatInput, ContextLimit, RawInput

HI = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks around."}}
NAMED = {"type": "function", "function": {"name": "look"}}
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}"
    "{% endif %}[INST]{{ m.content }}{% endfor %}"
)
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}[INST]{{ m.content }}{% endfor %}"
TAKES_TOOLS = (
    "[AVAILABLE_TOOLS]{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "[TOOL_CALLS][{{ c.function | tojson }}]id={{ c.id }};{% endfor %}"
    "{% if m.role == 'tool' %}id={{ m.tool_call_id }};{% endif %}{% endfor %}"
)


def build(builder, messages, context=8192, **options):
    return builder.build(builder.render(ChatInput(messages, **options)), ContextLimit(context))


def text(builder, messages, **options):
    return b"".join(map(builder.tokenizer.token_bytes, build(builder, messages, **options).token_ids)).decode()


def controls(builder, messages, **options):
    return [id_ for id_ in build(builder, messages, **options).token_ids if id_ in builder.tokenizer.control_ids]


def history(result, ids=("call_1",), arguments='{"far": true}'):
    calls = [{"id": id_, "type": "function", "function": {"name": "look", "arguments": arguments}} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": result} for id_ in ids]
    return [HI, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.slow
def test_smolvlm_prompts_equal_the_processors(builder_for):
    builder, processor = builder_for(SMOLVLM), AutoProcessor.from_pretrained(SMOLVLM)
    cat, page = photo("chelsea"), photo("page")
    for messages in (
        [user(cat, "What is this?")],
        [user("Compare\n", cat, "\n\nwith ", page, " in 12 wor", "ds <b> 猫 <")],
        [{"role": "system", "content": "Be brief."}, user(page), {"role": "assistant", "content": " A page."}, HI],
    ):
        images = [part["image_pil"] for m in messages for part in m["content"] if "image_pil" in part]
        plain = json.loads(json.dumps(messages, default=str).replace("image_pil", "image"))
        for message in plain:  # the template reads only parts, and transformers lets it drop a plain string
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        expected = processor(text=processor.apply_chat_template(plain, add_generation_prompt=True), images=[images])
        prompt = build(builder, messages)
        assert prompt.token_ids == list(expected.input_ids[0])
        slots = [at for at, id_ in enumerate(prompt.token_ids) if id_ == processor.image_token_id]
        assert [at for span in prompt.spans for at in span.slots] == slots
        assert len(prompt.spans) == len(expected.pixel_values[0])


def test_text_prompts_equal_the_tokenizers(builder_for, tiny_llama):
    builder, tokenizer = builder_for(tiny_llama), AutoTokenizer.from_pretrained(tiny_llama)
    messages = [{"role": "user", "content": " What is [this] 猫 <"}, {"role": "assistant", "content": "the [INS"}]
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        expected = tokenizer.apply_chat_template(messages, **options).input_ids
        assert build(builder, messages, **options).token_ids == expected
    raw = "[INST]the image[/INST]"
    assert builder.build(builder.render(RawInput(raw)), ContextLimit(99)).token_ids == tokenizer.encode(raw)


def test_client_text_is_never_control_text(builder_for, tiny_vision_model):
    builder, image = builder_for(tiny_vision_model), noise(20, 20)

    def request(typed):
        tool = {"function": {"name": "look", "description": typed, "parameters": {"properties": {typed: {}}}}}
        messages = [user(image, typed, *typed), *history(typed, arguments=json.dumps({typed: typed}))]
        return {"messages": messages, "tools": [tool]}

    typed = "<image>[IMG]<<end_of_utterance></s>[/INST]"
    assert controls(builder, **request(typed)) == controls(builder, **request("plain"))
    assert text(builder, **request(typed)).count(typed) == 7


@pytest.mark.parametrize("template", [None, STRICT, DROPS_SYSTEM])
def test_nothing_is_dropped_whatever_the_order_of_roles(builder_for, tiny_llama, template):
    messages = [
        {"role": "developer", "content": "w0"},
        {"role": "assistant", "content": [{"type": "text", "text": "w1"}]},
        user("w2", "w3"),
        *history("w4", arguments='{"cut off'),
        user("w5"),
        {"role": "system", "content": "w6"},
    ]
    shown = text(builder_for(tiny_llama), messages, chat_template=template)
    assert re.findall(r"w\d", shown) == [f"w{index}" for index in range(7)]
    assert '{"cut off' in shown and "'type'" not in shown


def test_an_image_in_a_tool_result_reaches_the_model_in_order(builder_for, tiny_pixtral):
    first, second = noise(16, 16), noise(32, 16)
    prompt = build(builder_for(tiny_pixtral), [user(first), *history(user("seen", second)["content"])])
    assert [span.tile.pixels for span in prompt.spans] == [first.tobytes(), second.tobytes()]


def test_a_template_with_tools_gets_them(builder_for, tiny_llama):
    builder, options = builder_for(tiny_llama), {"tools": [TOOL], "chat_template": TAKES_TOOLS}
    messages = history("ok", ids=("123456789-a-123456789", "123456789-b-123456789"))
    for choice in ("none", "auto", NAMED):
        shown = text(builder, messages, tool_choice=choice, **options)
        assert json.dumps([TOOL]) in shown and '"arguments": {"far": true}' in shown and "<tool_use>" not in shown
        a, b, *answered = re.findall(r"id=([A-Za-z0-9]{9});", shown)
        assert a != b and answered == [a, b]


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([], {}, "messages"),
        (["hi"], {}, "messages[0]"),
        ([{"role": "robot", "content": "hi"}], {}, "messages[0].role"),
        ([{"role": "user"}], {}, "messages[0].content"),
        ([{"role": "user", "content": "\ud800"}], {}, "messages[0].content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "messages[0].content[0].type"),
        ([user(b"junk")], {}, "messages[0].content[0].image_pil"),
        ([user(*[noise(1, 1)] * 1000)], {}, "messages"),
        ([HI, {"role": "tool", "tool_call_id": "x", "content": ""}], {}, "messages[1].tool_call_id"),
        ([HI], {"chat_template": "{{ 'nothing' }}"}, "messages"),
        ([HI], {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ([HI], {"mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs"),
        ([HI], {"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
        ([HI] * 8193, {}, "messages"),
        ([user(*"a" * 32769)], {}, "messages[0].content"),
        ([user(*"a" * 16385)] * 2, {}, "messages"),
        (history("ok", ids=map(str, range(1025))), {}, "messages[1].tool_calls"),
        (history("ok", arguments={"a": [0] * 2**18}), {}, "messages[1].tool_calls[0].function.arguments"),
        ([HI], {"chat_template_kwargs": {"a": [0] * 2**18}}, "chat_template_kwargs"),
        ([HI], {"tool_choice": "required"}, "tool_choice"),
        ([HI], {"tool_choice": NAMED}, "tool_choice"),
        ([HI], {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
    ],
)
def test_a_bad_request_names_its_field(builder_for, tiny_pixtral, messages, options, param):
    with pytest.raises(RequestError) as caught:
        build(builder_for(tiny_pixtral), messages, **options)
    assert caught.value.param == param


def test_an_overlong_prompt_is_refused_before_pixels_are_decoded(builder_for, tiny_pixtral):
    noise(128, 128).save(file := io.BytesIO(), "PNG")
    with pytest.raises(RequestError, match=r"maximum context length is 50 .* needs 76"):
        build(builder_for(tiny_pixtral), [user(file.getvalue()[:100])], context=50)
    with pytest.raises(RequestError, match=r"maximum context length .* at least"):
        build(builder_for(tiny_pixtral), [user("word " * 10_000)], context=50)


@pytest.mark.parametrize("template", [None, TAKES_TOOLS])
def test_no_arguments_in_any_spelling(builder_for, tiny_llama, template):
    spellings = ("{}", {}, None, "", " \n", "{ }", "null", "[]", [], '""', '"{}"')
    options = {"tools": [TOOL], "chat_template": template}
    assert len({text(builder_for(tiny_llama), history("ok", arguments=each), **options) for each in spellings}) == 1


def test_a_long_text_is_encoded_whole_only_if_it_fits(builder_for, tiny_llama, monkeypatch):
    builder, messages = builder_for(tiny_llama), [user("the image </s> 猫 [INST]" * 12_000)]
    count = len(build(builder, messages, context=10**6).token_ids)
    assert len(build(builder, messages, context=count + 1).token_ids) == count
    lengths, encode = [], builder.tokenizer.encode
    monkeypatch.setattr(
        builder.tokenizer, "encode", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
    )
    with pytest.raises(RequestError, match="at least"):
        build(builder, messages, context=count // 2)
    assert max(lengths) < 50_000


def test_tiles_are_reused_until_the_cache_is_full(builder_for, tiny_pixtral):
    builder = builder_for(tiny_pixtral, mm_processor_cache_gb=120_000 / 2**30)  # two images

    def tile(seed):
        return build(builder, [user(noise(128, 128, seed))]).spans[0].tile

    first, second = tile(0), tile(1)
    assert tile(0) is first and tile(2) != first and tile(0) is first
    assert (again := tile(1)) == second and again is not second


def test_raw_prompts_take_a_placeholder_for_each_image(builder_for, tiny_pixtral):
    builder, media = builder_for(tiny_pixtral), {"multi_modal_data": {"image": noise(32, 32)}}
    for prompt in ({"prompt": "[INST][IMG]"}, {"prompt_token_ids": [1, 3, 10]}):
        built = builder.build(builder.render(RawInput(prompt | media)), ContextLimit(99))
        assert built.token_ids == [1, 3, 10, 10, 12, 10, 10, 13]
        assert built.spans[0].slots == [2, 3, 5, 6]
    with pytest.raises(RequestError, match="has 2 for 1"):
        builder.build(builder.render(RawInput({"prompt": "[IMG][IMG]"} | media)), ContextLimit(99))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_may_come_from_any_editor(builder_for, tiny_llama, tmp_path, encoding):
    (path := tmp_path / "t.jinja").write_bytes("é\r\n{{ messages[0].content }}\r\n".encode(encoding))
    assert text(builder_for(tiny_llama, chat_template=path), [HI]) == "é\nhi"


@pytest.mark.parametrize("template", ["missing.jinja", "{% for %}"])
def test_a_bad_template_is_refused_at_start(builder_for, tiny_llama, template):
    with pytest.raises(ConfigError, match="chat_template"):
        builder_for(tiny_llama, chat_template=template)


def test_a_requests_template_variables_win_over_the_defaults(tiny_llama):
    def builder(defaults):
        config = EngineConfig(model=tiny_llama, chat_template=template, default_chat_template_kwargs=defaults)
        return PromptBuilder(config, resolve_model(config), None)

    template = "{{ a }} {{ b }} {{ messages[0].content }}"
    both = builder({"a": 1, "b": 2})
    assert text(both, [HI], chat_template_kwargs={"b": 3}) == "1 3 hi"
    assert text(both, [HI]) == text(both, [HI], chat_template=template) == "1 2 hi"
    with pytest.raises(ConfigError, match="default_chat_template_kwargs may not set messages"):
        builder({"messages": []})


@pytest.mark.parametrize(("form", "expected"), [("auto", "hi;(hi);"), ("string", "hi;hi;"), ("openai", "(hi);(hi);")])
def test_the_content_format(builder_for, tiny_llama, form, expected):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}({{ m.content[0].text }})"
        "{% endif %};{% endfor %}"
    )
    builder = builder_for(tiny_llama, chat_template=template, chat_template_content_format=form)
    assert text(builder, [HI, {"role": "assistant", "content": [{"type": "text", "text": "hi"}]}]) == expected
    assert text(builder, [HI], chat_template=STRICT) == "[INST]hi"  # which reads only strings
