"""Unmodified clients against a thinking model whose replies are dictated."""

import io
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from tests.agents.clients import CLIENTS, Task
from tests.support.photos import noise
from tests.support.scripted import MODEL, call, think

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
    pytest.mark.parametrize("client", CLIENTS),
]

# The model takes these sizes as they are, so the engine must be given the very same pixels.
IMAGES = {"photo": noise(96, 64, seed=1), "left": noise(64, 96, seed=2), "right": noise(128, 64, seed=3)}
ANSWER, THOUGHT = "A tabby cat, or 猫.", "It has whiskers…"
# ChatOpenAI reads no reasoning from a chat. pydantic-ai sends it back, but then shows the screenshot in a user's
# message, and the template drops all reasoning before one.
HIDES_REASONING = {"langchain-chat"}
LOSES_REASONING = {"langchain-chat", "pydantic-ai-chat"}


class Verdict(BaseModel):
    animal: Literal["cat", "dog"]
    sure: bool


def png(name):
    IMAGES[name].save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def images_in(prompt):
    names = {np.asarray(image).tobytes(): name for name, image in IMAGES.items()}
    return [names.get(bytes(span.tile.pixels)) for span in prompt.spans]


def test_a_question_about_an_image(scripted, client, stream):
    scripted.script.say(think(THOUGHT) + ANSWER)
    answer, reasoning = CLIENTS[client](Task(scripted.url, MODEL, stream, "What is this?", png("photo")))
    assert answer == ANSWER
    assert reasoning.strip() == ("" if client in HIDES_REASONING else THOUGHT)
    assert list(map(images_in, scripted.script.prompts)) == [["photo"]]
    assert "<|vision_end|>What is this?<|im_end|>" in scripted.script.prompt_texts[0]


def test_a_tool_loop_with_screenshots(scripted, client, stream):
    steps = [think(f"Try the {side}.") + call("screenshot", window=side) for side in ("left", "right")]
    scripted.script.say(*steps, think(THOUGHT) + ANSWER)
    screens = {side: png(side) for side in ("left", "right")}
    task = Task(scripted.url, MODEL, stream, "Find this.", png("photo"), screens)
    assert CLIENTS[client](task).answer == ANSWER
    assert task.windows == ["left", "right"]

    seen = list(map(images_in, scripted.script.prompts))
    assert seen == [["photo"], ["photo", "left"], ["photo", "left", "right"]]
    first, second, third = scripted.script.prompt_texts
    if client in LOSES_REASONING:
        assert all(call("screenshot", window=side) in third for side in screens)
    else:  # each prompt continues the one before and its reply, so the prefix cache has all of that
        assert second.startswith(first.removesuffix("<think>\n") + steps[0])
        assert third.startswith(second.removesuffix("<think>\n") + steps[1])


def test_a_typed_answer_after_thinking(scripted, client, stream):
    verdict = Verdict(animal="cat", sure=True)
    # These two frameworks ask for it as a forced call, and the others with a schema for the reply.
    tool = {"pydantic": "final_result", "langchain": "Verdict"}.get(client.partition("-")[0])
    scripted.script.say(think(THOUGHT) + (call(tool, **dict(verdict)) if tool else verdict.model_dump_json()))
    task = Task(scripted.url, MODEL, stream, "Which animal?", png("photo"), output_type=Verdict)
    answer, reasoning = CLIENTS[client](task)
    assert answer == verdict
    assert reasoning.strip() == ("" if client in HIDES_REASONING else THOUGHT)
    assert [request.grammar is not None for request in scripted.script.requests] == [True]
