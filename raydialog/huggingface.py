"""Loading Hugging Face models and tokenisers: quietly, and without running any code of theirs."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raydialog.errors import InputError
from raydialog.storage import Location, portable_name, user_path

SUFFIXES = (".json", ".jinja", ".safetensors")
"""The endings of the files that make up a model."""
ADAPTER = "adapter_config.json"
# Past any of these, a model has no positions or stops attending to everything before.
_WINDOWS = ("max_position_embeddings", "n_positions", "sliding_window", "attention_chunk_size")


def read_json(name: str, file: str) -> dict[str, Any] | None:
    """One of a model's JSON files, or None if there is none to be had. It needs no transformers."""
    try:
        content = _file_of(name, file).read()
    except InputError:
        raise
    except Exception:  # Loading the model will say what is wrong with its name.
        return None
    try:
        return dict(json.loads(content))
    except ValueError, TypeError:
        raise InputError(f"{name}: its {file} is damaged") from None


def base_of(name: str) -> str | None:
    """The model that a peft adapter adapts, or None if this is no adapter."""
    if (adapter := read_json(name, ADAPTER)) is None:
        return None
    if not isinstance(base := adapter.get("base_model_name_or_path"), str) or not base:
        raise InputError(f"{name}: its {ADAPTER} names no base_model_name_or_path")
    return portable_name(base)


def is_weights(file: str) -> bool:
    """Whether this names the weights of a model or an adapter, or a shard of them."""
    return file.startswith(("model", "adapter_model")) and file.endswith(".safetensors")


def weight_files(name: str) -> list[Location]:
    """The files of a model's or an adapter's weights. Those on the hub are downloaded."""
    if read_json(name, ADAPTER) is not None:
        files = ["adapter_model.safetensors"]
    else:
        index = read_json(name, "model.safetensors.index.json") or {}
        files = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    with loading(name):
        found = [_file_of(name, file) for file in files]
    for file in (file for file in found if not file.exists()):
        raise InputError(f"{name} has no {file.name}, and only safetensors weights are opened")
    return found


def _file_of(name: str, file: str) -> Location:
    if "://" in name or os.path.isdir(user_path(name)):  # noqa: PTH112 (never raises)
        return Location.of(name) / file
    from huggingface_hub import hf_hub_download

    return Location.of(hf_hub_download(name, file))


def window_of(config: Mapping[str, Any]) -> int | None:
    """How many tokens a model attends to at most, going by its config."""
    config = config.get("text_config") or config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    # LongRoPE treats every position differently once any in the batch is past this.
    is_long = "longrope" in (rope.get("rope_type"), rope.get("type"))
    long = is_long and {**config, **rope}.get("original_max_position_embeddings")
    unused = "sliding_window" if config.get("use_sliding_window") is False else None
    sizes = [long, *(config.get(name) for name in _WINDOWS if name != unused)]
    return min((size for size in sizes if type(size) is int and size > 0), default=None)


@contextmanager
def on_disk(name: str, weights: bool = True) -> Iterator[str]:
    """Give a name that `from_pretrained` can open. A remote folder is copied for the while."""
    if "://" not in name:
        yield portable_name(name)
        return
    location = Location.of(name)
    with tempfile.TemporaryDirectory() as folder:
        for file in location.names():
            if file.endswith(SUFFIXES) and (weights or not file.endswith(".safetensors")):
                (location / file).copy_to(Location.of(folder) / file)
        yield folder


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn whatever goes wrong inside into one line that names the model."""
    try:
        with quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # transformers, the hub and safetensors each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: can't load this Hugging Face model: {reason}") from error


def auto_config(name: str) -> Any:
    import transformers

    with loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def auto_model(name: str, auto_class: str, **options: Any) -> tuple[Any, list[str]]:
    """The model, by default in float32, and the names of the weights that its checkpoint lacks."""
    import torch
    import transformers

    options = {"dtype": torch.float32} | options
    # Weights that a checkpoint lacks are drawn at random, which must not move our seed.
    with loading(name), torch.random.fork_rng(devices=[]):
        model, report = getattr(transformers, auto_class).from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **options
        )
    return model, sorted(report["missing_keys"])


def auto_tokenizer(name: str) -> Any:
    import transformers

    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files")
    return tokenizer


def saved_files(save_pretrained: Callable[[str], object]) -> dict[str, bytes]:
    """What a model or tokeniser writes into the folder that it is given."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        save_pretrained(folder)
        files = sorted(Path(folder).iterdir())
        return {file.name: file.read_bytes() for file in files if file.suffix in SUFFIXES}


def load_pretrained(name: str, *, classifier: bool = False) -> tuple[Any, Any]:
    """A tokenizer and a frozen float32 model: a sequence classifier, or else an encoder."""
    auto_class = "AutoModelForSequenceClassification" if classifier else "AutoModel"
    model, lacking = auto_model(name, auto_class)
    unused = () if classifier else ("pooler.", "decoder.")
    if missing := [key for key in lacking if not key.startswith(unused)]:
        kind = "sequence classifier" if classifier else "encoder"
        raise InputError(f"{name} is not a trained {kind}: it has no {missing[0]}")
    if model.config.is_encoder_decoder and not classifier:
        model = model.get_encoder()
    return auto_tokenizer(name), model.eval().requires_grad_(False)
