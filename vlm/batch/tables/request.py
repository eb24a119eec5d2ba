"""The part of a request that is the same for every row."""

from collections.abc import Mapping
from typing import Any

import msgspec

from vlm.batch.tables.schema import Schema, load_schema
from vlm.chat.grammar.structured import text_rule
from vlm.errors import ConfigError, RequestError
from vlm.sampling_params import SamplingParams, StructuredOutputsParams

Sampling = SamplingParams | Mapping[str, Any]
_MODEL_MAY_SET = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def request_fields(sampling: Sampling | None, schema: Schema | None) -> dict[str, Any]:
    if isinstance(sampling, SamplingParams):
        given = msgspec.structs.asdict(sampling)
    elif isinstance(sampling, Mapping | None):
        given = {"temperature": 0.0, **(sampling or {})}
    else:
        raise ConfigError(f"sampling_params must be SamplingParams or a dict, not {type(sampling).__name__}")
    try:
        params = SamplingParams(**given)
        constraint = params.structured_outputs
        if schema is not None:
            if constraint is not None:
                raise ConfigError("give a schema or structured_outputs in sampling_params, not both")
            constraint = StructuredOutputsParams(json=load_schema(schema))
        elif constraint is not None and constraint.json is not None:
            constraint = msgspec.structs.replace(constraint, json=load_schema(constraint.json))
        if constraint is not None:
            text_rule(constraint)  # once, or every row would fail for the same reason
        values = msgspec.structs.asdict(params)
        values["structured_outputs"] = constraint
        params = SamplingParams(**values)  # built anew, so that the constraint is checked against the rest
        fields = msgspec.json.decode(msgspec.json.encode(params))
    except RequestError as error:
        raise ConfigError(str(error)) from None
    except (TypeError, UnicodeError) as error:
        raise ConfigError(f"sampling_params: {error}") from None
    for name in ("n", "logprobs", "prompt_logprobs"):
        if name in fields:
            raise ConfigError(f"a table has one reply for each row and no room for {name}; use a JSONL input")
    # A value that was asked for is sent even if it is the usual one, or the model's own default would replace it.
    return {name: getattr(params, name) for name in _MODEL_MAY_SET if name in given} | fields
