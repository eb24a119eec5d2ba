"""Turns a caller's request into the engine's, and refuses whatever the engine could not serve."""

import itertools
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from vlm.chat.builder import PromptBuilder, RenderedPrompt
from vlm.chat.checks import as_text
from vlm.chat.detokenizer import Detokenizer
from vlm.chat.grammar.check import stoppable
from vlm.chat.grammar.structured import text_rule
from vlm.chat.reasoning.splitter import ReasoningSplitter
from vlm.chat.reasoning.syntax import OFF
from vlm.chat.tools.grammar import ToolGrammar
from vlm.checkpoint.spec import ModelSpec
from vlm.config import EngineConfig
from vlm.engine.messages import Request
from vlm.errors import RequestError
from vlm.media.loader import RequestImages
from vlm.media.steps import Steps
from vlm.prompt import ChatInput, ContextLimit, PromptInput
from vlm.sampling_params import EditableSamplingParams, SamplingParams
from vlm.sdk.frontend import RequestOptions
from vlm.sdk.generation import Generation
from vlm.tokenizer.thinking import Thinking

MAX_SALT_LENGTH = 1024


class RenderedRequest(NamedTuple):
    prompt: RenderedPrompt
    params: SamplingParams
    # `with_grammar` sets these.
    calls: ToolGrammar | None = None
    grammar: str | None = None

    @property
    def needs_grammar(self) -> bool:
        return bool(self.prompt.compile_tools or self.params.structured_outputs)


class InputProcessor:
    """Thread-safe. Call `render`, `with_grammar` if the request needs one, then `new_generation`.

    With images, call the last inside the builder's `load_images`.
    """

    def __init__(self, config: EngineConfig, spec: ModelSpec, builder: PromptBuilder, max_model_len: int) -> None:
        self._config = config
        self._spec = spec
        self._builder = builder
        self._max_model_len = max_model_len
        # The engine's ids are our own, so a caller may reuse a request id while its old tokens still arrive.
        self._engine_ids = itertools.count()
        self._markers = cache(partial(Thinking.between, tokenizer=builder.tokenizer, vocab_size=spec.vocab_size))

    def render(self, prompt: PromptInput, params: object) -> RenderedRequest:
        """Apply the template and check the sampling parameters. No image is touched, and no schema compiled."""
        rendered, checked = self._builder.render(prompt, ContextLimit(self._max_model_len)), self.check_params(params)
        if checked.thinking_token_budget not in (None, -1):
            if not isinstance(prompt, ChatInput):
                raise RequestError.about("thinking_token_budget", "needs a chat, as a raw prompt's reply is not split")
            if self._config.reasoning_parser == OFF:
                raise RequestError.about("thinking_token_budget", f"cannot be kept with reasoning_parser {OFF!r}")
        return RenderedRequest(rendered, checked)

    def compile_tools(self, prompt: RenderedPrompt, check_wanted: Callable[[], None]) -> ToolGrammar | None:
        """Refuse a tool whose schema cannot be used. `check_wanted` is called often, and raises to stop the work."""
        with stoppable(check_wanted):
            return prompt.compile_tools() if prompt.compile_tools else None

    def with_grammar(self, request: RenderedRequest, check_wanted: Callable[[], None]) -> RenderedRequest:
        """Compile the request's tools and structured output, which can take many seconds."""
        calls = self.compile_tools(request.prompt, check_wanted)
        with stoppable(check_wanted):
            return request._replace(calls=calls, grammar=_grammar(calls, request.params))

    def new_generation(
        self, request: RenderedRequest, options: RequestOptions, images: RequestImages | None = None
    ) -> Steps[Generation]:
        """Tokenize the prompt and decode its images."""
        arrival_time = options.arrival_time or time.time()
        rendered, params, calls, grammar = request
        assert grammar or not request.needs_grammar
        _check_options(options)
        limit = self._context_limit(params, options.reserves_reply)
        tokenized = yield from self._builder.tokenize_in_steps(rendered, limit, images)
        expected = params.prediction
        if images and self._config.speculation and not expected:
            expected = yield from images.text_layer()
        prediction = self._prediction_ids(expected)

        engine_id, engine_params = str(next(self._engine_ids)), self._engine_params(params)
        tokenizer = self._builder.tokenizer
        plan, thinking = rendered.thinking, self._thinking(request)
        steered = thinking if thinking and (grammar or thinking.budget is not None) else None

        def detokenizer(index: int) -> Detokenizer:
            splitter = ReasoningSplitter(thinking, plan, bool(params.structured_outputs)) if thinking and plan else None
            return Detokenizer(index, tokenizer, params, calls.new_parser() if calls else None, splitter)

        return Generation(
            Request(
                engine_id,
                tokenized.prompt,
                engine_params,
                grammar,
                options.priority,
                options.cache_salt,
                prediction,
                steered,
            ),
            list(map(detokenizer, range(params.n))),
            tokenizer,
            options=options,
            reports_prediction=bool(params.prediction),
            prompt_param=rendered.param,
            arrival_time=arrival_time,
            tokenized=tokenized,
            constraint=params.structured_outputs,
        )

    def check_params(self, params: object) -> SamplingParams:
        """`params` if they suit this model, or the checkpoint's defaults for None."""
        if params is None:
            return SamplingParams(**self._spec.sampling_defaults)
        if not isinstance(params, SamplingParams):
            raise RequestError.about("sampling_params", f"must be SamplingParams, not {type(params).__name__}")
        if isinstance(params, EditableSamplingParams):
            params = params.frozen_copy()
        self._builder.check_token_ids(list(params.stop_token_ids or ()), "stop_token_ids")
        self._builder.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        for stop in params.stop or ():
            as_text(stop, "stop")
        if isinstance(params.prediction, str):
            as_text(params.prediction, "prediction")
        elif params.prediction:
            self._builder.check_token_ids(list(params.prediction), "prediction")
        self.check_logprobs(params)
        return params

    def check_logprobs(self, params: SamplingParams) -> None:
        vocab_size = self._spec.vocab_size
        limit = vocab_size if self._config.max_logprobs == -1 else min(self._config.max_logprobs, vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if (vocab_size if count == -1 else count) > limit:
                raise RequestError.about(name, f"is {count}, but max_logprobs allows at most {limit}")

    def _thinking(self, request: RenderedRequest) -> Thinking | None:
        """How the reply's reasoning is followed, if it may have any."""
        plan, params = request.prompt.thinking, request.params
        if plan is None or (params.structured_outputs and not plan.expected):
            return None
        markers = self._markers(plan.syntax.opener, plan.syntax.closer)
        budget = plan.budget if params.thinking_token_budget is None else params.thinking_token_budget
        return replace(
            markers,
            start=markers.opened if plan.opened else 0,
            call=request.calls.opener if request.calls and plan.syntax.ends_at_call else None,
            budget=None if budget == -1 else budget,
        )

    def _context_limit(self, params: SamplingParams, reserves_reply: bool) -> ContextLimit:
        # The whole context can only mean "as many as fit". Docling asks for it with every page.
        if reserves_reply and params.max_tokens and params.max_tokens != self._max_model_len:
            return ContextLimit(self._max_model_len, params.max_tokens, "max_tokens")
        if params.min_tokens:
            return ContextLimit(self._max_model_len, params.min_tokens, "min_tokens")
        return ContextLimit(self._max_model_len)

    def _prediction_ids(self, prediction: str | Iterable[int] | None) -> list[int]:
        """Any text that the reply may copy from can be given here: the engine finds the reply's place in it."""
        if not (prediction and self._config.speculation):
            return []
        if not isinstance(prediction, str):
            return list(prediction)
        tokenizer = self._builder.tokenizer
        # A tokenizer may know tokens that the model does not, and so can never write.
        return [token for token in tokenizer.encode(tokenizer.escape(prediction)) if token < self._spec.vocab_size]

    def _engine_params(self, params: SamplingParams) -> SamplingParams:
        """`params` under the checkpoint's cap on length, without stop strings or what travels beside them."""
        if params.structured_outputs or params.stop or params.prediction:
            params = replace(params, structured_outputs=None, stop=(), prediction=None)
        if cap := self._spec.max_new_tokens:
            return replace(
                params, max_tokens=min(cap, params.max_tokens or cap), min_tokens=min(cap, params.min_tokens)
            )
        return params


def _check_options(options: RequestOptions) -> None:
    if type(options.priority) is not int or not -(2**63) <= options.priority < 2**63:
        raise RequestError.about("priority", "must be an integer that fits in 64 bits")
    if options.cache_salt is not None and not as_text(options.cache_salt, "cache_salt"):
        raise RequestError.about("cache_salt", "must not be empty")
    if len(options.cache_salt or "") > MAX_SALT_LENGTH:
        raise RequestError.about("cache_salt", f"may have at most {MAX_SALT_LENGTH} characters")


def _grammar(calls: ToolGrammar | None, params: SamplingParams) -> str | None:
    """The one grammar for the request's tools and structured output, if it has either."""
    if calls and params.ignore_eos:  # their grammar has nothing to allow after the end token
        raise RequestError.about("ignore_eos", "cannot be used with tools, unless tool_choice is 'none'")
    rule = text_rule(params.structured_outputs) if params.structured_outputs else None
    if calls:
        return calls.grammar(rule)
    return rule and f"start: {rule}"
