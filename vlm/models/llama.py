"""Text-only Llama and Mistral."""

from vlm.models.family import Family, decoder_config
from vlm.models.spec import ModelSpec
from vlm.parallel.loader import Loader
from vlm.text.decoder import Decoder


class Llama(Family):
    def __init__(self, spec: ModelSpec) -> None:
        self.decoder = decoder_config(spec.config)

    def load_decoder(self, loader: Loader) -> Decoder:
        return Decoder(loader, self.decoder, body=["model"], head=["lm_head"])
