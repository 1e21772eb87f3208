description: RLlib's PPO on Frames with the semantic reward, after MLE pre-training, three seeds
data:
  path: frames
reward:
  vectors: google-bert/bert-base-uncased
loss:
  pretrain_epochs: 4
rllib:
  algorithm: PPO
  options:
    lr: 0.0002
    train_batch_size_per_learner: 2240  # 40 tokens from each of the 56 environments.
    minibatch_size: 560
    num_epochs: 2
train:
  epochs: 5
  evaluate_every: 50
  select: sampled_reward
search:
  seed: [0, 1, 2]
