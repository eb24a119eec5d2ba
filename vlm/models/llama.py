"""The text-only models: Llama and its relatives, which differ only in what `decoder_config` reads."""

from vlm.checkpoint.spec import ModelSpec
from vlm.models.family import Family, decoder_config


class Llama(Family):
    body_names = ("model",)

    def __init__(self, spec: ModelSpec) -> None:
        self.decoder = decoder_config(spec)
