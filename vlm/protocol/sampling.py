"""What chat and text completion requests share. The SDK checks the ranges of sampling fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import msgspec

from vlm.errors import RequestError
from vlm.protocol.common import Unsupported, check_model, convert, given_fields
from vlm.protocol.constraints import constraint_field, parse_constraint
from vlm.sampling_params import SamplingParams

_NOT_PASSED_AS_GIVEN = ("guided_decoding", "logit_bias", "logprobs", "structured_outputs")
SAMPLING_FIELDS = [name for name in SamplingParams.__struct_fields__ if name not in _NOT_PASSED_AS_GIVEN]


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
        sampling = {name: fields[name] for name in SAMPLING_FIELDS if name in fields}
        request = convert(fields | {"sampling": {}, "constraint_field": constraint_field(fields)}, cls)
        check_model(request.model, model_names)
        request.sampling.update(sampling)
        if name := request.constraint_field:
            with request.own_words():
                request.sampling["structured_outputs"] = parse_constraint(name, fields[name])
        request._check()
        return request

    @contextmanager
    def own_words(self) -> Iterator[None]:
        """Makes the SDK's errors name the fields that the client sent."""
        try:
            yield
        except RequestError as error:
            for ours, theirs in self._renamed().items():
                if ours != theirs and (error.param or "").startswith(ours):
                    path = rf"\b{ours}(\.(json_object|json|regex|choice|grammar)\b)?"
                    message, found = re.subn(path, theirs, str(error))
                    raise RequestError(message if found else f"{theirs}: {message}", theirs) from None
            raise

    def _renamed(self) -> dict[str, str]:
        return {"structured_outputs": self.constraint_field or "structured_outputs"}

    def _sampling_params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        return SamplingParams(**{**defaults, **self.sampling, "logit_bias": self.logit_bias, **overrides})

    def _check(self) -> None:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if self.stream and "prompt_logprobs" in self.sampling:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
