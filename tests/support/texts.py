from dataclasses import replace
from pathlib import Path

from sase_fast.text import Settings, train

SAMPLE = Path(__file__).parents[2] / "examples/reviews.csv"
TINY = Settings(embedding_dim=4, lstm_units=3, attention_dim=4, hops=2, hidden_units=5, epochs=1)


def tiny(seed=0, **changes):
    return train(["a b", "c"], ["x", "y"], replace(TINY, **changes), seed=seed, progress=False)
