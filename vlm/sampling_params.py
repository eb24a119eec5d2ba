"""How a reply's tokens are chosen, and when it ends."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import msgspec

from vlm.errors import RequestError

MAX_CHOICES = 128

if TYPE_CHECKING:
    _Stops = str | Sequence[str] | None
    _TokenIds = Iterable[int] | None
else:
    # What the fields hold after normalising, which is what msgspec must decode.
    _Stops, _TokenIds = tuple[str, ...], tuple[int, ...]

# For each numeric field: its type, whether it may be None, its range, and that range in words.
_RANGES: dict[str, tuple[type, bool, Callable[[Any], bool], str]] = {
    "n": (int, False, lambda x: 1 <= x <= MAX_CHOICES, f"from 1 to {MAX_CHOICES}"),
    "temperature": (float, False, lambda x: 0 <= x <= 1e6, "from 0 to 1000000"),
    "top_p": (float, False, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (int, False, lambda x: -1 <= x < 2**31, "at least 1, or 0 or -1 for no limit"),
    "min_p": (float, False, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "presence_penalty": (float, False, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (float, False, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "repetition_penalty": (float, False, lambda x: 1e-6 <= x <= 1e6, "from 0.000001 to 1000000"),
    "seed": (int, True, lambda x: -(2**63) <= x < 2**64, "that fits in 64 bits"),
    "max_tokens": (int, True, lambda x: 1 <= x < 2**63, "at least 1"),
    "min_tokens": (int, False, lambda x: 0 <= x < 2**63, "at least 0"),
    "logprobs": (int, True, lambda x: -1 <= x < 2**31, "at least 0, or -1 for all"),
    "prompt_logprobs": (int, True, lambda x: -1 <= x < 2**31, "at least 0, or -1 for all"),
}


class StructuredOutputsParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a reply must look like. Give exactly one."""

    json: Any = None  # a JSON schema, as an object or as text, or a Pydantic class
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    # vLLM's too, but only the values that ask for what happens anyway are accepted.
    disable_fallback: bool = False
    backend: str | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        for name in ("whitespace_pattern", "structural_tag"):
            if getattr(self, name) is not None:
                raise _constraint_error("is not supported", name)
        if self.backend not in (None, "auto", "guidance"):
            raise _constraint_error(f"must be 'auto' or 'guidance', not {self.backend!r}", "backend")
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties", "disable_fallback"):
            if not isinstance(getattr(self, name), bool | None):
                raise _constraint_error("must be true or false", name)
        given = [name for name in ("json", "regex", "choice", "grammar") if getattr(self, name) is not None]
        given += ["json_object"] if self.json_object else []
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise _constraint_error(
                f"needs exactly one of json, regex, choice, grammar and json_object, but has {found}"
            )
        if not (isinstance(self.json, dict | str | None) or _is_pydantic_class(self.json)):
            raise _constraint_error("must be a JSON schema, as an object or as text, or a Pydantic class", "json")
        for name in ("regex", "grammar"):
            if not isinstance(getattr(self, name), str | None):
                raise _constraint_error("must be a string", name)
        choice = [""] if self.choice is None else self.choice
        if not (isinstance(choice, list | tuple) and choice and all(isinstance(text, str) for text in choice)):
            raise _constraint_error("must be a list of one or more strings", "choice")


GuidedDecodingParams = StructuredOutputsParams  # vLLM's former name


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Immutable sampling settings, under vLLM's names. `max_tokens=None` allows the rest of the context."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: _Stops = ()
    stop_token_ids: _TokenIds = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # vLLM's former name; moved to `structured_outputs`

    def __post_init__(self) -> None:
        normalised: dict[str, Any] = {name: _number(name, getattr(self, name), *rule) for name, rule in _RANGES.items()}
        normalised["stop"] = _stop_strings(self.stop)
        normalised["stop_token_ids"] = _token_ids("stop_token_ids", self.stop_token_ids)
        normalised["logit_bias"] = _logit_bias(self.logit_bias)
        for name, value in normalised.items():
            msgspec.structs.force_setattr(self, name, value)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError.about(name, "must be true or false")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError.about("min_tokens", f"({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise RequestError("give structured_outputs or guided_decoding, not both", "guided_decoding")
            msgspec.structs.force_setattr(self, "structured_outputs", self.guided_decoding)
            msgspec.structs.force_setattr(self, "guided_decoding", None)
        if self.structured_outputs is not None:
            self._check_constrained()

    def _check_constrained(self) -> None:
        """Only the grammar may end a constrained reply with `stop`, or the reply might not fit it."""
        if not isinstance(self.structured_outputs, StructuredOutputsParams):
            kind = type(self.structured_outputs).__name__
            raise _constraint_error(f"must be StructuredOutputsParams, not {kind}")
        for name in ("stop", "stop_token_ids", "ignore_eos"):
            if getattr(self, name):
                raise RequestError.about(name, "cannot be used with structured output, which ends when complete")
        if self.include_stop_str_in_output and not self.skip_special_tokens:
            raise RequestError.about(
                "include_stop_str_in_output", "with skip_special_tokens=False puts the end token in structured output"
            )


def _constraint_error(cause: str, key: str | None = None) -> RequestError:
    return RequestError.about("structured_outputs", cause, key=key)


def _is_pydantic_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def _number(name: str, value: Any, kind: type, optional: bool, test: Callable[[Any], bool], words: str) -> Any:
    if value is None and optional:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real) or not test(value):
        raise RequestError.about(name, f"must be {'an integer' if kind is int else 'a number'} {words}, not {value!r}")
    return kind(value)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise RequestError.about("stop", "must be a string or a list of strings, none of them empty")
    return stops


def _token_ids(name: str, ids: Iterable[int] | None) -> tuple[int, ...]:
    try:
        return () if ids is None else tuple(map(operator.index, ids))
    except TypeError:
        raise RequestError.about(name, "must hold integer token ids") from None


def _logit_bias(bias: Any) -> dict[int, float] | None:
    if not bias:
        return None
    if not isinstance(bias, Mapping) or not all(isinstance(x, Real) and not math.isnan(x) for x in bias.values()):
        raise RequestError.about("logit_bias", "must map token ids to numbers")
    clamped = (float(min(100, max(-100, x))) for x in bias.values())
    return dict(zip(_token_ids("logit_bias", bias), clamped, strict=True))
