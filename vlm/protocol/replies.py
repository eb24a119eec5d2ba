"""The parts that chat and text completions share."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from vlm.outputs import RequestOutput

Json = dict[str, Any]


def header(id_prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(outputs: Sequence[RequestOutput], generated: int | None = None) -> Json:
    if generated is None:
        generated = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    details = {
        "cached_tokens": sum(output.num_cached_tokens for output in outputs),
        "image_tokens": sum(sum(output.image_tokens) for output in outputs),
    }
    prompt = sum(len(output.prompt_token_ids) for output in outputs)
    return counts(prompt, generated) | {"prompt_tokens_details": details}


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
