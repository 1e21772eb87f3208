"""The critics of Noseworthy and Angelard-Gontier (2017), section 3.3, and their loss."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from raydialog.config.settings import Settings
from raydialog.objectives.losses import one_step_targets
from raydialog.policies.flat import flatten_weights, replica
from raydialog.policies.output import Predictions
from raydialog.policies.policy import Policy, seeded
from raydialog.policies.recurrent.gru import Gru
from raydialog.policies.recurrent.layers import decoder_inputs, embed
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.microbatches import MicroBatch, Replicas
from raydialog.training.schedule import Stream


class Critic(nn.Module):
    """Q(state, action) = features(state) . (shared + actions[action]).

    Q is linear in the action's row, so neither its mean under the policy nor its spread over the
    vocabulary needs a Q-value for every action. `shared` lets an untried action start from the
    state's value instead of from 0.
    """

    def __init__(self, vocabulary: int, summary_width: int, width: int) -> None:
        super().__init__()
        self._start = vocabulary
        self.embedding = nn.Embedding(vocabulary + 1, width)
        self.condition = nn.Linear(2 * summary_width, 3 * width, bias=False)
        self.reader = Gru(width, width)
        self.shared = nn.Parameter(torch.zeros(width + 1))
        self.actions = nn.Parameter(torch.zeros(vocabulary, width + 1))

    def features(
        self, conditions: Float[Tensor, "response 2*summary"], responses: Sequences
    ) -> Float[Tensor, "token width"]:
        """Features of the state before each token, given its context's and reference's vectors."""
        inputs = decoder_inputs(responses, self._start).tokens
        tokens, rows = (torch.from_numpy(a).to(conditions.device) for a in (inputs, responses.rows))
        gates = self.reader.input(embed(self.embedding, tokens))
        gates = gates + self.condition(conditions).index_select(0, rows)
        states = self.reader.run(gates, responses.lengths)
        return nn.functional.pad(states, (0, 1), value=1.0)  # Its weights are the biases.

    def q_values(self, features: Tensor, tokens: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
        return self.values(features, self.actions.index_select(0, tokens))

    def values(self, features: Tensor, actions: Float[Tensor, "token width"]) -> Tensor:
        """V, when `actions` is the mean row of `self.actions` under the policy."""
        return (features * (self.shared + actions)).sum(dim=1)

    def spread(self, features: Tensor) -> Float[Tensor, " token"]:
        """The sum over actions of (Q - mean Q)^2: equation 4, with the square that it lacks."""
        centred = self.actions - self.actions.mean(dim=0)
        return ((features @ (centred.T @ centred)) * features).sum(dim=1)


class Critics:
    """Networks that predict each token's return, and the delayed copies that give their targets.

    A critic sees the context and the reference, through the policy's summaries of them.
    """

    def __init__(self, settings: Settings, policy: Policy, parts: int, replicas: int) -> None:
        self._settings = settings.critic
        sizes = len(policy.output.weight), policy.summary_width, settings.critic.width
        with seeded(Stream.CRITIC.seed(settings.seed)):
            critics = nn.ModuleList(Critic(*sizes) for _ in range(parts)).to(policy.device)
        self.replicas = Replicas(critics, replicas)
        self._targets = replica(critics)
        self.target_weights = flatten_weights(self._targets)

    def evaluate(
        self,
        micro: MicroBatch,
        rollouts: Rollouts,
        references: Sequences,
        rewards: Float[np.ndarray, "drawn part"],
        predictions: Predictions,
    ) -> tuple[Float[Tensor, " drawn"], Float[Tensor, " drawn"], Float[Tensor, ""]]:
        """For a micro-batch, each token's Q and its state's V, and the critics' own summed loss."""
        policy, actions, segments = micro.policy, rollouts.actions, rollouts.segments
        tokens, drawn = policy.tensor(actions.tokens), policy.tensor(np.flatnonzero(rollouts.drawn))
        last = policy.tensor(actions.positions + 1 == actions.lengths[actions.rows])
        trusted = policy.tensor(rollouts.trusted[actions.rows])
        with torch.no_grad():
            contexts = policy.summary(micro.encode(segments.contexts))[policy.tensor(segments.rows)]
            replies = policy.summary(policy.encode(references))[policy.tensor(segments.groups)]
            conditions = torch.cat([contexts, replies], dim=1).float()
        q_total = v_total = loss = conditions.new_zeros(())
        critics = zip(self.replicas.modules[micro.replica], self._targets, rewards.T, strict=True)
        for critic, target, earned in critics:
            assert isinstance(critic, Critic) and isinstance(target, Critic)
            features = critic.features(conditions, segments.tokens).index_select(0, drawn)
            q_values = critic.q_values(features, tokens)
            with torch.no_grad():
                tables = torch.cat([critic.actions, target.actions], dim=1)
                mean_action, mean_target_action = predictions.expectation(tables).chunk(2, dim=1)
                states = target.features(conditions, segments.tokens).index_select(0, drawn)
                later = target.values(states, mean_target_action)
                q_total = q_total + q_values
                v_total = v_total + critic.values(features, mean_action)
            errors = q_values - one_step_targets(policy.tensor(earned), later, last)
            penalty = self._settings.penalty * critic.spread(features)
            loss = loss + ((errors.square() + penalty) * trusted).sum()
        return q_total, v_total, loss

    def move_targets(self) -> None:
        self.target_weights.lerp_(self.replicas.weights, self._settings.target_rate)
