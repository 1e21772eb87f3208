"""Pre-training once for all the trials of a sweep that differ only in what comes after it.

The first to finish it copies its folder, as it is then, to a shared one. A trial that has yet to
begin starts from that copy, just as if it were resuming. None waits for another.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raydialog import fingerprints
from raydialog.config.keys import flatten
from raydialog.config.settings import Settings
from raydialog.storage import Location
from raydialog.training import step_log
from raydialog.training.trial_folder import (
    CHECKPOINTS,
    CHOSEN,
    EVENTS,
    LAST,
    PLAYED,
    RESPONSES,
    RESPONSES_BEFORE,
)

FOLDER = "shared-pretraining"
_FOLDERS = (CHECKPOINTS, CHOSEN, LAST, PLAYED, step_log.FOLDER)
_WHOLE, _UNFINISHED = "whole", "unfinished-copy"


@dataclass(frozen=True)
class SharedPretraining:
    """Where one pre-training is kept until the sweep ends."""

    folder: Location

    @classmethod
    def of(
        cls, settings: Settings, searched: Iterable[str], out: Location
    ) -> "SharedPretraining | None":
        """None if no other trial could use it."""
        # With a lag, the first rollouts are drawn before pre-training is over.
        if not settings.loss.pretrain_epochs or settings.train.lag or settings.rllib:
            return None
        if all(_shapes_pretraining(key, settings) for key in searched):
            return None
        every = flatten(settings.model_dump(mode="json"))
        shaping = [item for item in every if _shapes_pretraining(item[0], settings)]
        return cls(out / FOLDER / fingerprints.of_texts(repr(shaping)))

    def give(self, trial: Location, step: int) -> None:
        """Keep the folder of a trial that has just finished pre-training, at this step."""
        if (self.folder / _WHOLE).exists():
            return
        for name in _files(trial):
            if not name.startswith(CHECKPOINTS) or f"/step-{step:09}-" in name:
                (trial / name).copy_to(self.folder / name)
        (self.folder / _WHOLE).write(b"")

    def take(self, trial: Location) -> None:
        """Fill the folder of a trial that has not begun, if the pre-training has been done."""
        has_begun = any(_files(trial)) and not (trial / _UNFINISHED).exists()
        if has_begun or not (self.folder / _WHOLE).exists():
            return
        (trial / _UNFINISHED).write(b"")
        for name in _files(self.folder):
            (self.folder / name).copy_to(trial / name)
        (trial / _UNFINISHED).delete()


def _shapes_pretraining(key: str, settings: Settings) -> bool:
    if key == "loss.group":  # It decides how a large model's batch is cut, and so its rounding.
        return bool(settings.policy.model)
    is_later = key.startswith(("loss.", "critic.")) or key == "train.tuning_rate"
    return key == "loss.pretrain_epochs" or not is_later


def _files(folder: Location) -> Iterator[str]:
    """The paths of a trial's own files within its folder, which Tune also writes to."""
    for name in folder.names():
        if name in (RESPONSES, RESPONSES_BEFORE) or name.startswith(EVENTS):
            yield name
        elif name in _FOLDERS:
            yield from (f"{name}/{file}" for file in (folder / name).names() if file[0] != ".")
