"""The files of a published model, from Hugging Face's hub or from a folder."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download


def file_of(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def configuration(model, architecture, name="config.json"):
    """Refuses a model that differs from `architecture` in any of its entries."""
    config = json.loads(file_of(model, name).read_bytes())
    for entry, value in architecture.items():
        if config.get(entry, value) != value:
            raise ValueError(f"{model} has {entry} = {config[entry]!r}, and {value!r} is needed")
    return config
