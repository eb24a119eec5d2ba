"""The text-only models: Llama and its relatives, which differ only in what `decoder_config` reads."""

from vlm.models.family import Family, decoder_config
from vlm.models.spec import ModelSpec


class Llama(Family):
    body_names = ("model",)

    def __init__(self, spec: ModelSpec) -> None:
        self.decoder = decoder_config(spec)
