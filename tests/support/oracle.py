"""transformers' answer to a conversation, in float32, from the reference that `vlm verify` uses."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from tests.support.same import Trace, assert_same
from vlm.config import VideoSampling
from vlm.verify.reference_model import ReferenceModel, reference_settings
from vlm.verify.reference_prompts import ReferencePrompts


class Oracle:
    def __init__(self, model):
        folder = model if Path(model).is_dir() else Path(hf_hub_download(model, "config.json")).parent
        settings = reference_settings(str(folder))
        self._prompts = ReferencePrompts(str(model), settings)
        self._reference = ReferenceModel(str(model), settings, "float32")
        self.model, self.tokenizer = self._reference.model, self._prompts.tokenizer

    def check(self, output, messages, dtype="float32", max_edge=None, **sampling):
        """Assert that a greedy reply has transformers' prompt ids, logprobs and tokens."""
        prompt, pixels = self.inputs(messages, max_edge, **sampling)
        assert output.prompt_token_ids == prompt
        # Each position's best token given our reply so far, which is greedy decoding in one pass.
        reply = list(output.outputs[0].token_ids)
        logprobs = self.logprobs(prompt, reply[:-1], pixels)[-len(reply) :]
        assert_same(output, Trace(logprobs.argmax(1).tolist(), list(logprobs), forced=True), dtype)

    def inputs(self, messages, max_edge=None, **sampling):
        """Prompt ids, and the model's image arguments."""
        inputs = self._prompts.inputs(messages, max_edge, VideoSampling(**sampling))
        return inputs.token_ids, inputs.arguments

    @torch.no_grad()
    def logprobs(self, prompt, reply, pixels):
        """After every token of the prompt and the reply."""
        first = self._reference.forward(prompt, pixels, use_cache=True)
        logits = [first.logits[0]]
        if reply:
            # Embeddings go in for the reply, since transformers would take a sampled image token for a slot.
            embedded = self.model.get_input_embeddings()(torch.tensor([reply]))
            name = "cache" if "cache" in first else "past_key_values"  # a GPU machine's transformers may be older
            arguments, decoder = {name: first[name]}, self.model.get_decoder()
            if getattr(decoder, "hidden_size_per_layer_input", 0):
                arguments["per_layer_inputs"] = decoder.get_per_layer_inputs(torch.tensor([reply]), None)
            logits.append(self.model(inputs_embeds=embedded, **arguments).logits[0])
        return torch.cat(logits).log_softmax(1)
