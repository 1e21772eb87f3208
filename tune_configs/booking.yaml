description: Whole conversations with a scripted traveller, who rewards a quick and correct booking
data:
  path: demo
  max_context: 64
  max_response: 24
policy:
  width: 64
  embedding: 64
  copying: true
partner:
  kind: traveller
  max_turns: 3
loss:
  pretrain_epochs: 5
  estimator: leave_one_out
  group: 4
  alpha: 1
  mle: 0.05
train:
  epochs: 6
  learning_rate: 0.01
  tuning_rate: 0.008
  max_grad_norm: 1
  evaluate_every: 270
  select: sampled_reward
actors:
  cpus: 1
  samplers: 0
search:
  seed: [0, 1, 2]
  loss.alpha: [0, 1]
