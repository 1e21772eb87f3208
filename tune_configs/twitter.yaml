description: HRED on your conversations (data.path), then a fitted ADEM (reward.path), with defences
data:
  path: twitter
  tokens: bpe
  max_context: 96
  max_response: 40
policy:
  kind: hred
  dropout: 0.2
reward:
  kind: adem  # reward.path names a folder from `raydialog adem fit`: a hardened ensemble.
loss:
  estimator: value_baseline
  pretrain_epochs: 10
  alpha: 3
  mle: 0  # Except where the ensemble disagrees. On every example it would cost variety.
  kl: 0.2
sampling:
  temperature: 0.6  # Nearer to greedy replies, so that the reward sees their loops.
train:
  epochs: 11
  batch_size: 32
  tuning_rate: 0.001
  select: sampled_reward
search:
  seed: [0, 1, 2]
  loss.alpha: [0, 3]
