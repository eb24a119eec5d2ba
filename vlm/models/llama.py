"""Text-only Llama and Mistral."""

from vlm.models.family import Family, decoder_config
from vlm.models.spec import ModelSpec


class Llama(Family):
    body_names = ("model",)

    def __init__(self, spec: ModelSpec) -> None:
        self.decoder = decoder_config(spec.config)
