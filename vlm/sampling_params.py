"""How a reply's tokens are chosen, and when it ends."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import msgspec

from vlm.errors import RequestError, excerpt

MAX_CHOICES = 128
# Each stop string and stop token is looked for after every token.
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
# The step loop copies the biases for each choice.
MAX_BIASES = 2**16
MAX_BIASES_IN_ALL = 2**18
MAX_PREDICTION = 2**18  # bytes of text, or token ids
MAX_PATTERN_SIZE = 1024  # of an n-gram or a loop: each new token costs a pass over that many
MAX_WHITELIST = 1024

if TYPE_CHECKING:
    _Stops = str | Sequence[str] | None
    _TokenIds = Iterable[int] | None
    _Prediction = str | Iterable[int] | None
else:
    # What the fields hold after normalising, which is what msgspec must decode.
    _Stops, _TokenIds, _Prediction = tuple[str, ...], tuple[int, ...], str | tuple[int, ...] | None

# A numeric field's type, whether it may be None, its range, and that range in words.
_Range = tuple[type, bool, Callable[[Any], bool], str]
_PENALTY: _Range = (float, False, lambda x: 1e-6 <= x <= 1e6, "from 0.000001 to 1000000")
_PATTERN_SIZE: _Range = (int, True, lambda x: 0 <= x <= MAX_PATTERN_SIZE, f"from 0 to {MAX_PATTERN_SIZE}")
_RANGES: dict[str, _Range] = {
    "n": (int, False, lambda x: 1 <= x <= MAX_CHOICES, f"from 1 to {MAX_CHOICES}"),
    "temperature": (float, False, lambda x: 0 <= x <= 1e6, "from 0 to 1000000"),
    "top_p": (float, False, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (int, False, lambda x: -1 <= x < 2**31, "at least 1, or 0 or -1 for no limit"),
    "min_p": (float, False, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "presence_penalty": (float, False, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (float, False, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "repetition_penalty": _PENALTY,
    "repeat_penalty": _PENALTY,
    "repeat_last_n": (int, False, lambda x: -1 <= x < 2**31, "at least 0, or -1 for all"),
    "no_repeat_ngram_size": _PATTERN_SIZE,
    "seed": (int, True, lambda x: -(2**63) <= x < 2**64, "that fits in 64 bits"),
    "max_tokens": (int, True, lambda x: 1 <= x < 2**63, "at least 1"),
    "min_tokens": (int, False, lambda x: 0 <= x < 2**63, "at least 0"),
    "thinking_token_budget": (int, True, lambda x: -1 <= x < 2**63, "at least 0, or -1 for no limit"),
    "logprobs": (int, True, lambda x: -1 <= x < 2**31, "at least 0, or -1 for all"),
    "prompt_logprobs": (int, True, lambda x: -1 <= x < 2**31, "at least 0, or -1 for all"),
}
_DETECTION_RANGES: dict[str, _Range] = {
    "max_pattern_size": _PATTERN_SIZE,
    "min_pattern_size": _PATTERN_SIZE,
    "min_count": (int, True, lambda x: 0 <= x < 2**31, "at least 0"),
}
_EXTRA_RANGES: dict[str, _Range] = {
    "no_repeat_ngram_size": _PATTERN_SIZE,
    "ngram_size": _PATTERN_SIZE,
    "window_size": (int, True, lambda x: 1 <= x < 2**63, "at least 1"),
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
            raise _constraint_error(f"must be 'auto' or 'guidance', not {excerpt(self.backend)}", "backend")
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


class RepetitionDetectionParams(msgspec.Struct, frozen=True, omit_defaults=True):
    """Ends a reply at `min_count` adjacent copies of a pattern of tokens. A `max_pattern_size` of 0 turns it off."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        name = "repetition_detection"
        for key, rule in _DETECTION_RANGES.items():
            msgspec.structs.force_setattr(self, key, _number(name, getattr(self, key), *rule, key=key) or 0)
        if self.min_pattern_size > self.max_pattern_size:
            cause = f"({self.min_pattern_size}) is above max_pattern_size ({self.max_pattern_size})"
            raise _error(name, cause, "min_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise _error(name, "must be at least 2, unless max_pattern_size is 0", "min_count")


if TYPE_CHECKING:
    _Detection = RepetitionDetectionParams | Mapping[str, int] | None
else:
    _Detection = RepetitionDetectionParams | None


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
    repeat_penalty: float = 1.0  # llama.cpp's: in place of `repetition_penalty`, for the last `repeat_last_n` tokens
    repeat_last_n: int = 64
    no_repeat_ngram_size: int | None = None  # None is not sent in a request, so the checkpoint's value then holds
    extra_args: dict[str, Any] | None = msgspec.field(default=None, name="vllm_xargs")  # encoded as a request has it
    repetition_detection: _Detection = None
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
    prediction: _Prediction = None  # text or token ids that the reply will mostly repeat; it changes only the speed
    thinking_token_budget: int | None = None  # after this many tokens of reasoning, the model is made to answer

    def __post_init__(self) -> None:
        normalised: dict[str, Any] = {name: _number(name, getattr(self, name), *rule) for name, rule in _RANGES.items()}
        normalised["stop"] = _stop_strings(self.stop)
        normalised["stop_token_ids"] = _token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        normalised["logit_bias"] = _logit_bias(self.logit_bias, normalised["n"])
        normalised["prediction"] = _prediction(self.prediction)
        normalised["extra_args"] = _extra_args(self.extra_args)
        normalised["repetition_detection"] = _detection(self.repetition_detection)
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
        """Refuse what would end a constrained reply before it fits, or never."""
        if not isinstance(self.structured_outputs, StructuredOutputsParams):
            kind = type(self.structured_outputs).__name__
            raise _constraint_error(f"must be StructuredOutputsParams, not {kind}")
        # Agent frameworks send their stop strings with every request, and OpenAI takes them beside JSON.
        is_json = self.structured_outputs.json_object or self.structured_outputs.json is not None
        for name in ("stop", "stop_token_ids", "ignore_eos"):
            if getattr(self, name) and not (name == "stop" and is_json):
                raise RequestError.about(name, "cannot be used with structured output, which ends when complete")
        if self.include_stop_str_in_output and not self.skip_special_tokens:
            raise RequestError.about(
                "include_stop_str_in_output", "with skip_special_tokens=False puts the end token in structured output"
            )


class EditableSamplingParams(SamplingParams, frozen=False):  # type: ignore[misc]
    """For vLLM's scripts, which set fields on the default parameters. A request checks them, and takes a copy."""

    def frozen_copy(self) -> SamplingParams:
        return SamplingParams(**msgspec.structs.asdict(self))


def check_bias_count(count: int, choices: int) -> None:
    if count > MAX_BIASES:
        raise RequestError.about("logit_bias", f"may hold at most {MAX_BIASES} entries")
    if count * choices > MAX_BIASES_IN_ALL:
        cause = f"has {count} entries for each of {choices} choices; the limit is {MAX_BIASES_IN_ALL} in all"
        raise RequestError.about("logit_bias", cause)


def _constraint_error(cause: str, key: str | None = None) -> RequestError:
    return RequestError.about("structured_outputs", cause, key=key)


def _error(name: str, cause: str, key: str | None) -> RequestError:
    """The message keeps `key`, which is never a client's text, when an API renames the field."""
    return RequestError.about(name, cause, wording=f"{{field}}.{key} {{cause}}" if key else "{field} {cause}")


def _is_pydantic_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def _number(
    name: str, value: Any, kind: type, optional: bool, test: Callable[[Any], bool], words: str, key: str | None = None
) -> Any:
    if value is None and optional:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real) or not test(value):
        noun = "an integer" if kind is int else "a number"
        raise _error(name, f"must be {noun} {words}, not {excerpt(value)}", key)
    return kind(value)


def _known_keys(name: str, given: Any, known: Collection[str]) -> dict[str, Any]:
    """An object's entries that are not None. One with another key is refused, unless it is switched off."""
    if not isinstance(given, Mapping):
        raise RequestError.about(name, f"must be an object, not {excerpt(given)}")
    for key, value in given.items():
        if key not in known and value is not None and value is not False:
            raise RequestError.about(name, f"does not support {excerpt(key)}; its keys are {', '.join(known)}")
    return {key: given[key] for key in known if given.get(key) is not None}


def _detection(given: Any) -> RepetitionDetectionParams | None:
    if given is None or isinstance(given, RepetitionDetectionParams):
        return given
    return RepetitionDetectionParams(**_known_keys("repetition_detection", given, _DETECTION_RANGES))


def _extra_args(given: Any) -> dict[str, Any] | None:
    """The keys of MinerU's and DeepSeek-OCR's logits processors for vLLM. MinerU's `debug` only asks it to log."""
    if given is None:
        return None
    name, ids = "extra_args", "whitelist_token_ids"
    known = _known_keys(name, given, (*_EXTRA_RANGES, ids, "debug"))
    extra = {key: _number(name, known[key], *rule, key=key) for key, rule in _EXTRA_RANGES.items() if key in known}
    if ids in known:
        extra[ids] = sorted(_token_ids(name, known[ids], MAX_WHITELIST, key=ids))
        if not all(0 <= token < 2**31 for token in extra[ids]):
            raise _error(name, "holds a token id that is out of range", ids)
    for key in ("window_size", ids):
        if extra.get(key) and "ngram_size" not in extra:
            raise _error(name, "needs ngram_size", key)
    return extra or None


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else stop if isinstance(stop, list | tuple | set) else (stop,)
    if len(stops) > MAX_STOP_STRINGS:
        raise RequestError.about("stop", f"may hold at most {MAX_STOP_STRINGS} strings")
    if not all(isinstance(text, str) and text for text in stops):
        raise RequestError.about("stop", "must be a string or a list of strings, none of them empty")
    if any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise RequestError.about("stop", f"strings may have at most {MAX_STOP_LENGTH} characters each")
    return tuple(stops)


def _prediction(given: Any) -> str | tuple[int, ...] | None:
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable | None):
        raise RequestError.about("prediction", "must be a string or token ids")
    if not isinstance(given, str):
        return _token_ids("prediction", given, MAX_PREDICTION) or None
    if len(given[: MAX_PREDICTION + 1].encode(errors="replace")) > MAX_PREDICTION:
        raise RequestError.about("prediction", f"may have at most {MAX_PREDICTION} bytes of text")
    return given or None


def _token_ids(name: str, given: Iterable[int] | None, most: int, key: str | None = None) -> tuple[int, ...]:
    try:
        ids = () if given is None else tuple(map(operator.index, islice(given, most + 1)))
    except TypeError:
        raise _error(name, "must hold integer token ids", key) from None
    if len(ids) > most:
        raise _error(name, f"may hold at most {most} token ids", key)
    return ids


def _logit_bias(bias: Any, choices: int) -> dict[int, float] | None:
    if not bias:
        return None
    if isinstance(bias, Mapping):
        check_bias_count(len(bias), choices)
        # Type by type, which is many times faster than value by value. The engine runs this again as it decodes.
        if all(issubclass(kind, Real) for kind in set(map(type, bias.values()))) and all(x == x for x in bias.values()):
            clamped = [100.0 if x > 100 else -100.0 if x < -100 else float(x) for x in bias.values()]
            return dict(zip(_token_ids("logit_bias", bias, MAX_BIASES), clamped, strict=True))
    raise RequestError.about("logit_bias", "must map token ids to numbers")
