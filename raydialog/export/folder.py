"""Writing a trained model as a folder that needs neither raydialog, peft nor its base model."""

import os
from pathlib import Path

from safetensors import SafetensorError

from raydialog.config.policies import PretrainedSettings
from raydialog.data.tokenizers import vocabulary
from raydialog.errors import InputError
from raydialog.export.model_card import model_card
from raydialog.export.staging import check_is_empty, stage_files
from raydialog.huggingface import quiet
from raydialog.policies.model_folder import ModelFolder
from raydialog.storage import reason, user_path


def export(source: str | os.PathLike[str], out: str, dtype: str = "float32") -> Path:
    """Write the model with any adapters merged in, its tokeniser and a model card into `out`."""
    saved, target = ModelFolder.read(source), _free_folder(out)
    if not isinstance(settings := saved.card.policy, PretrainedSettings):
        raise InputError(
            f"{source} is an {settings.kind} model, which transformers and servers can't open; "
            "use it with raydialog chat, generate or load. Only a model that was trained from a "
            "policy.model can be exported"
        )
    import torch

    from raydialog.policies.huggingface.loading import merged_model

    model = merged_model(settings, tokenizer := saved.tokenizer())
    model.generation_config.update(do_sample=False, max_new_tokens=saved.card.data.max_response)
    files = {name: data for name, data in tokenizer.files().items() if name != vocabulary.FILE}
    files["README.md"] = model_card(saved, model.config.is_encoder_decoder).encode()
    try:
        with stage_files(target) as staging_directory, quiet():
            model.to(getattr(torch, dtype)).save_pretrained(staging_directory)
            for name, content in files.items():
                (staging_directory / name).write_bytes(content)
            # safetensors lets only the owner read its files, and a server may run as another user.
            readable_mode = (staging_directory / "README.md").stat().st_mode
            for file in staging_directory.iterdir():
                file.chmod(readable_mode)
    except (OSError, SafetensorError) as error:
        problem = reason(error) if isinstance(error, OSError) else error
        raise InputError(f"can't write to {out}: {problem}") from None
    return target


def _free_folder(out: str) -> Path:
    if "://" in out:
        raise InputError(f"--out {out}: export to a folder on this machine, and upload that")
    check_is_empty(target := user_path(out))
    return target
