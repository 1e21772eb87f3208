actors.cpus: 1
actors.samplers: 0
data.path: dialogues.jsonl
data.tokens: bpe
loss.mle: 0
reward.kind: length
reward.target: 6
sampling.temperature: 0.7
search.loss.alpha: [0, 1]
search.seed: [0, 1]
train.batch_size: 16
train.device: cpu
train.evaluate_every: 4
train.learning_rate: 0.05
train.max_steps: 12
train.precision: float32
train.start_from: out/seed=0/model
