"""Saving a run's best model as it goes, without touching a model that is not the run's own."""

import copy
from itertools import count
from pathlib import Path

from . import _storage
from ._model import TextModel


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        _storage.require_saveable(folder)
        self.folder = folder
        self.place: Path | None = None  # where the best model so far is
        self._weights: str | None = None  # the name of those last written
        self._best: TextModel | None = None

    def save_best(self, model: TextModel) -> None:
        """In the folder itself, or in a new one inside it while it holds another model."""
        with _storage.locked(self.folder):
            place = self.place or self.folder
            if _storage.weights_in(place) not in (None, self._weights):
                names = (self.folder / f"unfinished-{i}" for i in count(1))
                place = next(path for path in names if not path.exists())
            place.mkdir(mode=self._mode(), exist_ok=True)
            model._write(place)
            self.place, self._weights = place, _storage.weights_in(place)
        self._best = copy.deepcopy(model)

    def save_again(self) -> None:
        """Saves the best model again, if another run has finished and taken its place."""
        if self._best and self.place and _storage.weights_in(self.place) != self._weights:
            self.save_best(self._best)

    def finish(self, model: TextModel) -> None:
        with _storage.locked(self.folder):
            model._write(self.folder)
            aside, self.place = self.place, self.folder
            if aside and aside != self.folder and _storage.weights_in(aside) == self._weights:
                _storage.remove(aside)

    def _mode(self) -> int:
        """Those who cannot read the folder's model cannot read its successor either."""
        index = self.folder / "model.json"
        return 0o700 if index.exists() and not index.stat().st_mode & 0o004 else 0o777
