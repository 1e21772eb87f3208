"""The names of TRL's and peft's arguments, for the error about an unknown key."""

TRL_EQUIVALENTS = {
    "per_device_train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.micro_batches",
    "num_generations": "loss.group",
    "max_completion_length": "data.max_response",
    "max_prompt_length": "data.max_context",
    "beta": "loss.kl",
    "epsilon": "loss.clip",
    "num_iterations": "loss.passes",
    "entropy_coef": "loss.entropy",
    "temperature": "sampling.temperature",
    "num_train_epochs": "train.epochs",
    "eval_steps": "train.evaluate_every",
    "lr_scheduler_type": "train.lr_schedule",
    "reward_weights": "reward.parts.NAME.weight",
    "chat_template_kwargs": "policy.template",
    "model_name_or_path": "policy.model",
    "r": "policy.lora",
    "lora_r": "policy.lora",
    "target_modules": "policy.lora_targets",
    "lora_target_modules": "policy.lora_targets",
    "bf16": "train.precision",
    "output_dir": "--out",
}
"""Our setting for each argument. docs/trl.md has the same table."""

UNSUPPORTED_TRL_PREFIXES = (
    *("epsilon_high", "delta", "loss_type", "scale_rewards", "importance_sampling_level"),
    *("mask_truncated_completions", "multi_objective_aggregation", "use_bias_correction_kl"),
    *("top_entropy_quantile", "off_policy_mask_threshold", "use_adaptive_entropy", "sapo_"),
    *("vespo_", "entropy_coef_", "entropy_target", "sync_ref_model", "ref_model_", "use_vllm"),
    *("vllm_", "use_transformers_", "generation_", "steps_per_generation", "repetition_penalty"),
    *("num_generations_eval", "max_tool_calling_iterations", "log_completions", "shuffle_dataset"),
    *("model_init_kwargs", "trust_remote_code", "disable_dropout", "lora_dropout", "fp16"),
    *("gradient_checkpointing", "per_device_eval_batch_size", "warmup_ratio", "adam_", "optim"),
    *("save_steps", "save_strategy", "eval_strategy", "logging_steps", "push_to_hub"),
)
"""The beginnings of the arguments that have no equivalent."""
