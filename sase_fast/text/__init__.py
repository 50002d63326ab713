"""The paper's sentence encoder and classifiers on the fused pooling. Needs the `text` extra."""

from ._model import TextModel
from ._networks import Classifier, Encoder, PairClassifier
from ._settings import PRESETS, Settings
from ._training import train

__all__ = ["PRESETS", "Classifier", "Encoder", "PairClassifier", "Settings", "TextModel", "train"]

for _public in (Classifier, Encoder, PairClassifier, Settings, TextModel):
    _public.__module__ = __name__  # what a pickle names
