description: Exploring on MultiWOZ by masking words at random, freely or among the plausible ones
data:
  path: multiwoz
reward:
  vectors: google-bert/bert-base-uncased
loss:
  alpha: 0.1
sampling:
  mask: 0.3
train:
  epochs: 10
search:
  seed: [0, 1, 2]
  sampling.mask: [0, 0.1, 0.3]
  # 0 is the paper's masking. Above it, a hidden word gives way only to one that the model finds
  # at least a tenth as likely as its favourite, which keeps replies well-formed.
  sampling.min_p: [0, 0.1]
