description: The semantic loss on Frames with BERT, GloVe and fastText vectors
data:
  path: frames
reward:
  vectors: google-bert/bert-base-uncased
loss:
  alpha: 0.1
search:
  seed: [0, 1, 2, 3, 4]
  reward.vectors: [google-bert/bert-base-uncased, glove, fasttext]
  loss.alpha: [0, 0.1]
