description: Deal or No Deal against a frozen supervised model, with two partners held out
data:
  path: dealornodeal
  vocabulary: 520
  max_context: 64
  max_response: 32
policy:
  dropout: 0.1
partner:
  kind: negotiation
  temperature: 0.5
  starts_policy: true
  max_turns: 10
  held_out:
    other_seed: {kind: negotiation, temperature: 0.5, seed: 1}
    hred: {kind: negotiation, temperature: 0.5, seed: 2, architecture: hred}
sampling:
  temperature: 0.5
loss:
  estimator: leave_one_out
  group: 4
  alpha: 1
train:
  batch_size: 32
  learning_rate: 0.0005
  max_grad_norm: 1
  max_steps: 300
  evaluate_every: 100
actors:
  cpus: 1
  samplers: 0
search:
  seed: [0, 1, 2]
