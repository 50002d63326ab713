"""The Hugging Face recipes in examples/, on a tiny encoder that is made here."""

import importlib
import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from torch.testing import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"
REVIEWS = EXAMPLES / "reviews.csv"


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    words = sorted(set(re.findall(r"\w+", REVIEWS.read_text("utf-8").lower())))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder := tmp_path / "encoder")
    numbered = {word: number for number, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=numbered, model_max_length=64).save_pretrained(folder)
    return folder


def test_the_head_trains_with_the_penalty_saves_and_loads(encoder, tmp_path):
    recipe = importlib.import_module("hf_head")
    model, accuracy = recipe.run(encoder, REVIEWS, REVIEWS, tmp_path / "out", epochs=40, rate=1e-2)
    assert accuracy > 0.9

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    given = tokenizer(["a warm film", "dull"], padding=True, return_tensors="pt")
    out = model.eval()(**given, labels=(labels := torch.tensor([1, 0])))
    h, pool = model.encoder(**given).last_hidden_state, model.pool
    s = pool.ws2(pool.ws1(h).tanh()).masked_fill(given.attention_mask[:, :, None] == 0, -torch.inf)
    a = s.softmax(1).mT
    logits = model.head((a @ h).flatten(1))
    penalty = (a @ a.mT - torch.eye(4)).square().sum((1, 2)).mean()
    loss = torch.nn.functional.cross_entropy(logits, labels) + 0.01 * penalty
    assert_close(out, {"loss": loss, "logits": logits})


def test_the_sentence_module_encodes_trains_saves_and_loads(encoder, tmp_path):
    recipe = importlib.import_module("sentence_module")
    options = {"epochs": 40, "rate": 1e-2}
    trained, loaded, accuracy = recipe.run(encoder, REVIEWS, REVIEWS, tmp_path / "out", **options)
    assert accuracy > 0.9
    assert type(loaded[1]) is recipe.StructuredPooling
    texts = ["a warm film with a wonderful cast", "dull"]
    together = loaded.encode(texts)
    assert together.shape == (2, loaded.get_embedding_dimension()) == (2, 64)
    assert_close(together, trained.encode(texts))
    assert_close(together[1], loaded.encode(texts[1]))
