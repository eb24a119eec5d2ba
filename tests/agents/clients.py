"""Each public client, as its own manual would have it ask about an image and run a tool that takes screenshots.

A client is given a base URL, a key and a model name. Other settings are its defaults, but for those a `Task` asks for.
"""

import asyncio
import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import anthropic
import openai
from pydantic import BaseModel

KEY = "not-a-secret"
Window = Literal["left", "right"]


class Screenshot(BaseModel):
    """Capture a window."""

    window: Window


@dataclass
class Task:
    url: str
    model: str
    stream: bool
    question: str
    image: bytes | None = None
    screens: dict[str, bytes] | None = None  # by window; without them no tool is offered
    forced: bool = False  # whether the first reply must be a call
    output_type: type[BaseModel] | None = None
    windows: list[str] = field(default_factory=list)  # that the tool was asked for

    def capture(self, window: str) -> bytes:
        self.windows.append(window)
        return self.screens[window]

    @property
    def must_call(self) -> bool:
        return self.forced and not self.windows


class Result(NamedTuple):
    answer: str | BaseModel
    reasoning: str  # of the last reply, as the client shows it


def encoded(png: bytes) -> str:
    return base64.b64encode(png).decode()


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{encoded(png)}"


def given(**options: object) -> dict:
    return {name: value for name, value in options.items() if value}


def chat_image(png: bytes) -> dict:
    return {"type": "image_url", "image_url": {"url": data_url(png)}}


def input_image(png: bytes) -> dict:
    return {"type": "input_image", "image_url": data_url(png)}


def image_block(png: bytes) -> dict:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(png)}}


def opening(task: Task, image_part: Callable[[bytes], dict], text_type: str = "text") -> list:
    images = [image_part(task.image)] if task.image else []
    return [{"role": "user", "content": [*images, {"type": text_type, "text": task.question}]}]


def openai_chat(task: Task) -> Result:
    messages = opening(task, chat_image)
    tools = task.screens and [openai.pydantic_function_tool(Screenshot, name="screenshot")]
    with openai.OpenAI(base_url=f"{task.url}/v1", api_key=KEY) as client:
        while True:
            fields = given(tools=tools, tool_choice=task.must_call and "required", response_format=task.output_type)
            if task.stream:
                with client.chat.completions.stream(model=task.model, messages=messages, **fields) as stream:
                    reply = stream.get_final_completion()
            else:
                reply = client.chat.completions.parse(model=task.model, messages=messages, **fields)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return Result(message.parsed or message.content, getattr(message, "reasoning", None) or "")
            for call in message.tool_calls:
                content = [chat_image(task.capture(call.function.parsed_arguments.window))]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})


def openai_responses(task: Task, stored: bool = False) -> Result:
    """With `stored`, each request holds only what is new, and the previous response's id."""
    items, previous = opening(task, input_image, "input_text"), None
    tools = task.screens and [openai.pydantic_function_tool(Screenshot, name="screenshot")]
    with openai.OpenAI(base_url=f"{task.url}/v1", api_key=KEY) as client:
        while True:
            fields = given(tools=tools, tool_choice=task.must_call and "required", text_format=task.output_type)
            fields |= given(model=task.model, input=items, previous_response_id=previous)
            if task.stream:
                with client.responses.stream(**fields) as stream:
                    reply = stream.get_final_response()
            else:
                reply = client.responses.parse(**fields)
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                thoughts = [part.text for item in reply.output if item.type == "reasoning" for part in item.content]
                return Result(reply.output_parsed or reply.output_text, "".join(thoughts))
            items, previous = ([], reply.id) if stored else ([*items, *reply.output], None)
            for call in calls:
                output = [input_image(task.capture(call.parsed_arguments.window))]
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def openai_agents(task: Task) -> Result:
    import agents

    @agents.function_tool
    def screenshot(window: Window) -> agents.ToolOutputImage:
        """Capture a window."""
        return agents.ToolOutputImage(image_url=data_url(task.capture(window)))

    async def run() -> agents.RunResult:
        async with openai.AsyncOpenAI(base_url=f"{task.url}/v1", api_key=KEY) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not task.stream:
                return await agents.Runner.run(agent, items, run_config=config)
            result = agents.Runner.run_streamed(agent, items, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    settings = task.forced and agents.ModelSettings(tool_choice="screenshot")
    options = given(tools=task.screens and [screenshot], model_settings=settings, output_type=task.output_type)
    agent, items = agents.Agent("Assistant", model=task.model, **options), opening(task, input_image, "input_text")
    result = asyncio.run(run())
    last = result.raw_responses[-1].output
    return Result(result.final_output, "".join(p.text for i in last if i.type == "reasoning" for p in i.content))


def pydantic_ai(task: Task, api: str) -> Result:
    from pydantic_ai import Agent, BinaryContent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    def screenshot(window: Window) -> BinaryContent:
        """Capture a window."""
        return BinaryContent(task.capture(window), media_type="image/png")

    async def run() -> tuple:
        prompt = [*([BinaryContent(task.image, media_type="image/png")] if task.image else []), task.question]
        async with agent:
            if not task.stream:
                result = await agent.run(prompt)
                return result.output, result.response
            async with agent.run_stream(prompt) as result:
                return await result.get_output(), result.response

    if api == "messages":
        model = AnthropicModel(task.model, provider=AnthropicProvider(base_url=task.url, api_key=KEY))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind(task.model, provider=OpenAIProvider(base_url=f"{task.url}/v1", api_key=KEY))
    settings = task.forced and (lambda _: given(tool_choice=task.must_call and "required"))
    options = given(tools=task.screens and [screenshot], model_settings=settings, output_type=task.output_type)
    agent = Agent(model, **options)
    answer, response = asyncio.run(run())
    raw = (text for part in response.parts for text in (part.provider_details or {}).get("raw_content", ()))
    return Result(answer, response.thinking or "".join(raw))


def _anthropic_result(message) -> Result:
    text, reasoning = ("".join(getattr(b, k) for b in message.content if b.type == k) for k in ("text", "thinking"))
    return Result(message.parsed_output or text, reasoning)


def anthropic_messages(task: Task) -> Result:
    messages = opening(task, image_block)
    tools = task.screens and [{"name": "screenshot", "input_schema": Screenshot.model_json_schema()}]
    with anthropic.Anthropic(base_url=task.url, api_key=KEY) as client:
        while True:
            fields = given(tools=tools, tool_choice=task.must_call and {"type": "any"}, output_format=task.output_type)
            fields |= {"model": task.model, "messages": messages, "max_tokens": 1024}
            if task.stream:
                with client.messages.stream(**fields) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.parse(**fields)
            if reply.stop_reason != "tool_use":
                return _anthropic_result(reply)
            results = [
                {"type": "tool_result", "tool_use_id": call.id, "content": [image_block(task.capture(**call.input))]}
                for call in reply.content
                if call.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def anthropic_tool_runner(task: Task) -> Result:
    @anthropic.beta_tool
    def screenshot(window: Window) -> list:
        """Capture a window."""
        runner.set_messages_params(lambda params: {k: v for k, v in params.items() if k != "tool_choice"})
        return [image_block(task.capture(window))]

    fields = given(stream=task.stream, tool_choice=task.forced and {"type": "any"}, output_format=task.output_type)
    fields |= {"messages": opening(task, image_block), "tools": [screenshot] if task.screens else []}
    with anthropic.Anthropic(base_url=task.url, api_key=KEY) as client:
        runner = client.beta.messages.tool_runner(model=task.model, max_tokens=1024, **fields)
        return _anthropic_result(runner.until_done())


def langchain(task: Task, api: str, **settings: object) -> Result:
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    def standard_image(png: bytes) -> dict:
        return {"type": "image", "base64": encoded(png), "mime_type": "image/png"}

    def screenshot(window: Window) -> list:
        """Capture a window."""
        return [standard_image(task.capture(window))]

    @wrap_model_call
    def call_first(request, handler):
        return handler(request.override(tool_choice="screenshot") if task.must_call else request)

    if api == "messages":
        model = ChatAnthropic(base_url=task.url, api_key=KEY, model=task.model)
    else:
        options = given(use_responses_api=api == "responses") | settings
        model = ChatOpenAI(base_url=f"{task.url}/v1", api_key=KEY, model=task.model, **options)
    options = given(tools=task.screens and [screenshot], middleware=task.forced and [call_first])
    agent = create_agent(model, response_format=task.output_type, **options)
    state = {"messages": opening(task, standard_image)}
    if task.stream:  # asking for "messages" makes the model stream
        state = [each for mode, each in agent.stream(state, stream_mode=["messages", "values"]) if mode == "values"][-1]
    else:
        state = agent.invoke(state)
    last = [message for message in state["messages"] if message.type == "ai"][-1]
    reasoning = "".join(block.get("reasoning", "") for block in last.content_blocks if block["type"] == "reasoning")
    return Result(state.get("structured_response") or last.text, reasoning)


_APIS = ("chat", "responses", "messages")
CLIENTS: dict[str, Callable[[Task], Result]] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "openai-responses-stored": partial(openai_responses, stored=True),
    "openai-agents": openai_agents,
    "anthropic": anthropic_messages,
    "anthropic-tool-runner": anthropic_tool_runner,
    **{f"pydantic-ai-{api}": partial(pydantic_ai, api=api) for api in _APIS},
    **{f"langchain-{api}": partial(langchain, api=api) for api in ("chat", "messages")},
    "langchain-responses": partial(langchain, api="responses", reasoning={"summary": "auto"}),  # it shows no other
}
