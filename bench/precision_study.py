"""precision="tf32" on real data, for docs/precision.md. Usage: precision_study.py TRAIN DEV TEST

The files have text and label columns. Run it with tests/support on PYTHONPATH, and transformers.
Every call takes integers, so it serves on a CPU where they are no faster.
"""

import sys
from functools import partial
from unittest.mock import patch

import oracle
import torch
from text_study import read
from transformers import AutoModel, AutoTokenizer
from ways import Backend

from sase_fast import StructuredSelfAttention
from sase_fast._ops.pool.launchers import cpp
from sase_fast.text import Settings, _networks, train

MODELS = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "openai-community/gpt2"
SETTINGS = Settings(lstm_units=200, attention_dim=350, penalty=0.01, batch_size=64, epochs=3)
SEEDS = range(8)


def hidden_states(name, texts):
    """The real tokens [total, d] of the middle and the last layer."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        each = [
            model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
            for text in texts
        ]
    last = len(each[0]) - 1
    return {layer: torch.cat([states[layer][0] for states in each]) for layer in (last // 2, last)}


def share_on_integers():
    quantized, in_float32 = cpp.extension.take_int16_counts()
    return f"{quantized / max(quantized + in_float32, 1):.1%}"


def on_tokens(tokens):
    """The largest feature, the share of the work on integers, and the worst error ÷ TF32's."""
    h = tokens[:3200].view(32, 100, -1)
    case = oracle.Case(*h.shape, 256, 8, precision="tf32", change=lambda x: x["h"].copy_(h))
    cpp.extension.take_int16_counts()
    got = oracle.run(case, Backend("cpp", "cpu", "fused"))
    on_integers = share_on_integers()
    truth, rival = (oracle.plain(case, dtype, "cpu")[0] for dtype in (torch.float64, torch.float32))
    share = max((got[k] - t).abs().max() / (rival[k] - t).abs().max() for k, t in truth.items())
    return f"{h.abs().max():,.0f}", on_integers, f"{share:.2f}"


def accuracy(precision, seed, data, dev, test):
    pooler = partial(StructuredSelfAttention, precision=precision)
    with patch.object(_networks, "StructuredSelfAttention", pooler):
        model = train(*data, SETTINGS, dev=dev, seed=seed, progress=False)
    texts, labels = test
    return sum(a == b for a, b in zip(model.predict(texts), labels, strict=True)) / len(labels)


if __name__ == "__main__":
    cpp.always_int16 = True
    files = [read(path) for path in sys.argv[1:]]
    for name in MODELS:
        for layer, tokens in hidden_states(name, files[1][0][:200]).items():
            print("|", " | ".join([f"{name}, layer {layer}", *on_tokens(tokens)]), "|", flush=True)
    for precision in ("auto", "tf32"):
        cpp.extension.take_int16_counts()
        scores = ", ".join(f"{accuracy(precision, seed, *files):.1%}" for seed in SEEDS)
        print(f"{precision}: {scores}; {share_on_integers()} on integers", flush=True)
