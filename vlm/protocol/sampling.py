"""What chat and text completion requests share. The SDK checks the ranges of sampling fields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Self

import msgspec

from vlm.chat.grammar.structured import LenientSchema
from vlm.errors import RequestError
from vlm.protocol.common import Unsupported, check_model, convert, given_fields
from vlm.sampling_params import SamplingParams, StructuredOutputsParams

_NOT_PASSED_AS_GIVEN = ("guided_decoding", "logit_bias", "logprobs", "prediction", "structured_outputs")
# From each field's name in a request to its keyword in SamplingParams.
SAMPLING_FIELDS = {
    name: keyword
    for name, keyword in zip(SamplingParams.__struct_encode_fields__, SamplingParams.__struct_fields__, strict=True)
    if name not in _NOT_PASSED_AS_GIVEN
}
# vLLM's former fields, each with its key in structured_outputs.
_GUIDED_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingRequest(msgspec.Struct, frozen=True, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_decoding": (),
        "guided_whitespace_pattern": (),
        "logits_processors": ([],),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True,),
        "structural_tag": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        # llama.cpp's samplers. Settings such as dry_base and mirostat_tau do nothing while these are off.
        "adaptive_target": (-1,),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "samplers": ([],),
        "tfs_z": (1,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
        # Other engines' guards against repetition.
        "bad_words_ids": ([],),
        "custom_logit_processor": (),
        "encoder_no_repeat_ngram_size": (0,),
        "encoder_repetition_penalty": (1,),
        "extra_args": ({},),  # the SDK's name for vllm_xargs
        "penalty_alpha": (0,),
        "repetition_penalty_range": (0,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    logit_bias: dict[int, float] | None = None
    priority: int = 0
    cache_salt: str | None = None
    sampling: dict[str, Any]
    """The fields that go to SamplingParams as they are."""
    constraint_field: str | None
    """The client's name for what the SDK calls structured_outputs."""

    @classmethod
    def parse(cls, body: Any, model_names: Sequence[str]) -> Self:
        """`body` is decoded JSON. A null field counts as left out, and unknown fields are ignored."""
        fields = given_fields(body, cls.unsupported)
        sampling = {keyword: fields[name] for name, keyword in SAMPLING_FIELDS.items() if name in fields}
        request = convert(fields | {"sampling": {}, "constraint_field": _constraint_field(fields)}, cls)
        check_model(request.model, model_names)
        request.sampling.update(sampling)
        if name := request.constraint_field:
            with request.client_field_names():
                request.sampling["structured_outputs"] = _parse_constraint(name, fields[name])
        request._check()
        return request

    @contextmanager
    def client_field_names(self) -> Iterator[None]:
        """Report the SDK's errors under the fields that the client sent."""
        try:
            yield
        except RequestError as error:
            field = self._client_fields().get(error.param or "")
            if field and field != error.param:
                raise error.for_field(field) from None
            raise

    def _client_fields(self) -> dict[str, str]:
        """This request's name for each SDK field that it may spell differently."""
        return {"structured_outputs": self.constraint_field or "structured_outputs", "extra_args": "vllm_xargs"}

    def _sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        return SamplingParams(**{**defaults, **self.sampling, "logit_bias": self.logit_bias, **overrides})

    def _check(self) -> None:
        """Refuse fields that do not go together."""
        if self.stream and "prompt_logprobs" in self.sampling:
            raise RequestError.about("prompt_logprobs", "cannot be streamed")


class JsonSchemaFormat(msgspec.Struct, frozen=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # whether a schema that can only be enforced in part is refused


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema: Any = None  # where other servers take it

    def __post_init__(self) -> None:
        if self.type != "json_schema" and (self.json_schema or self.schema is not None):
            raise ValueError(f"the type {self.type} takes no schema; use the type json_schema, with json_schema.schema")


def _constraint_field(fields: Mapping[str, Any]) -> str | None:
    """The one field that constrains the reply, if any does."""
    names = [name for name in ("structured_outputs", *_GUIDED_FIELDS) if name in fields]
    if convert(fields.get("response_format", {"type": "text"}), ResponseFormat, "response_format").type != "text":
        names.insert(0, "response_format")
    if len(names) > 1:
        raise RequestError(f"{names[0]} and {names[1]} cannot be used together", names[0])
    return names[0] if names else None


def _parse_constraint(name: str, value: Any) -> StructuredOutputsParams:
    if name == "response_format":
        return _from_response_format(convert(value, ResponseFormat, name))
    options = {_GUIDED_FIELDS[name]: value} if name in _GUIDED_FIELDS else convert(value, dict[str, Any], name)
    known = StructuredOutputsParams.__struct_fields__
    for key, item in options.items():
        # vLLM's clients send its other options too, switched off.
        if key not in known and item is not None and item is not False:
            raise RequestError.about(name, "is not supported", key=key[:64])
    return StructuredOutputsParams(**{key: options[key] for key in known if options.get(key) is not None})


def _from_response_format(given: ResponseFormat) -> StructuredOutputsParams:
    if given.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if given.json_schema is None:
        raise RequestError.about("response_format.json_schema", "is required")
    if given.json_schema.schema is None:
        if given.schema is not None:
            raise RequestError.about("response_format.schema", "belongs in response_format.json_schema")
        return StructuredOutputsParams(json_object=True)
    schema = given.json_schema.schema
    return StructuredOutputsParams(json=schema if given.json_schema.strict else LenientSchema(schema))
