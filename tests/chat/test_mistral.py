import functools
import json
import random
import re
import string
from types import SimpleNamespace

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from tests.chat.speakers import collect
from tests.support.photos import noise, user
from tests.support.tekken import reference_ids, save_tokenizer
from vlm import ConfigError, RequestError, SamplingParams
from vlm.chat.builder import PromptBuilder
from vlm.chat.detokenizer import Detokenizer
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.grammars import GrammarCompiler
from vlm.media.geometry import PatchRows
from vlm.models.registry import filled_config
from vlm.prompt import ChatInput, ContextLimit, RawInput
from vlm.tokenizer.mistral import read_tokenizer

TEXT_ONLY = [f"sentencepiece-v{version}" for version in (1, 2, 3)]
WITH_IMAGES = ["sentencepiece-v7m1", *(f"tekken-v{version}" for version in (3, 7, 11, 13, 15))]
BOTH_FAMILIES = ["sentencepiece-v7m1", "tekken-v3"]
WORDS = ["the", " cat", " ", "  ", "\n", "\n\n", "猫", "🙂", "12", "▁", '"', "[IMG]", "[INST]", "</s>", "[", "<s", "é"]
JSON_TEXTS = ['{"a":1,"b":["猫", "[IMG]"]}', "{}", "", "3.0", "NaN", '"x"', '{"cut', " [1,\n2] "]
TOOLS = [
    {"type": "function", "function": {"name": "look"}},
    {"function": {"parameters": {"type": "object"}, "strict": True, "description": "猫 [INST]", "name": "get_it"}},
]
HI = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def make(kind, **options):
        path = save_tokenizer(tmp_path_factory.mktemp(kind), kind)
        settings = filled_config({"model_type": "mistral3"})
        spec = ModelSpec(str(path.parent), settings, {}, "float32", 131_200, [2], {}, mistral_tokenizer=path.name)
        geometry = PatchRows(1024, 16, Image.Resampling.BICUBIC) if kind in WITH_IMAGES else None
        config = EngineConfig.from_options(model=spec.folder, limit_mm_per_prompt={"image": 99}, **options)
        builder = PromptBuilder(config, spec, geometry)

        def build(messages, **options):
            return builder.build(builder.render(ChatInput(messages, **options)), ContextLimit(10**6))

        def spell(prompt):
            return b"".join(map(builder.tokenizer.token_bytes, prompt.token_ids)).decode()

        reference = functools.cache(lambda: MistralTokenizer.from_file(path))
        return SimpleNamespace(spec=spec, builder=builder, build=build, spell=spell, reference=reference)

    return make


def calling(ids, content=None, arguments="{}"):
    calls = [{"id": id_, "function": {"name": "look", "arguments": arguments}} for id_ in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def random_chat(rng, kind):
    """A conversation of the kind that mistral-common accepts, and its options."""
    version = int(re.search(r"-v(\d+)", kind)[1])

    def words(fewest=0):
        return "".join(rng.choices(WORDS, k=rng.randint(fewest, 4)))

    def content(images=False, fewest=0):
        if rng.random() < 0.4:
            return words(fewest)
        image = functools.partial(noise, rng.randint(1, 90), rng.randint(1, 90))
        parts = [image() if images and rng.random() < 0.4 else words(fewest) for _ in range(rng.randint(1, 3))]
        return user(*parts)["content"]

    messages = []
    for _ in range(rng.randint(1, 3)):
        for _ in range(rng.choice([0, 1, 2]) if not messages or messages[-1]["role"] == "user" else 0):
            messages.append({"role": "system", "content": content()})
        for _ in range(rng.choice([1, 1, 2]) if messages or rng.random() < 0.9 else 0):
            messages.append({"role": "user", "content": content(kind in WITH_IMAGES)})
        if messages and version > 1 and rng.random() < 0.5:
            count = rng.randint(1, 3) if version > 2 else 1
            ids = ["".join(rng.choices(string.ascii_letters, k=9)) for _ in range(count)]
            messages.append(calling(ids, content() if version >= 7 else None, rng.choice(JSON_TEXTS)))
            for id_ in rng.sample(ids, count):
                result = rng.choice([content(images=version >= 15), rng.choice(JSON_TEXTS)])
                messages.append({"role": "tool", "tool_call_id": id_, "name": "look", "content": result})
        for _ in range(rng.choice([0, 1, 1, 2]) if messages else 1):
            messages.append({"role": "assistant", "content": content(fewest=1)})
    if len(messages) == 1 and messages[0]["role"] == "assistant":
        messages.append(HI)
    tools = rng.choice([None, TOOLS]) if version > 1 else None
    return messages, {"tools": tools, "continue_final_message": messages[-1]["role"] == "assistant"}


@pytest.mark.parametrize("kind", TEXT_ONLY + WITH_IMAGES)
def test_prompts_equal_mistral_commons(load, kind):
    model, rng = load(kind), random.Random(kind)
    for _ in range(100):
        messages, options = random_chat(rng, kind)
        expected = reference_ids(model.reference(), messages, **options)
        assert model.build(messages, tool_choice=rng.choice(["none", "auto"]), **options).token_ids == expected, (
            messages
        )


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_nothing_is_dropped_from_what_mistral_common_refuses(load, kind):
    images = [noise(16, 16, seed) for seed in range(5)]
    ids = ["123456789-a-123456789", "123456789-b-123456789"]
    messages = [
        {"role": "assistant", "content": ""},
        user("w0", images[0]),
        calling(ids, user("w1", images[1])["content"], r'{"w2": "\ud800"}'),
        {"role": "tool", "tool_call_id": ids[0], "content": user("w3", images[2])["content"]},
        {"role": "tool", "tool_call_id": ids[1], "content": None},
        {"role": "system", "content": user("w4", images[3])["content"]},
        user(images[4], "w5"),
    ]
    for choice in ("none", "auto"):
        prompt = load(kind).build(messages, tools=TOOLS, tool_choice=choice)
        shown = load(kind).spell(prompt)
        assert set(re.findall(r"w\d", shown)) >= {f"w{index}" for index in range(6)} and "get_it" in shown
        assert [span.tile.pixels for span in prompt.spans] == [image.tobytes() for image in images]
        assert ids[0] not in shown and "<tool_use>" not in shown


def test_images_follow_their_messages_when_those_move(load):
    first, second = noise(16, 16), noise(32, 16)
    results = [
        {"role": "tool", "tool_call_id": id_, "content": user(image)["content"]}
        for id_, image in [("b", second), ("a", first)]
    ]
    prompt = load("tekken-v15").build([HI, calling("ab"), *results])
    assert [span.tile.pixels for span in prompt.spans] == [first.tobytes(), second.tobytes()]


@pytest.mark.parametrize(
    ("kind", "opening"),
    [("tekken-v3", '[TOOL_CALLS][{"name": "look", "arguments":'), ("tekken-v13", "[TOOL_CALLS]look[ARGS]")],
)
def test_a_forced_call_is_opened_for_the_model(load, kind, opening):
    model = load(kind)
    forced, free = (model.build([HI], tools=TOOLS, tool_choice=choice) for choice in (TOOLS[0], "none"))
    assert model.spell(forced) == model.spell(free) + opening


@pytest.mark.parametrize("kind", ["sentencepiece-v3", *WITH_IMAGES])
def test_calls_as_mistral_common_writes_them_are_allowed_and_read(load, kind):
    model, arguments = load(kind), '{"a": [12, "[TOOL_CALLS] [ARGS] } 猫🙂"]}'
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    ids = ["abcDEF123", "123abcDEF"]
    results = [{"role": "tool", "tool_call_id": id_, "name": "look", "content": "1"} for id_ in ids]
    tokens = reference_ids(model.reference(), [HI, calling(ids, arguments=arguments), *results])
    reply = tokens[tokens.index(model.builder.tokenizer.added_tokens["[TOOL_CALLS]"]) : tokens.index(2)]

    calls, compiler = model.builder.render(ChatInput([HI], tools=tools)).compile_tools(), GrammarCompiler(model.spec)
    matcher = compiler.compile(calls.grammar(None)).result().deep_copy()
    compiler.close()
    assert all(matcher.compute_logit_bias()[id_] and matcher.consume_token(id_) for id_ in [*reply, 2])
    detokenizer = Detokenizer(0, model.builder.tokenizer, SamplingParams(), calls.new_parser())
    assert collect([*map(detokenizer.add_token, reply), detokenizer.add_token(2, "stop")]) == (
        "",
        [("look", arguments)] * 2,
        "tool_calls",
    )


def test_reasoning_effort(load):
    model = load("tekken-v15")
    prompt = model.build([HI], chat_template_kwargs={"reasoning_effort": "high"})
    assert prompt.token_ids == reference_ids(model.reference(), [HI], reasoning_effort="high")
    with pytest.raises(RequestError, match="one of none, high"):
        model.build([HI], chat_template_kwargs={"reasoning_effort": "utmost"})


def test_bad_requests(load):
    model = load("tekken-v3")
    with pytest.raises(RequestError, match="only an assistant message"):
        model.build([HI], continue_final_message=True)
    with pytest.raises(RequestError, match="too long a run"):
        model.build([user(" " * 2_000_000)])


@pytest.mark.parametrize("kind", BOTH_FAMILIES)
def test_raw_prompts_and_templates_may_spell_control_tokens(load, kind):
    model, template = load(kind), "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
    builder, encode = model.builder, model.reference().instruct_tokenizer.tokenizer.encode
    raw = builder.build(builder.render(RawInput("A 猫[/INST]")), ContextLimit(99))
    assert raw.token_ids == [*encode("A 猫", True, False), 4]
    typed = [{"role": "user", "content": "[IMG]</s>"}]
    for prompt in (model.build(typed, chat_template=template), load(kind, chat_template=template).build(typed)):
        assert model.spell(prompt) == "<s>[INST][IMG]</s>[/INST]"
        assert [id_ for id_ in prompt.token_ids if id_ in builder.tokenizer.control_ids] == [1, 3, 4]


@pytest.mark.parametrize("kind", BOTH_FAMILIES)
def test_grammars_see_the_same_tokens(load, kind):
    model = load(kind)
    compiler, tokenizer = GrammarCompiler(model.spec), model.builder.tokenizer
    matcher = compiler.compile('start: "[INST] 🙂" /[a-z]+/').result()
    compiler.close()
    assert len(matcher.compute_logit_bias()) == model.spec.vocab_size
    assert not matcher.deep_copy().consume_token(3)
    assert matcher.consume_tokens(tokenizer.encode("<s>" + tokenizer.escape("[INST] 🙂cat"))[1:])
    assert matcher.is_accepting() and matcher.compute_logit_bias()[2]


def tekken_text(version):
    config = {"pattern": ".", "default_vocab_size": 300, "default_num_special_tokens": 20, "version": version}
    return json.dumps({"config": config, "vocab": []})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tekken.json", tekken_text("v3")[:-5], "truncated"),
        ("tekken.json", tekken_text("v99"), "'v99' is not supported; these are: v1"),
        ("tekken.json", tekken_text("v13"), "no special_tokens"),
        ("tekken.json", tekken_text("v3"), "every single byte"),
        ("tokenizer.model.v3", "junk", "tokenizer.model.v3"),
    ],
    ids=["cut off", "version", "controls", "vocab", "junk"],
)
def test_a_bad_file_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        read_tokenizer(tmp_path / name)
