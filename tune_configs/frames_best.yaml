description: Our own recipe for Frames, a copying LSTM rewarded for specific replies, and its control
data:
  path: frames
policy:
  copying: true
  dropout: 0.2
reward:
  kind: sum
  parts:  # More specificity gives more distinct-2 and less BLEU.
    specificity: {kind: specificity, weight: 1.55}
    words: {kind: overlap, weight: 5}
    phrases: {kind: overlap, order: 2, weight: 10}
    length: {kind: length, weight: 4.5}
loss:
  pretrain_epochs: 10
  alpha: 4.5
  estimator: reinforce
  per_token: true
  discount: 0.5
sampling:
  temperature: 0.6  # Near to the greedy replies, which are what is judged.
train:
  epochs: 13
  tuning_rate: 0.0003  # At 0.001 it learns to pad replies with one string of rare bigrams.
  evaluate_every: 300
  select: reward
search:
  seed: [0, 1, 2]
  loss.alpha: [0, 4.5]
