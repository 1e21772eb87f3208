"""The models in a trial's folder: which one is chosen, and how each does on the test split."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack

from raydialog.config.card import Card
from raydialog.config.policies import PretrainedSettings
from raydialog.config.settings import Settings
from raydialog.evaluation.metrics import UNSCORED, direction
from raydialog.evaluation.scores import lacks_score_statistics
from raydialog.policies.flat import flatten_weights, replica
from raydialog.policies.huggingface.family import HuggingFaceFamily
from raydialog.policies.model_folder import TRAINED_ON, ModelFolder
from raydialog.policies.placement import Placement
from raydialog.policies.policy import Policy
from raydialog.storage import Location
from raydialog.training import trial_folder
from raydialog.training.evaluator import Evaluator, Row
from raydialog.training.task import Task

SHOWN_RESPONSES = 200
SHOWN_TURNS, SHOWN_CHARACTERS = 100, 4000


class SavedModels:
    """Keeps a trial's model folders: `last` has the latest evaluation's, and `model` the best.

    Only training replaces a model. One that gives way for any other reason is copied to `kept`.
    A row's `weights` is the fingerprint of its model, and its `folder` is where that model is.
    """

    def __init__(
        self, settings: Settings, task: Task, folder: Location, evaluator: Evaluator, start: Policy
    ) -> None:
        """`start` is the trainer's policy, before any checkpoint has been loaded into it."""
        self._settings, self._task, self._evaluator = settings, task, evaluator
        self.folder, self._precision = folder, "float32" if start.is_float32 else "bf16"
        self._adapted: Policy | None = None
        """With adapters, the starting policy. It shares the trainer's base."""
        if settings.policy.has_adapters:
            self._adapted = replica(start)
            flatten_weights(self._adapted)
        self._common_files = task.corpus.tokenizer.files()
        self._common_files |= task.partners.training.files() if task.partners else {}
        self._common_files[TRAINED_ON] = task.trained_on.to_bytes()
        self._held: dict[str, tuple[int | None, str]] = {}
        """The step and fingerprint of each whole model, by its folder."""
        for name in (
            *(f"{trial_folder.KEPT}/{name}" for name in (folder / trial_folder.KEPT).names()),
            trial_folder.LAST,
            trial_folder.CHOSEN,
        ):
            if model := trial_folder.whole_model(folder / name):
                self._held[name] = model.card.step, model.fingerprint

    @property
    def has_trained(self) -> bool:
        return any(step != 0 for step, _ in self._held.values())

    def update(
        self, rows: Sequence[Row], policy: Policy | None, has_new_rule: bool = False
    ) -> list[Row]:
        """Save the last row's policy if it is given, choose the best, and mark both in the rows.

        `has_new_rule` says that the models were saved under another way of choosing.
        """
        rows, latest = [dict(row) for row in rows], None
        if policy is not None:
            latest = rows[-1]
            with self.of(policy, latest["step"]) as model:
                latest["weights"] = model.fingerprint
                # If its own checkpoint was lost, the model that is there is a later one.
                if (self._held.get(trial_folder.LAST, (0,))[0] or 0) > latest["step"]:
                    self._keep(trial_folder.LAST)
                self.write(model, trial_folder.LAST)
        best = self._best(rows)
        if best and self._folder_of(best) != trial_folder.CHOSEN:
            # A longer run would pass over an evaluation that is only made because the run ends.
            if has_new_rule or not (best is latest and self._is_scheduled(best)):
                self._keep(trial_folder.CHOSEN)
            self.write_responses(best, trial_folder.RESPONSES)
            self._choose(best)
        return [row | {"best": row is best, "folder": self._folder_of(row)} for row in rows]

    def score_on_test_split(self, rows: Sequence[Row]) -> None:
        """Score the saved models and the starting one, each once however often the sweep is run."""
        stored, scores = trial_folder.read_test_scores(self.folder) or {}, {}
        known = {key: table for key, table in stored.items() if not lacks_score_statistics(table)}
        for row in rows if len(self._task.test_pairs) else ():
            if (row["folder"] or row["step"] == 0) and (weights := row["weights"]) not in scores:
                scores[weights] = known.get(weights) or self._evaluator.test(self.policy_of(row))
        trial_folder.write_test_scores(self.folder, scores)

    def of(self, policy: Policy, step: int) -> AbstractContextManager[ModelFolder]:
        """The policy's files, not yet written."""
        settings, task, corpus = self._settings, self._task, self._task.corpus
        card = Card(
            policy=settings.policy,
            data=settings.data.model_copy(update={"max_context": corpus.train.max_context}),
            synthetic=corpus.synthetic,
            step=step,
            knows_its_training=task.start.knows_its_training,
        )
        return ModelFolder.of(self.folder, card, policy, self._common_files)

    def write(self, model: ModelFolder, name: str) -> None:
        held = model.card.step, model.fingerprint
        if self._held.get(name) != held:
            model.write(self.folder / name)
            self._held[name] = held

    def has_model(self, row: Row) -> bool:
        """Return whether the model that `row` measured is saved, or is the start."""
        return row["step"] == 0 or self._folder_of(row) is not None

    def policy_of(self, row: Row) -> Policy:
        """The policy of a row that has a saved model, or is the start."""
        name = self._folder_of(row)
        model = ModelFolder.read(self.folder / name) if name else None
        if self._adapted is None:
            return self.load(model, self._precision)
        policy = replica(self._adapted)
        if model:
            assert isinstance(model.card.policy, PretrainedSettings)
            flatten_weights(policy)
            HuggingFaceFamily(model.card.policy).load_adapters(policy)
        return policy

    def load(self, model: ModelFolder | None, precision: str) -> Policy:
        """A saved model's policy, or with None the starting one."""
        task, placement = self._task, Placement(self._settings.train.device, precision, "inference")
        if model:
            return model.policy(task.corpus.tokenizer, placement)
        return task.starting_policy(self._settings, placement)

    def _best(self, rows: Sequence[Row]) -> Row | None:
        train = self._settings.train
        end, sign = self._evaluator.schedule.last_step, direction(train.select)

        def get_sort_key(row: Row) -> tuple[float, float]:
            value = row.get(train.select)
            score = sign * value if value is not None and math.isfinite(value) else -math.inf
            return score, -(row.get(UNSCORED + train.select) or 0)

        healthy = (row for row in rows if self.has_model(row) and not row["collapsed"])
        eligible = (row for row in healthy if self._is_scheduled(row) or row["step"] == end)
        return max(eligible, key=get_sort_key, default=None)

    def _is_scheduled(self, row: Row) -> bool:
        return self._evaluator.schedule.evaluates_at(row["step"])

    def _folder_of(self, row: Row) -> str | None:
        held = row["step"], row.get("weights")
        names = [name for name in self._held if self._held[name] == held]
        preferred = [name for name in (trial_folder.CHOSEN, trial_folder.LAST) if name in names]
        return next(iter(preferred + names), None)

    def _choose(self, row: Row) -> None:
        with ExitStack() as stack:
            if name := self._folder_of(row):
                model = ModelFolder.read(self.folder / name)
            else:
                model = stack.enter_context(self.of(self.policy_of(row), 0))
            row["weights"] = model.fingerprint
            self.write(model, trial_folder.CHOSEN)

    def _keep(self, name: str) -> None:
        """Copy a model to `kept`, unless it is the starting one, which can be made again."""
        if name in self._held and self._held[name][0] != 0:
            step, weights = self._held[name]
            kept = (
                f"{trial_folder.KEPT}/{weights}"
                if step is None
                else f"{trial_folder.KEPT}/step-{step}-{weights[:8]}"
            )
            self.write(ModelFolder.read(self.folder / name), kept)

    def write_responses(self, row: Row, name: str) -> None:
        """Write the greedy responses of a row's policy to the first validation pairs."""
        evaluator, valid = self._evaluator, self._task.corpus.valid
        if row["step"] not in evaluator.responses:
            evaluator.validate(self.policy_of(row), row["step"])
        lines, pairs = [], evaluator.pairs[:SHOWN_RESPONSES]
        for pair, response in zip(pairs, evaluator.responses[row["step"]], strict=False):
            context = _newest(valid.contexts([pair])[0])
            reference = valid.references([pair])[0][:SHOWN_CHARACTERS]
            roles = [
                turn.role for turn in valid.examples([pair])[0].messages if turn.content.strip()
            ]
            line = {"context": context, "roles": roles[len(roles) - len(context) :]}
            line |= {"reference": reference, "step": row["step"], **response}
            lines.append(json.dumps(line) + "\n")
        (self.folder / name).write("".join(lines).encode())


def _newest(turns: Sequence[str]) -> list[str]:
    """The end of a context, which is all that a reader or a model looks at."""
    shown: list[str] = []
    room = SHOWN_CHARACTERS
    for turn in reversed(turns[-SHOWN_TURNS:]):
        if room > 0:
            shown.insert(0, turn[-room:])
        room -= len(turn)
    return shown
