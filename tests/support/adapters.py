"""Adapters that peft writes, with random values in place of training, and peft's answers with them."""

import warnings

import peft
import torch

from tests.support.oracle import Oracle


class Tuned(Oracle):
    """peft's model as it stands after training, unmerged. `tokens` resizes the embedding first."""

    def __init__(self, base, folder, tokens=None, strength=0.05, save_embedding_layers="auto", **options):
        super().__init__(base)
        torch.manual_seed(0)
        if tokens:
            self.model.resize_token_embeddings(tokens, mean_resizing=False)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
        with warnings.catch_warnings(action="ignore"):
            wrapped = peft.get_peft_model(self.model, config).eval()  # which changes `self.model` in place
            with torch.no_grad():
                for parameter in (parameter for parameter in wrapped.parameters() if parameter.requires_grad):
                    parameter += strength * torch.randn_like(parameter)
            wrapped.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
        self.folder = str(folder)


def save_adapter(base, folder, **options):
    """`options` are those of peft's LoraConfig."""
    return Tuned(base, folder, **options).folder
