description: A small sweep of the semantic loss on synthetic travel dialogues
data:
  path: demo
  max_context: 64
  max_response: 32
reward:
  vectors: sentence-transformers/all-MiniLM-L6-v2
loss:
  alpha: 0.1
train:
  epochs: 3
search:
  seed: [0, 1, 2]
  loss.alpha: [0, 0.1]
