"""Real weights against transformers."""

from contextlib import nullcontext

import pytest

from tests.support.checkpoints import SMOLLM, SMOLVLM
from tests.support.oracle import Oracle
from tests.support.photos import photo, user
from tests.support.same import assert_same, traced
from vlm import LLM

pytestmark = pytest.mark.slow

# At its own resolution a photo is up to 17 tiles, so most cases cap it.
CONVERSATIONS = {
    "page at full resolution": (None, lambda: [user(photo("page"), "What does the page say?")]),
    "cat": (1024, lambda: [user(photo("chelsea").crop((0, 40, 450, 265)), "Describe this photo in detail.")]),
    "rocket": (1024, lambda: [user("What is about to happen here?", photo("rocket").crop((210, 0, 420, 427)))]),
    "astronaut": (512, lambda: [user(photo("astronaut"), "Describe this photo in detail.")]),
    "coffee": (512, lambda: [user(photo("coffee"), "What is on the table?")]),
    "camera": (512, lambda: [user(photo("camera"), "What is the man doing?")]),
    "two images": (512, lambda: [user(photo("chelsea"), photo("camera"), "How do these two photos differ?")]),
    "several turns": (
        512,
        lambda: [
            user(photo("coffee"), "What is this?"),
            {"role": "assistant", "content": "A cup of coffee."},
            user("And what is in this one? ", photo("coins"), " Describe it."),
        ],
    ),
}


@pytest.fixture(scope="module")
def oracle():
    return Oracle(SMOLVLM)


@pytest.fixture(scope="module")
def at_512():
    with LLM(SMOLVLM, dtype="float32", max_image_edge=512) as llm:
        yield llm


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_float32_gives_transformers_ids_and_tokens(oracle, at_512, name):
    max_edge, conversation = CONVERSATIONS[name]
    with nullcontext(at_512) if max_edge == 512 else LLM(SMOLVLM, dtype="float32", max_image_edge=max_edge) as llm:
        [output] = llm.chat(conversation(), traced(32))
    oracle.check(output, conversation(), max_edge=max_edge)


def test_the_default_dtype_stays_close(oracle):
    conversation = [user(photo("astronaut"), "Describe this photo in detail.")]
    with LLM(SMOLVLM, max_image_edge=512) as llm:
        [output] = llm.chat(conversation, traced(32))
    oracle.check(output, conversation, "bfloat16", max_edge=512)


@pytest.fixture(scope="module")
def one_rank(at_512):
    return at_512.chat([user(photo("rocket"), "Describe this photo.")], traced(16))[0]


@pytest.mark.parametrize(("tp", "pp"), [(2, 2), (3, 1), (4, 1)])
def test_any_number_of_ranks_gives_the_same_tokens(one_rank, tp, pp):
    with LLM(SMOLVLM, dtype="float32", max_image_edge=512, tensor_parallel_size=tp, pipeline_parallel_size=pp) as llm:
        [output] = llm.chat([user(photo("rocket"), "Describe this photo.")], traced(16))
    assert_same(output, one_rank)


def test_a_real_text_model_with_tied_embeddings():
    conversation = [{"role": "user", "content": "Why is the sky blue?"}]
    with LLM(SMOLLM, dtype="float32") as llm:
        [output] = llm.chat(conversation, traced(32))
    Oracle(SMOLLM).check(output, conversation)
