actors.cpus: 1
actors.samplers: 0
data.path: chats.jsonl
loss.alpha: 0.5
policy.embedding: 4
policy.width: 6
reward.kind: overlap
search.loss.alpha: [0, 0.5]
search.seed: [0, 1]
train.batch_size: 16
train.device: cpu
train.epochs: 3
train.precision: float32
