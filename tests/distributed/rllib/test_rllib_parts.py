"""The environment, the module and the options, none of which starts Ray."""

import gymnasium
import numpy as np
import pytest
import ray
import torch
from gymnasium.utils.env_checker import check_env

from raydialog.config.loading import load_experiment
from raydialog.distributed.rllib.environment import ENVIRONMENT, DialogueEnvs, Problem, unpadded
from raydialog.distributed.rllib.module import DialogueModule
from raydialog.distributed.rllib.options import algorithm_config, checked_config
from raydialog.distributed.rllib.trainer import RllibTrainer
from raydialog.errors import InputError
from raydialog.rewards.adem.folder import Fitted, Recipe
from raydialog.rewards.reward import Scores
from raydialog.training.scoring import Scorer, Unscored
from raydialog.training.task import Tasks
from tests.tiny import rollouts_of, tiny_settings


def problem_of(dialogues, **overrides):
    settings = tiny_settings(dialogues, **overrides)
    return Problem(settings, Tasks().of(settings))


def play(problem, steps, episodes=5):
    """The observations before each step of random play, by step and environment."""
    envs = DialogueEnvs(problem, episodes)
    envs.action_space.seed(0)
    seen = [envs.reset(seed=0)[0]]
    return np.stack(seen + [envs.step(envs.action_space.sample())[0] for _ in range(steps)])


def module_of(problem, inference_only):
    envs = DialogueEnvs(problem)
    return DialogueModule(
        observation_space=envs.single_observation_space,
        action_space=envs.single_action_space,
        inference_only=inference_only,
        model_config={"problem": problem},
    )


@torch.no_grad()
def plain_logits(policy, problem, observations):
    """Each observation alone, through the decoder that our own sampler uses."""
    logits = []
    for observation in observations:
        context, response = map(unpadded, problem.halves(observation[None]))
        decoder = policy.decoder(policy.encode(context), torch.tensor([0]))
        for token in [None, *torch.from_numpy(response.tokens)[:, None]]:
            features = decoder.step(token)
        logits.append(policy.output(features))
    return torch.cat(logits)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("per_token", [False, True])
def test_the_environment_passes_gymnasiums_checker(dialogues, per_token):
    problem = problem_of(dialogues, loss__per_token=per_token)
    check_env(gymnasium.make(ENVIRONMENT, problem=problem).unwrapped)


def test_toy_rewards_are_one_for_each_target_word_up_to_the_contexts_length():
    settings = load_experiment("toy_rllib", search=False).settings
    problem = Problem(settings, Tasks().of(settings))
    tokenizer, env = problem.task.corpus.tokenizer, gymnasium.make(ENVIRONMENT, problem=problem)
    context = unpadded(problem.halves(env.reset(seed=1)[0][None])[0])
    words = np.isin(context.tokens, [*tokenizer.markers, tokenizer.end], invert=True).sum()
    target = tokenizer.encode_responses(["w0"], 2).tokens[0]
    _, rewards, ended, truncated, _ = zip(*(env.step(target) for _ in range(11)), strict=True)
    assert list(rewards) == [1] * words + [0] * (11 - words)
    assert list(ended) == [False] * 10 + [True] and not any(truncated)


@pytest.mark.parametrize("per_token", [False, True])
def test_every_pair_comes_up_once_an_epoch_with_our_own_rewards(dialogues, per_token):
    problem = problem_of(dialogues, loss__per_token=per_token)
    corpus, envs = problem.task.corpus, DialogueEnvs(problem, 8)
    scorer, count = Scorer(problem.task, per_token), len(corpus.train)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    begun, paid, was_over, total = list(envs._pairs), [[] for _ in range(8)], [False] * 8, 0
    while len(begun) < count:
        observations, rewards, ended, _, _ = envs.step(envs.action_space.sample())
        contexts, responses = (list(unpadded(part)) for part in problem.halves(observations))
        for row, pair in enumerate(envs._pairs):
            paid[row] = [] if was_over[row] else [*paid[row], rewards[row]]
            begun += [pair] * int(was_over[row])
            assert [contexts[row]] == list(corpus.train.batch([pair]).contexts)
            if ended[row]:
                scored = scorer.add_rewards(
                    corpus.train.examples([pair]), Unscored(rollouts_of([responses[row]]))
                )
                assert paid[row] == pytest.approx(scored.rewards[:, 0], abs=1e-6)
                total += sum(paid[row])
        was_over = ended
    assert sorted(begun[:count]) == list(range(count)) and total > 0


def test_a_doubted_score_is_not_trained_on(dialogues, monkeypatch):
    doubted = Scores(np.ones((1, 1)), np.ones((1, 1), bool), *np.zeros((2, 1), bool))
    monkeypatch.setattr(Scorer, "score", lambda *_: doubted)
    with pytest.raises(InputError, match="max_disagreement"):
        play(problem_of(dialogues), 10, episodes=1)


@pytest.mark.parametrize("kind", ["lstm", "hred"])
def test_sampling_logits_are_our_decoders_across_episodes_and_new_weights(dialogues, kind):
    problem = problem_of(dialogues, policy__kind=kind)
    module = module_of(problem, inference_only=True)
    for step, observations in enumerate(play(problem, 24)):
        if step == 13:
            module.set_state({name: 2 * array for name, array in module.get_state().items()})
        found = module.forward_exploration({"obs": torch.from_numpy(observations)})
        expected = plain_logits(module.policy, problem, observations)
        torch.testing.assert_close(found["action_dist_inputs"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["lstm", "hred"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_training_logits_are_our_decoders_in_any_order(dialogues, kind, shuffled):
    problem = problem_of(dialogues, policy__kind=kind)
    module = module_of(problem, inference_only=False)
    observations = np.concatenate(play(problem, 24, episodes=2).swapaxes(0, 1))[3:]
    if shuffled:
        observations = np.random.default_rng(0).permutation(observations)
    found = module.forward_train({"obs": torch.from_numpy(observations)})
    expected = plain_logits(module.policy, problem, observations)
    torch.testing.assert_close(found["action_dist_inputs"], expected, atol=1e-5, rtol=0)


def test_values_start_at_the_first_mean_return_that_is_seen(dialogues):
    problem = problem_of(dialogues)
    module, batch = module_of(problem, False), {"obs": torch.from_numpy(play(problem, 0)[0])}
    for rewards in ([], [np.array([1.0, -4.0]), np.array([-2.0])], [np.array([7.0])]):
        module.start_values(rewards)
    # (-3 - 4 - 2) / 3
    assert module.compute_values(batch).tolist() == [-3] * 5


def config_of(*overrides, name="toy_rllib"):
    return checked_config(load_experiment(name, overrides, search=False).settings)


def test_options_reach_rllib_with_their_types():
    config = config_of("rllib.options.lambda_=0.9", "rllib.options.use_kl_loss=false")
    assert (config.lambda_, config.use_kl_loss, config.gamma, config.lr) == (0.9, False, 1, 0.004)
    assert config_of("train.learning_rate=0.1", name="frames_rllib").lr == 0.0002


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rllib.algorithm=DQN", "rllib.algorithm=DQN: it should be 'PPO', 'APPO' or 'IMPALA'"),
        (
            "rllib.options.clip_parm=0.2",
            "no option clip_parm; did you mean rllib.options.clip_param",
        ),
        ("rllib.options.num_epochs=many", "num_epochs=many: it should be a valid integer"),
        ("rllib.options.learner_class=os.system", "learner_class=os.system: it takes a Python"),
        ("rllib.options.num_epochs=0", "num_epochs=0: it should be finite and at least 1"),
        ("rllib.options.minibatch_size=9999", "PPO refuses .*minibatch_size.*9999"),
        ("loss.estimator=moving_average", "would have no effect on RLlib; remove it"),
        ("sampling.top_k=3", "sampling.top_k=3 would have no effect"),
        ("train.learning_rate=0.1", "no effect on RLlib; set rllib.options.lr"),
        ("loss.mle=1", "loss.mle=1.0: with RLlib it can only be 0"),
        ("actors.samplers=2", "actors.samplers=2: with RLlib it can only be 0"),
    ],
)
def test_what_rllib_would_reject_or_ignore_is_refused_in_one_line(override, message):
    with pytest.raises(InputError, match=message) as caught:
        config_of(override)
    assert "\n" not in str(caught.value)


def test_a_trial_never_lets_rllib_start_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(RuntimeError, match="needs Ray"):
        RllibTrainer(None, None, None, 1)


def test_algorithm_config_requires_a_ray_connection(dialogues, monkeypatch):
    problem = problem_of(dialogues, rllib__algorithm="PPO", loss__alpha=1)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(RuntimeError, match=r"connected\(\)"):
        algorithm_config(problem)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    assert algorithm_config(problem).env == ENVIRONMENT


@pytest.mark.parametrize("key", ["reward", "reward.parts.rating"])
def test_an_adem_reward_that_could_distrust_a_score_is_refused_at_the_start(tmp_path, key):
    def check(members, *overrides):
        directory = tmp_path / str(members)
        if not directory.exists():
            Fitted(Recipe(encoder="unused", members=members), 0.3, {}).save(directory)
        reward = [f"{key}.kind=adem", f"{key}.path={directory}"]
        reward += ["reward.kind=sum"] * (key != "reward")
        overrides = ["rllib.algorithm=PPO", *reward, *overrides]
        return checked_config(load_experiment({}, overrides, search=False).settings)

    for overrides in ([], [f"{key}.max_disagreement=1.9"]):
        with pytest.raises(InputError, match=f"set {key}.max_disagreement=4 to train on every"):
            check(4, *overrides)
    assert check(4, f"{key}.max_disagreement=2").gamma == check(1).gamma == 1
