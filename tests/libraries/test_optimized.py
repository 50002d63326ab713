"""Other libraries on a model that `optimize` has changed."""

import copy

import peft
import pytest
import torch
import transformers
from small_models import Bag
from torch.testing import assert_close

from sase_fast import optimize
from sase_fast._optimize import plan


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(plan, "MIN_WORK", 1)


def is_fused(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return any(event.name == "sase_fast::pool_v2" for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*found nothing")
@pytest.mark.parametrize("first", [False, True])
def test_lora(first):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["score.0"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base, x = Bag(), torch.randn(4, 7, 6)
    eager = adapted(copy.deepcopy(base))
    model = adapted(optimize(base)) if first else optimize(adapted(base))
    for _ in range(3):
        assert_close(model(x), eager(x))
    merged = optimize(model.merge_and_unload())
    assert_close(merged(x), eager(x))
    assert is_fused(merged, x)


class Config(transformers.PretrainedConfig):
    model_type = "bag"


class Pretrained(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.bag = Bag()
        self.post_init()

    def forward(self, x):
        return self.bag(x)


def test_save_pretrained(tmp_path):
    model, x = optimize(Pretrained(Config())).eval(), torch.randn(4, 7, 6)
    model(x)
    assert is_fused(model, x)
    model.save_pretrained(tmp_path)
    loaded = Pretrained.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["Pretrained"]
    assert_close(loaded(x), model(x))
