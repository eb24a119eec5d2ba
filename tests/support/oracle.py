"""transformers' answer to a conversation, in float32."""

import torch
import transformers

from tests.support.same import Trace, assert_same


class Oracle:
    def __init__(self, model):
        self.kind = transformers.AutoConfig.from_pretrained(model).model_type
        has_images = self.kind in ("idefics3", "llava")
        auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(model, dtype=torch.float32, experts_implementation="eager").eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        if self.kind == "idefics3":
            self.processor = transformers.Idefics3Processor.from_pretrained(model)
            # Where torchvision is installed it would resize, to other pixels.
            self.processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(model)
        elif self.kind == "llava":
            self.processor = transformers.PixtralImageProcessorPil.from_pretrained(model)

    def check(self, output, messages, dtype="float32", max_edge=None):
        """Assert that a greedy reply has transformers' prompt ids, logprobs and tokens."""
        prompt, pixels = self.inputs(messages, max_edge)
        assert output.prompt_token_ids == prompt
        # Each position's best token given our reply so far, which is greedy decoding in one pass.
        reply = list(output.outputs[0].token_ids)
        logprobs = self.logprobs(prompt, reply[:-1], pixels)[-len(reply) :]
        assert_same(output, Trace(logprobs.argmax(1).tolist(), list(logprobs)), dtype)

    @torch.no_grad()
    def logprobs(self, prompt, reply, pixels):
        """After every token of the prompt and the reply."""
        # Embeddings go in for the reply, since transformers would take a sampled image token for a slot.
        first = self.model(input_ids=torch.tensor([prompt]), **pixels, use_cache=True)
        logits = [first.logits[0]]
        if reply:
            embedded = self.model.get_input_embeddings()(torch.tensor([reply]))
            name = "cache" if "cache" in first else "past_key_values"  # a GPU machine's transformers may be older
            logits.append(self.model(inputs_embeds=embedded, **{name: first[name]}).logits[0])
        return torch.cat(logits).log_softmax(1)

    def inputs(self, messages, max_edge=None):
        """Prompt ids, and the model's image arguments."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image_pil"] for part in parts if part["type"] == "image_pil"]
        size = {"size": {"longest_edge": max_edge}} if max_edge else {}
        templated = self.processor if self.kind == "idefics3" else self.tokenizer
        text = templated.apply_chat_template(_as_templates_read(messages), tokenize=False, add_generation_prompt=True)
        if not images:
            return self.tokenizer.encode(text, add_special_tokens=False), {}
        if self.kind == "idefics3":
            batch = dict(self.processor(text=text, images=images, return_tensors="pt", **size))
            return batch["input_ids"][0].tolist(), {key: batch[key] for key in ("pixel_values", "pixel_attention_mask")}
        # PixtralProcessor needs torchvision, so the placeholders are expanded here.
        pixels = dict(self.processor(images, return_tensors="pt", **size))
        expanded, *rest = text.split("[IMG]")
        for (height, width), after in zip(pixels["image_sizes"].tolist(), rest, strict=True):
            expanded += "[IMG_BREAK]".join(["[IMG]" * (width // 16)] * (height // 16)) + "[IMG_END]" + after
        return self.tokenizer.encode(expanded, add_special_tokens=False), pixels


def _as_templates_read(messages):
    def part_of(part):
        return {"type": "image"} if part["type"] == "image_pil" else part | {"content": part["text"]}

    return [
        message | {"content": list(map(part_of, message["content"]))}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]
