"""A PEFT adapter in the reference: its tokenizer and processor for transformers, and its weights through peft."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlm.checkpoint.files import read_json
from vlm.checkpoint.spec import ModelSpec
from vlm.errors import ConfigError
from vlm.verify.reference_rounding import untie_head

_TOKENIZER = ("tokenizer*", "tekken.json", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json")


def require_peft() -> None:
    if not find_spec("peft"):
        raise ConfigError(
            "the reference loads an adapter through peft, which is not installed; pip install peft, "
            "or name a copy with the adapter merged in --reference"
        )


def link_files(spec: ModelSpec, folder: Path) -> str:
    """Fill a new folder with the base's files, and the adapter's tokenizer, template and processor where it has them.

    transformers reads all of those from one folder, and would itself load an adapter that it found there.
    """
    assert spec.adapter
    base, adapter = Path(spec.folder), Path(spec.adapter.folder)
    files = {path.name: path for path in base.iterdir() if not path.name.startswith("adapter_")}

    def take(*patterns: str) -> None:
        for pattern in patterns:
            for path in base.glob(pattern):
                files.pop(path.name, None)
            files.update({path.name: path for path in adapter.glob(pattern)})

    if own_tokenizer := spec.tokenizer_folder == spec.adapter.folder:
        take(*_TOKENIZER)
    in_tokenizer = own_tokenizer and read_json(adapter / "tokenizer_config.json").get("chat_template")
    if in_tokenizer or any(adapter.glob("chat_template.*")):
        take("chat_template.*")
    if spec.adapter.processor_folder == spec.adapter.folder:
        take("processor_config.json", "preprocessor_config.json")
    if (adapter / "video_preprocessor_config.json").is_file():
        take("video_preprocessor_config.json")
    folder.mkdir()
    for name, path in files.items():
        (folder / name).symlink_to(path.absolute())
    return str(folder)


def apply_adapter(model: Any, spec: ModelSpec, merge: bool) -> str:
    """Change transformers' model in place, and return what the report should say. Rounding needs a `merge`."""
    import peft

    assert spec.adapter
    if spec.vocab_size != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(spec.vocab_size, mean_resizing=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuned = peft.PeftModel.from_pretrained(model, spec.adapter.folder, torch_device="cpu").eval()
        for message in (str(warning.message) for warning in caught):
            if " adapter keys" in message:  # missing or unexpected ones
                raise ConfigError(f"peft loads only part of {spec.adapter.name}: {message[:300]}")
        if merge:
            if any(
                hasattr(table, "base_layer") for table in (model.get_input_embeddings(), model.get_output_embeddings())
            ):
                untie_head(model)  # or peft would merge each one's change into both
            tuned.merge_and_unload()
    return f"The reference has the adapter {'merged' if merge else 'applied, unmerged,'} by peft {peft.__version__}."
