import itertools
import json
import random

import pytest
from transformers import AutoTokenizer

from tests.chat.speakers import collect
from vlm import SamplingParams
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.tools.parser import NamedCallParser
from vlm.tokenizer.base import TokenizerClass
from vlm.tokenizer.hf import HFTokenizer
from vlm.tokenizer.hf_files import read_hf_files

ARGUMENTS = json.dumps({"n": 12, "s": 'a "}" \\ </tool_use><tool_use> 猫🙂', "o": {"p": [{}]}}, ensure_ascii=False)


class RandomSplit:
    """A tokenizer whose tokens, in order, spell one text."""

    control_ids = frozenset()

    def __init__(self, text, rng):
        data = text.encode()
        cuts = sorted(rng.sample(range(1, len(data)), rng.randrange(len(data))))
        self.tokens = [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])] + [b"<eos>"]
        self.token_bytes = self.tokens.__getitem__


def read(text, rng, parser=None, **params):
    tokenizer = RandomSplit(text, rng)
    detokenizer, deltas = Detokenizer(0, tokenizer, SamplingParams(**params), parser), []
    while not deltas or not deltas[-1].finish_reason:
        deltas.append(detokenizer.add_token(len(deltas), "stop" if len(deltas) == len(tokenizer.tokens) - 1 else None))
    return collect(deltas)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    files = read_hf_files(tiny_llama, {"model_type": "llama"}, TokenizerClass())
    return HFTokenizer(files.backend, files.named_tokens)


def test_any_tokens_decode_as_in_transformers(tokenizer, tiny_llama):
    reference = AutoTokenizer.from_pretrained(tiny_llama)
    rng = random.Random(0)
    for skip in (True, False) * 100:
        *ids, last = rng.choices(range(len(reference)), k=20)
        detokenizer = Detokenizer(0, tokenizer, SamplingParams(skip_special_tokens=skip))
        text = "".join(detokenizer.add_token(id_).text for id_ in ids) + detokenizer.add_token(last, "length").text
        assert text == reference.decode([*ids, last], skip_special_tokens=skip)


def test_text_ends_at_the_first_stop_string_for_every_split():
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices("ab猫🙂", k=12))
        stops = ["".join(rng.choices("ab猫🙂", k=rng.randint(2, 4))) for _ in range(2)]
        through = next((text[:end] for end in range(13) if text[:end].endswith(tuple(stops))), text)
        before = min((through.removesuffix(stop) for stop in stops), key=len)
        assert read(text, rng, stop=stops) == (before, [], "stop")
        if through != text:
            assert read(text, rng, stop=stops, include_stop_str_in_output=True)[0] == through


def test_stop_strings_wait_for_min_tokens(tokenizer):
    detokenizer, [dot] = Detokenizer(0, tokenizer, SamplingParams(stop=".", min_tokens=2)), tokenizer.encode(".")
    deltas = [detokenizer.add_token(dot) for _ in range(3)]
    assert [(delta.text, delta.stop_reason) for delta in deltas] == [(".", None), (".", None), ("", ".")]


def test_a_named_call_is_the_same_for_every_split():
    for seed in range(100):
        assert read(f" {ARGUMENTS}", random.Random(seed), NamedCallParser("f")) == ("", [("f", ARGUMENTS)], "stop")


def test_nothing_before_the_arguments_counts_as_part_of_them():
    for seed in range(20):
        assert read('</tool_call>\n" {}', random.Random(seed), NamedCallParser("f")) == ("", [("f", "{}")], "stop")
