description: The semantic loss on Frames, six values of α by five seeds
data:
  path: frames
reward:
  vectors: google-bert/bert-base-uncased
loss:
  alpha: 0.1
train:
  epochs: 20  # The paper trains for 100.
search:
  seed: [0, 1, 2, 3, 4]
  loss.alpha: [0, 0.01, 0.1, 1, 10, 100]
