import math

from vlm.outputs import Logprob
from vlm.protocol.logprobs import chat_logprobs, prompt_logprobs

POSITION = {
    7: Logprob(-math.inf, 9, "\ufffd", b"\xf0\x9f"),
    2: Logprob(-2.0, 2, "b", b"b"),
    1: Logprob(-1.0, 1, "a", b"a"),
}


def test_the_chosen_token_is_listed_among_the_top_only_if_it_ranks_there():
    (entry,) = chat_logprobs([POSITION], top=2)["content"]
    assert (entry["token"], entry["logprob"], entry["bytes"]) == ("\ufffd", -9999, [0xF0, 0x9F])
    assert [other["token"] for other in entry["top_logprobs"]] == ["a", "b"]


def test_none_or_all_of_the_alternatives():
    assert [len(chat_logprobs([POSITION], top)["content"][0]["top_logprobs"]) for top in (0, -1)] == [0, 3]


def test_prompt_logprobs_are_keyed_by_token_id():
    first, second = prompt_logprobs([None, POSITION])
    assert first is None
    assert second["2"] == {"logprob": -2.0, "rank": 2, "decoded_token": "b"}
