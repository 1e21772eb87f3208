description: The policy-gradient paper's toy task, four estimators by four corpora by five seeds
data:
  path: toy-20-ideal
  max_response: 11
policy:
  kind: hred
  width: 32  # The paper has 300, with embeddings of 100 and a critic of 300.
  embedding: 16
  uniform: true  # Ideal references would give the answer away.
reward:
  kind: toy
loss:
  estimator: advantage_actor_critic
  mle: 0
  alpha: 1
  per_token: true
critic:
  width: 32
train:
  epochs: 6
  batch_size: 32
  micro_batches: 1
  evaluate_every: 20
  select: sampled_reward
  watch_collapse: false  # Here the best reply is one word, over and over.
search:
  seed: [0, 1, 2, 3, 4]
  data.path: [toy-20-ideal, toy-20-random, toy-5000-ideal, toy-5000-random]
  loss.estimator: [reinforce, value_baseline, actor_critic, advantage_actor_critic]
