"""Saving a run as it goes, and going on from there, without touching what is another run's.

A run has a folder to itself, DIR/unfinished-N, which it keeps locked. That holds its best model and
its state. While DIR holds no other model, it holds a copy of that best one too.
"""

import logging
import uuid
import zipfile
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from .._files import replacing, retry_while_open
from . import _storage
from ._model import TextModel
from ._training import Training

STATE, FORMAT = "resume.pt", 1
_FOLDERS = "unfinished-[0-9]*"


def _read(path: Path, mmap: bool) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no CRC
            if archive.testzip():
                raise ValueError("its contents do not match their checksums")
        found: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=mmap)
        version = found["format"]
    except Exception as error:  # of many kinds
        raise ValueError(f"{path} is damaged: {error!s:.100}") from None
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}; this sase-fast reads up to {FORMAT}")
    return found


def _resumable_epochs(folder: Path, training: Training) -> int:
    """How many the run there has finished, if it is this one."""
    found = _read(folder / STATE, mmap=True)
    for name, now in training.identity.items():
        if (then := found["identity"].get(name)) != now:
            shown = "differs" if name.startswith("the ") else f"was {then!r}, and is now {now!r}"
            raise ValueError(f"{folder} is of another run: {name} {shown}")
    epochs: int = found["training"]["epoch"]
    if epochs > training.model.settings.epochs:
        raise ValueError(f"{folder} has finished {epochs} epochs, which is more than --epochs")
    return epochs


class Checkpoints(ExitStack):
    def __init__(self, folder: Path, resume: bool) -> None:
        super().__init__()
        _storage.require_saveable(folder)
        self.folder, self._run = folder, uuid.uuid4().hex
        self.own: Path | None = None
        if resume and not self.with_a_state():
            raise ValueError(f"{folder} has no interrupted run with a finished epoch to resume")

    @property
    def place(self) -> Path | None:
        """Where the best model so far is."""
        with suppress(ValueError, OSError):
            if self.own and _storage.run_in(self.folder) == self._run:
                return self.folder
        return self.own if self.own and (self.own / "model.json").exists() else None

    @property
    def resumable(self) -> bool:
        return self.own is not None and (self.own / STATE).exists()

    def with_a_state(self) -> list[Path]:
        return sorted(path.parent for path in self.folder.glob(f"{_FOLDERS}/{STATE}"))

    def restore(self, training: Training) -> None:
        """From the stopped run of the same data and settings that came furthest."""
        epochs, obstacles = {}, []
        with _storage.locked(self.folder):
            for folder in self.with_a_state():
                try:
                    with _storage.locked(folder, wait=False):
                        epochs[folder] = _resumable_epochs(folder, training)
                except _storage.Busy:
                    obstacles.append(f"{folder} is of a run that is still going")
                except ValueError as error:
                    obstacles.append(str(error))
            if not epochs:
                raise ValueError(f"cannot resume: {'; '.join(obstacles) or 'the run has finished'}")
            self.own = max(epochs, key=epochs.__getitem__)
            self.enter_context(_storage.locked(self.own))
        found = _read(self.own / STATE, mmap=False)
        self._run = found["run"]
        training.load_state_dict(found["training"])

    def _claim(self) -> Path:
        """A new folder, after clearing what killed saves have left in the others."""
        with _storage.locked(self.folder):
            for other in self.folder.glob(_FOLDERS):
                with suppress(_storage.Busy, ValueError, OSError):
                    with _storage.locked(other, wait=False) as stopped:
                        pass  # taking the lock has cleared them
                    if stopped:
                        other.rmdir()  # if it is empty
            # Those who cannot read the folder's model cannot read its successor either.
            index = self.folder / "model.json"
            mode = 0o700 if index.exists() and not index.stat().st_mode & 0o004 else 0o777
            for number in count(1):
                with suppress(FileExistsError):
                    (own := self.folder / f"unfinished-{number}").mkdir(mode)
                    break
            self.enter_context(_storage.locked(own))
        return own

    def save(self, training: Training, is_best: bool) -> None:
        """After an epoch."""
        own = self.own = self.own or self._claim()
        own.mkdir(parents=True, exist_ok=True)  # should the user have deleted it
        if is_best:
            model = training.model._packed()
            _storage.write(own, model)
            with _storage.locked(self.folder):
                if _storage.run_in(self.folder) in (None, self._run):
                    _storage.write(self.folder, model, self._run)
        if training.epoch < training.model.settings.epochs:
            self._save_state(own / STATE, training)

    def _save_state(self, path: Path, training: Training) -> None:
        state = {"format": FORMAT, "run": self._run, "identity": training.identity}
        try:
            with replacing(path, locked=True) as file:
                torch.save(state | {"training": training.state_dict()}, file)
        except (OSError, RuntimeError) as error:  # it is several times the model's size
            cause = error.__context__ if isinstance(error, RuntimeError) else error
            logging.getLogger("sase_fast").warning(
                f"--resume could not go on from epoch {training.epoch}: {cause or error}"
            )

    def finish(self, model: TextModel) -> None:
        with _storage.locked(self.folder):
            _storage.write(self.folder, model._packed())
            if own := self.own:
                retry_while_open(lambda: (own / STATE).unlink(missing_ok=True))
                _storage.remove(own)
                self.close()
                with suppress(OSError):  # the user has put something there
                    own.rmdir()
