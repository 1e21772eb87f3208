description: BERT as the embeddings' start or as the loss on Frames, the paper's two by two
data:
  path: frames
policy:
  vectors: google-bert/bert-base-uncased
reward:
  vectors: google-bert/bert-base-uncased
loss:
  alpha: 0.1
search:
  seed: [0, 1, 2, 3, 4]
  policy.vectors: [null, google-bert/bert-base-uncased]
  loss.alpha: [0, 0.1]
