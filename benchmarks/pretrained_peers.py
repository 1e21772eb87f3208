"""What a user would otherwise run on a pretrained model: TRL's GRPOTrainer, or their own loop.

    python -m benchmarks.pretrained_peers trl|plain JOB.json

Nothing here imports raydialog. Each step's seconds and generated tokens are written to the job.
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional


@dataclass
class Job:
    model: str
    batches: list[list[dict[str, str]]]
    """Each step's prompts, with their references."""
    group: int
    limit: int
    learning_rate: float
    bf16: bool
    lora: int | None
    kl: float
    device: str
    seconds: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    @property
    def adapters(self) -> Any:
        options = {"lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        return peft.LoraConfig(r=self.lora, **options) if self.lora else None

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Job":
        return cls(**json.loads(path.read_text()))


def length_reward(response: str, reference: str) -> float:
    lengths = len(response.split()), len(reference.split())
    return min(lengths) / max(*lengths, 1)


def run_trl(job: Job) -> None:
    import datasets
    import trl

    def reward(
        completions: list[str], completion_ids: list[list[int]], reference: list[str], **_: Any
    ) -> list[float]:
        job.tokens.append(sum(map(len, completion_ids)))
        return list(map(length_reward, completions, reference, strict=True))

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            job.seconds.append(time.perf_counter() - self.began)

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            max_steps=len(job.batches),
            per_device_train_batch_size=len(job.batches[0]) * job.group,
            num_generations=job.group,
            max_completion_length=job.limit,
            learning_rate=job.learning_rate,
            beta=job.kl,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            # The rest differ from its defaults, to make it faster on a CPU.
            bf16=job.bf16,
            model_init_kwargs={"dtype": torch.bfloat16 if job.bf16 else torch.float32},
            disable_dropout=True,
            gradient_checkpointing=False,
            pad_to_multiple_of=None,
            optim="adamw_torch_fused",
        )
        prompts = datasets.Dataset.from_list([row for batch in job.batches for row in batch])
        options = {"callbacks": [Timer()], "peft_config": job.adapters}
        trl.GRPOTrainer(job.model, reward, config, prompts, **options).train()


def run_plain(job: Job) -> None:
    """`generate`, then one forward pass with logits for the responses only, and fused Adam."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    dtype = torch.bfloat16 if job.bf16 and job.lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, dtype=dtype, device_map=job.device
    )
    model = (peft.get_peft_model(model, job.adapters) if job.lora else model).eval()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.Adam(trained, job.learning_rate, fused=True)
    autocast = partial(torch.autocast, job.device, torch.bfloat16, job.bf16)

    def log_probs(tokens: Tensor, mask: Tensor, kept: int) -> Tensor:
        with autocast():
            logits = model(
                tokens[:, :-1],
                attention_mask=mask,
                position_ids=(mask.cumsum(dim=1) - 1).clamp_min(0),
                logits_to_keep=kept,
                use_cache=False,
            ).logits
        targets = tokens[:, -kept:].flatten()
        nll = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        return -nll.view(-1, kept)

    for batch in job.batches:
        began, rows = time.perf_counter(), [row for row in batch for _ in range(job.group)]
        prompts = [row["prompt"] for row in rows]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(job.device)
        with autocast():
            tokens = model.generate(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                do_sample=True,
                top_k=0,
                max_new_tokens=job.limit,
                pad_token_id=tokenizer.pad_token_id,
            )
        responses = tokens[:, inputs["input_ids"].shape[1] :]
        ends = (responses == tokenizer.eos_token_id).long()
        real = ends.cumsum(dim=1) - ends == 0
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        rewards = list(map(length_reward, texts, (row["reference"] for row in rows), strict=True))
        grouped = torch.tensor(rewards, device=job.device).view(-1, job.group)
        advantages = (grouped - grouped.mean(1, True)) / (grouped.std(1, keepdim=True) + 1e-4)
        read = tokens, torch.cat([inputs["attention_mask"], real], dim=1)[:, :-1], real.shape[1]
        if job.kl:
            with torch.no_grad(), model.disable_adapter():
                reference = log_probs(*read)
        own = log_probs(*read)
        losses = -own * advantages.view(-1, 1)
        if job.kl:
            kl = (reference - own).exp() - (reference - own) - 1
            losses = losses + job.kl * kl * (own - own.detach()).exp()
        ((losses * real).sum() / real.sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        job.tokens.append(int(real.sum()))  # Which also waits for a GPU.
        job.seconds.append(time.perf_counter() - began)


if __name__ == "__main__":
    torch.manual_seed(0)
    job = Job.read(path := Path(sys.argv[2]))
    {"trl": run_trl, "plain": run_plain}[sys.argv[1]](job)
    job.write(path)
