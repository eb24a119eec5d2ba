"""Mistral 3."""

from vlm.errors import ConfigError
from vlm.models.pixtral import Pixtral
from vlm.models.spec import ModelSpec


class Mistral3(Pixtral):
    def __init__(self, spec: ModelSpec) -> None:
        raise ConfigError("the model type 'mistral3' is not supported")
