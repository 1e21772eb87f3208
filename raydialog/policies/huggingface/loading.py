"""From a Hugging Face model's files to a policy."""

import warnings
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.utils import cached_file

from raydialog.config.policies import PretrainedSettings
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.errors import InputError
from raydialog.huggingface import (
    ADAPTER,
    auto_config,
    auto_model,
    loading,
    on_disk,
    quiet,
    read_json,
)
from raydialog.policies.flat import trained_parameters
from raydialog.policies.huggingface.agreement import UnsupportedError, fastest_policy, plain_policy
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.policies.huggingface.transformer import Transformer
from raydialog.policies.placement import Placement, choose_device, choose_precision

# peft imports the modules that these name, and a model's files must never run code.
_NAMES_CODE = ("auto_mapping", "megatron_config", "megatron_core")


def load_policy(
    settings: PretrainedSettings, tokenizer: Tokenizer, placement: Placement
) -> Transformer:
    device, use = choose_device(placement.device), placement.use
    precision = choose_precision(placement.precision, device)
    is_trained = use != "inference" and not settings.has_adapters
    options = {"dtype": torch.float32 if is_trained else precision, "device_map": {"": device}}
    if use == "sharding":
        # As it is stored, a model is only mapped from its files, and so takes no memory yet.
        model = _language_model(settings, {"dtype": "auto"})
    else:
        with _without_mapping():
            model = _language_model(settings, options)
    adapters = _adapters(model, settings)
    if settings.base:
        set_adapters(adapters, settings.source)
    for parameter in trained_parameters(model) if adapters else ():
        parameter.data = parameter.data.float()
    _check_tokens(model, settings, tokenizer)
    # cuDNN's attention compiles a kernel for each new shape, and every batch has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with quiet():
            model.generation_config = _generation_config(model, tokenizer.end)
            choose = plain_policy if use == "sharding" else fastest_policy
            policy = choose(model.eval(), adapters, tokenizer)
    except UnsupportedError as reason:
        kind = model.config.model_type
        raise InputError(f"{settings.model} ({kind}) can't be a policy: {reason}") from reason
    policy.precision = precision
    return policy


def merged_model(settings: PretrainedSettings, tokenizer: Tokenizer) -> Any:
    """A saved model as a plain transformers model in float32, with any adapters merged in."""
    model = _language_model(settings, {})
    if settings.base:
        set_adapters(adapters := _saved_adapters(model, settings.source), settings.source)
        model = adapters.merge_and_unload()
    model.generation_config = _generation_config(model, tokenizer.end)
    return model


def measure(settings: PretrainedSettings, tokenizer: Tokenizer) -> ModelSize:
    """A model's size, and a check of its settings, from a copy of it that has no weights."""
    name = settings.base or settings.source
    with on_disk(name, weights=False) as folder, loading(name), torch.device("meta"):
        config = auto_config(folder)
        auto_class = getattr(transformers, _auto_class(config))
        model = auto_class.from_config(config, trust_remote_code=False)
        _adapters(model, settings)
    _check_tokens(model, settings, tokenizer)
    return ModelSize.of(model)


def _auto_class(config: Any) -> str:
    return "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"


def _check_tokens(model: Any, settings: PretrainedSettings, tokenizer: Tokenizer) -> None:
    if tokenizer.size > len(model.get_input_embeddings().weight):
        raise InputError(f"{settings.model}: its tokeniser has tokens that the model lacks")


def _language_model(settings: PretrainedSettings, options: dict[str, Any]) -> Any:
    with on_disk(name := settings.base or settings.source) as folder:
        options = options | {"use_safetensors": True, "attn_implementation": "eager"}
        model, missing = auto_model(folder, _auto_class(auto_config(folder)), **options)
    if missing:
        raise InputError(f"{name} is not a trained language model: it has no {missing[0]}")
    if "://" in name:  # peft saves this as the adapters' base, and the copy is gone.
        model.name_or_path = model.config.name_or_path = name
    return model


def _without_mapping() -> AbstractContextManager[Any]:
    """Have transformers read each weight, as on Windows. A mapped file stays beside its copy."""

    def reading(*arguments: Any, **options: Any) -> Any:
        return safe_open(*arguments, **options | {"backend": "pread"})

    return patch("transformers.modeling_utils.safe_open", reading)


def _generation_config(model: Any, end: int) -> Any:
    """One with which transformers' `generate` writes our greedy reply, and stops where we do."""
    own, size = model.generation_config, len(model.get_input_embeddings().weight)
    ends = {token for token in np.ravel(own.eos_token_id).tolist() if token in range(size)}
    return transformers.GenerationConfig(
        eos_token_id=[end, *sorted(ends - {end})],
        pad_token_id=end if own.pad_token_id is None else own.pad_token_id,
        bos_token_id=own.bos_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
    )


def _adapters(model: Any, settings: PretrainedSettings) -> Any:
    """Add the saved adapter's layers to the model, or new ones, or none."""
    if settings.base:
        return _saved_adapters(model, settings.source)
    return _new_adapters(model, settings) if settings.lora else None


def _new_adapters(model: Any, settings: PretrainedSettings) -> Any:
    import peft

    targets = settings.lora_targets
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=settings.lora,
        lora_alpha=int(settings.lora_alpha)
        if settings.lora_alpha % 1 == 0
        else settings.lora_alpha,
        target_modules=targets if targets == "all-linear" else targets.split(","),
    )
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in targets.split(",") if targets != "all-linear" else ():
        if not any(name.endswith(f".{target}") for name in names):
            raise InputError(f"policy.lora_targets: {settings.model} has no layer named {target}")
    return _adapted(model, config)


def _saved_adapters(model: Any, name: str) -> Any:
    import peft

    saved = {k: v for k, v in (read_json(name, ADAPTER) or {}).items() if k not in _NAMES_CODE}
    with loading(name), warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_peft_type(**saved | {"inference_mode": False})
    if config.is_prompt_learning:
        raise InputError(f"{name} adds tokens to the prompt, and such adapters can't be trained")
    return _adapted(model, config)


def set_adapters(adapters: Any, name: str) -> None:
    """Give a model's adapters the weights that are saved under this name."""
    import peft

    with on_disk(name) as folder, loading(name), warnings.catch_warnings(action="ignore"):
        weights = load_file(cached_file(folder, "adapter_model.safetensors"))
        wanted = peft.get_peft_model_state_dict(adapters, save_embedding_layers=False)
        if not weights.keys() >= wanted.keys():
            raise InputError(f"{name}: its adapters don't fit {adapters.name_or_path}")
        if extra := sorted(weights.keys() - wanted.keys()):
            raise InputError(f"{name} also replaces {extra[0]}; merge it into its base with peft")
        peft.set_peft_model_state_dict(adapters, weights)


def _adapted(model: Any, config: Any) -> Any:
    import peft

    # It warns that it has noticed GPT-2's transposed weights.
    with loading(model.name_or_path), warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, config)
