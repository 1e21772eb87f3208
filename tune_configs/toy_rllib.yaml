description: RLlib's PPO on the 20-token toy task, five seeds
data:
  path: toy-20-ideal
  max_response: 11
policy:
  kind: hred
  width: 32
  embedding: 16
  uniform: true
reward:
  kind: toy
loss:
  per_token: true
rllib:
  algorithm: PPO
  options:
    lr: 0.004
    train_batch_size_per_learner: 512
    minibatch_size: 256
    num_epochs: 2
train:
  epochs: 3
  batch_size: 32
  evaluate_every: 20
  select: sampled_reward
  watch_collapse: false
search:
  seed: [0, 1, 2, 3, 4]
