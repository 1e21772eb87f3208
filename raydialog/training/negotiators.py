"""Training a negotiation partner from the corpus, once, before any trial starts."""

import logging

import safetensors.numpy
import safetensors.torch
import torch

from raydialog import fingerprints
from raydialog.config.partners import PartnerSettings
from raydialog.config.policies import RecurrentSettings
from raydialog.config.settings import LossSettings, Settings, TrainSettings
from raydialog.data.corpora.dealornodeal import NAME
from raydialog.data.corpus import Corpus
from raydialog.errors import InputError
from raydialog.partners.negotiation.partner import NegotiationPartner
from raydialog.partners.negotiation.selection_head import fit_head
from raydialog.policies.families import family_of
from raydialog.policies.policy import seeded
from raydialog.rewards.reward import WeightedRewards
from raydialog.storage import cache_folder, replacing
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.schedule import Schedule
from raydialog.training.task import Start, Task

log = logging.getLogger(__name__)

_RECIPE = TrainSettings(
    batch_size=64, learning_rate=5e-3, lr_schedule="linear", max_grad_norm=1.0, device="cpu"
)


def negotiator(trial: Settings, corpus: Corpus, partner: PartnerSettings) -> NegotiationPartner:
    """A supervised model of the trial's own shape, and its selection head. Both are cached."""
    if corpus.name != NAME or not isinstance(trial.policy, RecurrentSettings):
        raise InputError(
            f"a negotiation partner needs data.path={NAME}, and an lstm or hred policy"
        )
    shape = trial.policy.model_copy(update={"kind": partner.architecture, "vectors": None})
    if partner.architecture != "lstm":
        shape = shape.model_copy(update={"copying": False})
    train = _RECIPE.model_copy(update={"epochs": partner.epochs})
    settings = Settings(seed=partner.seed, policy=shape, loss=LossSettings(alpha=0), train=train)
    key = fingerprints.of_texts(corpus.fingerprint, settings.model_dump_json())
    path = cache_folder() / "negotiators" / key
    model, head = path.with_suffix(".model"), path.with_suffix(".head")
    if not model.exists():
        log.info("Training the %s partner of seed %d", shape.kind, partner.seed)
        with replacing(model) as partial:
            safetensors.numpy.save_file(_supervised(settings, corpus), partial)
    if not head.exists():
        log.info("Training the selection head of seed %d", partner.seed)
        with replacing(head) as partial, seeded(partner.seed):
            safetensors.torch.save_file(fit_head(corpus.train, partner.seed).state_dict(), partial)
    try:
        weights = safetensors.numpy.load_file(model)
        safetensors.numpy.load_file(head)
    except safetensors.SafetensorError:
        raise InputError(
            f"{path}.* is damaged; delete it, and the partner is trained again"
        ) from None
    return NegotiationPartner(shape, weights, head.read_bytes(), corpus, partner.temperature)


def _supervised(settings: Settings, corpus: Corpus) -> dict:
    first, _ = family_of(settings.policy).first_weights(corpus, None)
    task = Task(corpus, WeightedRewards((), (), ()), Start(first, "", trained=False), frozenset())
    threads = torch.get_num_threads()
    learner, schedule = Learner(settings, task, threads), Schedule(settings, len(corpus.train))
    try:
        for step in map(schedule.at, range(schedule.last_step)):
            learner.update(UpdateInputs(step, corpus.train.batch(step.pairs)))
        return learner.policy.trained_weights()
    finally:
        learner.close()
        torch.set_num_threads(threads)
