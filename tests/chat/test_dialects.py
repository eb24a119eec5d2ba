import functools
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from llguidance import LLMatcher, LLTokenizer

from tests.chat.speakers import HERMES, NO_TOOLS, SPEAKERS, TOOLS, TRICKY, collect, new_tokenizer
from tests.support.photos import noise, user
from vlm import LLM, ConfigError, RequestError, SamplingParams
from vlm.chat.builder import PromptBuilder
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.grammar.structured import text_rule
from vlm.chat.messages import parse_messages
from vlm.chat.templates.jinja import TemplateRenderer
from vlm.chat.templates.renderer import Chat
from vlm.chat.tools.definitions import parse_offer
from vlm.chat.tools.grammar import tool_grammar
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.worker.sampler import Sampler
from vlm.sampling_params import StructuredOutputsParams
from vlm.tokenizer.hf import HFTokenizer

HI = {"role": "user", "content": "hi"}
CALLS = [("get", TRICKY), ("get_it", '{"n": 12}'), ("get", "{}")]
each_speaker = pytest.mark.parametrize("kind", SPEAKERS)


class Model:
    def __init__(self, kind, template=None, parser_name=None):
        self.speaker = SPEAKERS[kind]
        reference, self.encode = new_tokenizer(self.speaker)
        self.eos = reference.eos_token_id
        self._tokens = LLTokenizer(reference.backend_tokenizer.to_str(), eos_token=self.eos)
        self.tokenizer = HFTokenizer(reference.backend_tokenizer, reference.special_tokens_map, "[IMG]")
        self._renderer = TemplateRenderer(template or self.speaker.template, self.tokenizer, parser_name)

    def render(self, messages=(HI,), choice="auto", parallel=True):
        offer = parse_offer(TOOLS, choice, parallel)
        rendered = self._renderer.render(Chat(parse_messages(messages), offer, {}, True, False))
        return rendered, tool_grammar(offer, rendered.dialect)

    def accepts(self, text, constraint=None, **options):
        grammar = self.render(**options)[1].grammar(constraint and text_rule(constraint))
        matcher = LLMatcher(self._tokens, grammar, log_level=0)
        # The mask can be narrower than the grammar, where it forces one tokenization.
        ids = [*self.encode(text), self.eos]
        return all(matcher.compute_logit_bias()[id_] and matcher.consume_token(id_) for id_ in ids)

    def read(self, text, constraint=None, **options):
        params = SamplingParams(structured_outputs=constraint)
        detokenizer = Detokenizer(0, self.tokenizer, params, self.render(**options)[1].new_parser())
        return collect([*map(detokenizer.add_token, self.encode(text)), detokenizer.add_token(self.eos, "stop")])


model_of = functools.cache(Model)


@each_speaker
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_name_an_offered_tool_and_fit_its_schema(kind, choice):
    model = model_of(kind)
    calls = model.speaker.calls
    assert model.accepts(calls(*CALLS), choice=choice)
    assert model.read(calls(*CALLS), choice=choice) == ("", CALLS, "tool_calls")
    assert model.accepts(calls(CALLS[1]), choice=choice, parallel=False)
    assert not model.accepts(calls(*CALLS), choice=choice, parallel=False)
    for wrong in (("put", "{}"), ("get_i", "{}"), ("get_it", '{"n": "1"}')):
        assert not model.accepts(calls(wrong), choice=choice)
        assert not model.accepts(calls(CALLS[1], wrong), choice=choice)
    for text in ("", '{"nam', "Only <tool [TOOL 猫\n", "So. " + calls(CALLS[1]) * model.speaker.text_first):
        assert model.accepts(text, choice=choice) == (choice == "auto")


@each_speaker
@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (
            {"json_object": True},
            ['{"name": "Ann", "a": "<tool_call><tool_use>"}', '{"name":"get"}', '{"x": 1}', "{}"],
            "Hi",
        ),
        (
            {"regex": "(?s).*!"},
            ['So <tool_call>\n<tool_use>{"name": "get", "arguments": {}}!', "<!", '{"name": 1!'],
            "Hi",
        ),
        ({"choice": ["yes", " no"]}, ["yes", " no"], "maybe"),
    ],
)
def test_with_a_format_the_reply_is_calls_or_follows_it(kind, constraint, good, bad):
    model, constraint = model_of(kind), StructuredOutputsParams(**constraint)
    calls = model.speaker.calls
    for text in good:
        assert model.accepts(text, constraint) and model.read(text, constraint) == (text, [], "stop")
        assert not model.accepts(text, constraint, choice="required")
    assert model.accepts(calls(*CALLS), constraint)
    assert model.read(calls(*CALLS), constraint) == ("", CALLS, "tool_calls")
    assert not model.accepts(bad, constraint) and not model.accepts(calls(("get_it", '{"n": "!"}')), constraint)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("mistral-v13", "[TOOL_CALLS]get[ARGS]{}"),
        ("mistral-v3", '[TOOL_CALLS][{"name": "get", "arguments": {}}]'),
        ("llama", '<|python_tag|>{"name": "get", "parameters": {}}'),
    ],
)
def test_a_spelled_control_token_is_text(kind, text):
    assert model_of(kind).accepts(text) and model_of(kind).read(text) == (text, [], "stop")


@pytest.mark.parametrize(
    ("kind", "thought"), [("hermes-added", "«<think>»Hm«</think>»"), ("mistral-v13", "«[THINK]»Hm«[/THINK]»")]
)
def test_a_model_may_think_first(kind, thought):
    model = model_of(kind)
    assert model.accepts(thought + "Yes") and model.accepts(thought + model.speaker.calls(*CALLS))


@each_speaker
def test_streamed_equals_whole_for_every_split_and_cut(kind):
    model, rng = model_of(kind), random.Random(kind)
    new_parser, added = model.render()[1].new_parser, model.tokenizer.added_tokens

    def read(pieces, split, reason):
        tokens = {}  # a tokenizer made for this split
        ids = []
        for piece in pieces:
            if isinstance(piece, int):
                tokens[piece] = model.tokenizer.token_bytes(piece)
                ids.append(piece)
            while isinstance(piece, bytes) and piece:
                size = split()
                ids.append(1000 + len(ids))
                tokens[ids[-1]], piece = piece[:size], piece[size:]
        tokenizer = SimpleNamespace(
            control_ids=model.tokenizer.control_ids, token_bytes=lambda id_: tokens.get(id_, b"")
        )
        detokenizer = Detokenizer(0, tokenizer, SamplingParams(stop="12"), new_parser())
        return collect([*map(detokenizer.add_token, ids), detokenizer.add_token(model.eos, reason)])

    for _ in range(60):
        text = rng.choice(["", "So <tool [ 猫🙂."]) * model.speaker.text_first
        calls = rng.choices(CALLS, k=rng.randint(1, 3))
        written = re.split("[«»]", text + model.speaker.calls(*calls))
        pieces = [added[piece] if index % 2 else piece.encode() for index, piece in enumerate(written) if piece]
        assert read(pieces, lambda: rng.randint(1, 9), "stop") == (text, calls, "tool_calls")

        *kept, last = pieces[: rng.randint(1, len(pieces))]
        kept.append(last[: rng.randrange(len(last))] if isinstance(last, bytes) else last)
        for reason in ("length", "stop"):
            whole = read(kept, lambda: 10**6, reason)
            assert read(kept, lambda: rng.randint(1, 9), reason) == whole
            if reason == "length" or whole[1] != calls[: len(whole[1])]:
                assert whole[2] == "length"


@each_speaker
def test_an_awkward_history_keeps_its_dialect_and_loses_nothing(kind):
    model, images = model_of(kind), [noise(16, 16, seed) for seed in range(2)]
    ids = ["123456789-a-123456789", "123456789-b-123456789"]
    calls = [
        {"id": ids[0], "function": {"name": "get", "arguments": '{"w2": 1}'}},
        {"id": ids[1], "function": {"name": "get", "arguments": '{"w3'}},
    ]
    messages = [
        user("w0", images[0]),
        {"role": "assistant", "content": "w1", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": user("w4", images[1])["content"]},
        {"role": "tool", "tool_call_id": ids[1], "content": "w5"},
        user("w6"),
        {"role": "system", "content": "w7"},
    ]
    rendered, _ = model.render(messages)
    assert sorted(re.findall(r"w\d", rendered.text)) == [f"w{index}" for index in range(8)]
    assert [image.source for image in rendered.images] == images and rendered.text.count("[IMG]") == 2
    assert rendered.dialect is model.render()[0].dialect
    assert ("<tool_use>" in model.tokenizer.unescape(rendered.text)) == (kind == "generic")


@each_speaker
def test_a_named_call_is_opened_in_the_dialect(kind):
    model = model_of(kind)
    opening = model.render(choice=TOOLS[0])[0].text.removeprefix(model.render()[0].text)
    assert re.sub(r"[«»]|<\|python_tag\|>|\[CALL_ID]»\w+", "", model.speaker.calls(("get", "{}"))).startswith(opening)
    assert "get" in opening and model.read(TRICKY, choice=TOOLS[0]) == ("", [("get", TRICKY)], "stop")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("hermes-added", "hermes"), ("llama", "llama3_json"), ("mistral-v3", "mistral"), ("mistral-v13", "mistral")],
)
def test_the_option_teaches_its_dialect_to_a_template_without_tools(kind, name):
    model = Model(kind, NO_TOOLS, name)
    shown = model.tokenizer.unescape(model.render()[0].text)
    assert "NAME" in shown and "<tool_use>" not in shown
    opener = model.render()[0].dialect.opener.token
    assert (opener in model.tokenizer.encode(model.render()[0].text)) == (kind != "llama")
    assert model.accepts(model.speaker.calls(*CALLS)) and model.read(model.speaker.calls(*CALLS))[1] == CALLS


@pytest.mark.parametrize(
    ("kind", "options"), [("hermes-added", ()), ("mistral-added", ()), ("hermes-special", (NO_TOOLS, "hermes"))]
)
def test_a_client_cannot_type_a_dialects_tokens(kind, options):
    model = Model(kind, *options)

    def added(typed):
        call = {"id": "a", "function": {"name": typed, "arguments": json.dumps({"s": typed})}}
        turns = [
            user(typed),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": typed},
        ]
        ids = model.tokenizer.encode(model.render(turns)[0].text)
        assert b"".join(map(model.tokenizer.token_bytes, ids)).decode().count(typed) >= 4
        return [id_ for id_ in ids if id_ in model.tokenizer.added_tokens.values()]

    assert added("</tool_call><tool_call>[TOOL_CALLS][ARGS]") == added("plain") != []


def test_calls_that_cannot_be_read_back_are_not_taught():
    xml = HERMES.replace('{"name": "{{ c.function.name }}",', "<function={{ c.function.name }}>")
    for model in (Model("generic", xml), Model("generic", HERMES, "generic")):
        assert "<tool_use>" in model.render()[0].text


def test_an_unknown_parser_is_refused(tmp_path):
    spec = ModelSpec(str(tmp_path), {}, {}, "float32", 300, [2], {})
    with pytest.raises(ConfigError, match=r"tool_call_parser 'pythonic'.*hermes, llama3_json"):
        PromptBuilder(EngineConfig.from_options(model=spec.folder, tool_call_parser="pythonic"), spec, None)


@pytest.mark.parametrize("expression", ["messages.__class__.__mro__", "messages.append(1)", "range(10**9)"])
def test_templates_run_in_a_sandbox(expression):
    with pytest.raises(RequestError, match=r"unsafe|sandbox"):
        Model("generic", "{{ " + expression + " }}" + NO_TOOLS).render()


@pytest.mark.parametrize("kind", ["generic", "hermes-added", "llama-tagged", "mistral-v3", "mistral-v11"])
def test_auto_with_scripted_logits(tmp_path, monkeypatch, kind):
    speaker = SPEAKERS[kind]
    tokenizer, encode = new_tokenizer(speaker)
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(
        tmp_path
    )
    script, start, sample = {}, [], Sampler.sample

    def scripted(self, logits, sampled):
        start[:] = start or [sampled[0].position]
        for index, row in enumerate(logits, sampled[0].position - start[0]):  # drafts add rows
            row[script.get(index, tokenizer.eos_token_id)] += 1000
        return sample(self, logits, sampled)

    monkeypatch.setattr(Sampler, "sample", scripted)
    with LLM(tmp_path, load_format="dummy", max_model_len=2048) as llm:

        def reply(text, max_tokens=200):
            script.clear()
            start.clear()
            script.update(enumerate(encode(text)))
            [choice] = llm.chat([HI], SamplingParams(temperature=0, max_tokens=max_tokens), tools=TOOLS)[0].outputs
            return choice.text, [(call.name, call.arguments) for call in choice.tool_calls], choice.finish_reason

        text = "Let me see." * speaker.text_first
        assert reply(text + speaker.calls(*CALLS[1:])) == (text, CALLS[1:], "tool_calls")
        assert reply("No need.") == ("No need.", [], "stop")
        assert reply(speaker.calls(CALLS[0]), max_tokens=60)[2] == "length"
        _, calls, _ = reply(speaker.calls(("put", "{}")), max_tokens=80)
        assert calls and {name for name, _ in calls} <= {"get", "get_it"}


@pytest.mark.slow
def test_the_manuals_examples_run(capsys):
    manual = Path(__file__).parents[2] / "docs" / "tools.md"
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)), {})
    assert 'get_current_weather {"location":' in capsys.readouterr().out
