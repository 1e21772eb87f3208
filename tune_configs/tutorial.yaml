description: LoRA on a small chat model, for your own chats and reward function
data:
  path: demo
  max_context: 512
  max_response: 32
policy:
  kind: pretrained
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: 8
reward:
  kind: overlap
loss:
  estimator: grpo
  group: 4
  alpha: 1
  mle: 0.2
  kl: 0.02
train:
  batch_size: 4
  epochs: 20
  max_steps: 20
  evaluate_every: 10
  evaluate_pairs: 32
  test_pairs: 32
actors:
  samplers: 0
