"""Replies split at every token boundary, against transformers' ResponseParser."""

import functools
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_parsing import parse_response

from vlm import SamplingParams
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.reasoning.splitter import ReasoningSplitter
from vlm.chat.reasoning.style import ThinkingPlan
from vlm.chat.reasoning.syntax import BRACKETS, TAGS, find_syntax
from vlm.engine.matcher import Matcher
from vlm.engine.thinking import Thinker
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.thinking import Thinking

# The markers' tokens, and whether they are special.
KINDS = {
    "tags as text": (TAGS, (), False),
    "tags as tokens": (TAGS, ("<think>", "</think>"), False),
    "brackets": (BRACKETS, ("[THINK]", "[/THINK]"), True),
    "channel": (find_syntax("gemma4", "", None), ("<|channel>", "<channel|>"), True),
}
WORDS = ["so", " ", "\n", "\n\n", "<", "</", "</think", "<<", ">", "think>", "[/", "猫", "🙂", "."]
_TO_BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def byte_level(text):
    return "".join(piece for piece, _ in _TO_BYTE_LEVEL.pre_tokenize_str(text))


class Model:
    """Its vocabulary has every short run of bytes in some sample replies, so tokens straddle the markers."""

    def __init__(self, kind):
        self.syntax, self.markers, special = KINDS[kind]
        sample = " \n<think></think>so<think>\nso.</think>\n\n<猫🙂<</think>12 thought\nso"
        spelled = byte_level(sample)
        runs = {spelled[at : at + size] for at in range(len(spelled)) for size in range(2, 18)}
        runs -= set(self.markers)
        self.ids = {piece: id_ for id_, piece in enumerate(sorted({*pre_tokenizers.ByteLevel.alphabet(), *runs}))}
        backend = Tokenizer(models.BPE(self.ids, []))
        backend.pre_tokenizer, backend.decoder = _TO_BYTE_LEVEL, decoders.ByteLevel()
        backend.add_special_tokens(["</s>"])
        (backend.add_special_tokens if special else backend.add_tokens)(list(self.markers))
        self.size, self.eos = backend.get_vocab_size(), backend.token_to_id("</s>")
        self.grammar_tokens = LLTokenizer(backend.to_str(), eos_token=self.eos)
        self.tokenizer = HFTokenizer(backend, {})
        self.thinking = Thinking.between(self.syntax.opener, self.syntax.closer, self.tokenizer, self.size)

    def encode(self, text, choose):
        """`choose` picks each token from those that fit, shortest first."""
        ids = []
        for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, self.markers)) or '(?!)'})", text)):
            rest = "" if index % 2 else byte_level(piece)
            ids += [self.tokenizer.added_tokens[piece]] if index % 2 else []
            while rest:
                token = choose([rest[:size] for size in range(1, min(18, len(rest) + 1)) if rest[:size] in self.ids])
                ids.append(self.ids[token])
                rest = rest[len(token) :]
        return ids

    def started(self, opened, **changes):
        return replace(self.thinking, start=self.thinking.opened * opened, **changes)

    def read(self, ids, opened, reason="stop", structured=False, **params):
        """The reasoning, the answer, and the count of reasoning tokens."""
        splitter = ReasoningSplitter(self.started(opened), ThinkingPlan(self.syntax, opened), structured)
        detokenizer = Detokenizer(0, self.tokenizer, SamplingParams(**params), None, splitter)
        *body, last = [*ids, self.eos] if reason == "stop" else ids
        deltas = [*map(detokenizer.add_token, body), detokenizer.add_token(last, reason)]
        answering = [bool(delta.text) for delta in deltas] + [True]
        assert not any(delta.reasoning for delta in deltas[answering.index(True) + 1 :])
        return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), detokenizer.reasoning_tokens

    def reference(self, text, opened):
        fields = {
            "reasoning": {"open": self.syntax.opener, "close": self.syntax.closer, "content": "text"},
            "content": {"content": "text"},
        }
        template = {"start_anchor": "assistant:", "fields": fields}
        message = parse_response(text, template, prefix="assistant:" + self.syntax.opener * opened)
        return message.get("reasoning", ""), message.get("content", "")


model_of = functools.cache(Model)
each_kind = pytest.mark.parametrize("kind", KINDS)


def words(rng):
    text = "".join(rng.choices(WORDS, k=rng.randint(0, 6)))
    return words(rng) if "<think>" in text or "</think>" in text else text


@each_kind
@pytest.mark.parametrize("opened", [False, True])
def test_every_split_and_cut_gives_what_transformers_reads(kind, opened):
    model, rng = model_of(kind), random.Random(f"{kind}{opened}")
    for _ in range(40):
        opening = "" if opened else rng.choice(["", "\n"]) + model.syntax.opener
        text = opening + words(rng) + model.syntax.closer + words(rng) + "."
        for choose in (min, max, rng.choice, rng.choice):
            ids = model.encode(text, choose)
            assert model.read(ids, opened)[:2] == model.reference(text, opened), text
        for count in range(1, len(ids)):
            cut = b"".join(map(model.tokenizer.token_bytes, ids[:count])).decode(errors="replace")
            reasoning, answer, _ = model.read(ids[:count], opened, "length")
            assert (reasoning, answer.strip()) == model.reference(cut, opened), cut


@each_kind
def test_markers_after_the_start_of_the_answer_are_text(kind):
    model, rng = model_of(kind), random.Random(kind)
    block = f"{model.syntax.opener}so{model.syntax.closer}"
    for _ in range(20):
        for before, reasoning, answer in [("", "", f"\n<so {block}."), (block, "so", f"12{block}")]:
            ids = model.encode(before + answer, rng.choice)
            assert model.read(ids, False, skip_special_tokens=False)[:2] == (reasoning, answer)


def test_a_marker_that_has_a_token_is_text_when_spelled_out():
    model = model_of("tags as tokens")
    spelled = model.encode("a</th", min) + model.encode("ink>b", min)
    assert model.read(spelled + model.encode("</think>c", min), True) == ("a</think>b", "c", 10)


@each_kind
@pytest.mark.parametrize("opened", [False, True])
def test_any_walk_through_the_masks_keeps_to_the_budget_and_the_grammar(kind, opened):
    model, rng, thought = model_of(kind), random.Random(f"{kind}{opened}"), 0
    # An answer may begin as a marker does, or with the space that follows one.
    answers = ["12", " so", "<so", "\nso"]
    grammar = '%llguidance {"no_forcing": true}\nstart: /12| so|<so|\\nso/'
    compiled = LLMatcher(model.grammar_tokens, grammar, log_level=0)
    for _ in range(60):
        budget, ids = rng.randint(0, 6), []
        guide = Thinker(
            model.started(opened, budget=budget),
            model.size,
            [model.eos],
            lambda: Matcher(compiled.deep_copy(), model.grammar_tokens),
        )
        while True:
            [mask] = guide.masks([])
            assert len(mask) == len(compiled.compute_bitmask())
            token = rng.choice([token for token in range(model.size) if mask[token >> 3] >> (token & 7) & 1])
            if token == model.eos:
                break
            ids.append(token)
            assert guide.consume(token)
            guide = guide.matcher if isinstance(guide, Thinker) and guide.done else guide
        reasoning, answer, count = model.read(ids, opened, structured=True)
        assert answer in answers and count <= budget, ids
        thought += bool(reasoning)
    assert thought
