description: A sweep against a weak reward model, with a strong one as a check
data:
  path: frames
  max_context: 32
  max_response: 24
reward:
  kind: reward_model
  model: ./weak  # Both folders are from `raydialog reward-model fit`.
checks:
  strong: {kind: reward_model, model: ./strong}
loss:  # With no MLE and no KL, nothing holds the policy near train.start_from.
  estimator: grpo
  group: 4
  alpha: 1
  mle: 0
  kl: 0
train:
  batch_size: 8
  learning_rate: 0.002
  max_steps: 200
  evaluate_every: 50
  evaluate_pairs: 64
  test_pairs: 64
  select: sampled_reward
  watch_collapse: false  # So that it is left to the check to object.
actors:
  samplers: 0
search:
  seed: [0, 1, 2]
