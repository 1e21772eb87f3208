description: RLOO with MLE and KL on LoRA adapters of flan-t5-small, for words shared with Frames' replies
data:
  path: frames
  max_context: 96
  max_response: 32
policy:
  kind: pretrained
  model: google/flan-t5-small
  lora: 8
reward:
  kind: overlap
loss:
  estimator: leave_one_out
  group: 4
  alpha: 1
  mle: 1
  kl: 0.01
train:
  batch_size: 4
  epochs: 20
  max_steps: 200
  evaluate_every: 50
  test_pairs: 128
  select: sampled_reward
