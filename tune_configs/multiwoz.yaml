description: The semantic loss on MultiWOZ, where the paper found that it doesn't help
data:
  path: multiwoz
reward:
  vectors: google-bert/bert-base-uncased
loss:
  alpha: 0.1
train:
  epochs: 10
search:
  seed: [0, 1, 2, 3, 4]
  loss.alpha: [0, 0.1]
