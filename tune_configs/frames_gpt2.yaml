description: GRPO on all of distilgpt2's weights, for replies as long as Frames' own
data:
  path: frames
  max_context: 96
  max_response: 32
policy:
  kind: pretrained
  model: distilbert/distilgpt2
reward:
  kind: length
loss:
  estimator: grpo
  group: 4
  mle: 0
  alpha: 1
  kl: 0
train:
  batch_size: 4
  epochs: 20
  max_steps: 200
  evaluate_every: 50
  test_pairs: 128
  select: sampled_reward
