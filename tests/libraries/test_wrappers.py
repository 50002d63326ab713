"""Libraries that wrap, hook or replace a layer give what they give on a hand-written pooler."""

import accelerate
import opacus
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torchinfo
from captum import attr
from pooler import assert_same_step, batch, classifiers, poolers, step
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import parallel
from torch.testing import assert_close
from torchao import quantization

from sase_fast import StreamingPool, get_route
from sase_fast.distributed import sequence_parallel_pool

pytestmark = pytest.mark.filterwarnings("ignore:sase-fast is using plain")
ALL = {"return_attention": True, "return_penalty": True}
TARGETS = [["ws1"], ["gate"], ["ws2"], ["ws1", "gate", "ws2"]]


def route_of(pool, h):
    return get_route(pool, h).name


def with_lora(model, targets):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dtensor.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("targets", TARGETS, ids="-".join)
def test_lora_trains_saves_loads_and_merges(targets, tmp_path, mesh):
    models, (h, mask) = [with_lora(model, targets) for model in classifiers()], batch()
    ours, theirs = models
    untrained = ours(h, mask)
    for model in models:
        optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        for _ in range(3):
            optimiser.zero_grad()
            model(h, mask).square().sum().backward()
            optimiser.step()
    assert_same_step(ours, theirs, h, mask)
    trained = ours(h, mask)
    assert not torch.allclose(trained, untrained)
    assert route_of(ours.pool, h) == ("plain" if "ws2" in targets else "split")

    stream = StreamingPool(ours.pool)
    stream.update(h[:, :3], mask[:, :3]), stream.update(h[:, 3:], mask[:, 3:])
    for m in (stream.result(), sequence_parallel_pool(ours.pool, h, mask)):
        assert_close(m, theirs.pool(h, mask))

    ours.save_pretrained(tmp_path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(classifiers()[0], tmp_path)
    assert_close(loaded(h, mask), trained)
    merged = loaded.merge_and_unload()
    assert_close(merged(h, mask), trained)
    assert route_of(merged.pool, h) == "fused"


def test_torchinfo_sees_every_layer():
    data = batch()
    ours, theirs = (torchinfo.summary(model, input_data=data, verbose=0) for model in classifiers())

    def rows(summary):
        return {row.var_name: (row.output_size, row.macs) for row in summary.summary_list}

    assert rows(ours) == rows(theirs)
    assert rows(ours)["ws2"][0] == [3, 7, 4]


@pytest.mark.parametrize("name", ["ws1", "gate", "ws2"])
@pytest.mark.parametrize(
    "method", [attr.LayerConductance, attr.LayerGradientXActivation, attr.LayerIntegratedGradients]
)
def test_captum_by_layer(method, name):
    h, mask = batch()
    ours, theirs = (
        method(model, getattr(model.pool, name)).attribute(
            h, target=1, additional_forward_args=mask
        )
        for model in classifiers()
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    assert ours.abs().max() > 1e-4


@pytest.mark.parametrize("method", [attr.IntegratedGradients, attr.Saliency])
def test_captum_by_input(method):
    h, mask = batch()
    options = {"target": 1, "additional_forward_args": mask}
    found = [method(model).attribute(h.requires_grad_(), **options) for model in classifiers()]
    assert_close(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerates_offload(place, tmp_path):
    (ours, theirs), (h, mask) = classifiers(), batch()
    if place == "cpu":
        accelerate.cpu_offload(ours, "cpu")
    else:
        accelerate.disk_offload(ours, tmp_path, "cpu")
    assert ours.pool.ws1.weight.is_meta
    with torch.no_grad():
        assert_close(ours(h, mask), theirs(h, mask))
        stream = StreamingPool(ours.pool)
        stream.update(h, mask)
        assert_close(stream.result(), theirs.pool(h, mask))


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
def test_opacus_per_sample_gradients(mode):
    (h, mask), found = batch(), []
    for model in classifiers():
        assert opacus.validators.ModuleValidator.is_valid(model)
        opacus.grad_sample.wrap_model(model, mode)(h, mask).square().sum().backward()
        found.append({name: p.grad_sample for name, p in model.named_parameters()})
    assert_close(*found)
    assert found[0]["pool.ws1.weight"].shape == (3, 16, 32)


@pytest.mark.skipif(
    not hasattr(getattr(torch.ao, "quantization", None), "quantize_dynamic"),
    reason="this torch has left quantisation to torchao",
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", TARGETS, ids="-".join)
def test_dynamic_quantisation(targets):
    (h, mask), floats = batch(), poolers()
    ours, theirs = (torch.ao.quantization.quantize_dynamic(pool, set(targets)) for pool in floats)
    with torch.no_grad():
        assert_close(ours(h, mask, **ALL), theirs(h, mask, **ALL))
        assert not torch.allclose(ours(h, mask), floats[0](h, mask), atol=1e-6)
    assert (ours.input_dim, ours.attention_dim, ours.hops) == (32, 16, 4)


@pytest.mark.parametrize("targets", TARGETS, ids="-".join)
@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_torchao(config, targets):
    (h, mask), (ours, theirs) = batch(), poolers()
    before = ours(h, mask)
    for pool in (ours, theirs):
        quantization.quantize_(
            pool, getattr(quantization, config)(), lambda _, name: name in targets
        )
    with torch.no_grad():
        assert_close(ours(h, mask, **ALL), theirs(h, mask, **ALL))
        assert not torch.allclose(ours(h, mask), before, atol=1e-6)


def whole(found):
    outputs, grads = found
    local = [t.full_tensor() if isinstance(t, dtensor.DTensor) else t for t in outputs]
    return local, {
        k: t.full_tensor() if isinstance(t, dtensor.DTensor) else t for k, t in grads.items()
    }


@pytest.mark.parametrize("plan", ["all", "ws1"])
def test_tensor_parallel_layers(plan, mesh):
    (h, mask), (ours, theirs) = batch(), poolers()
    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    styles = {"ws1": columns(), "gate": columns(), "ws2": rows()}
    if plan == "ws1":
        styles = {"ws1": columns(output_layouts=dtensor.Replicate())}
    parallel.parallelize_module(ours, mesh, styles)
    assert_close(whole(step(ours, h, mask, **ALL)), whole(step(theirs, h, mask, **ALL)))


@pytest.mark.parametrize("placement", [dtensor.Replicate(), dtensor.Shard(0)], ids=str)
def test_dtensor_weights_and_inputs(placement, mesh):
    (h, mask), (ours, theirs) = batch(), poolers()
    dtensor.distribute_module(ours, mesh)
    given = [dtensor.distribute_tensor(t, mesh, [placement]) for t in (h, mask)]
    assert_close(whole(step(ours, *given, **ALL)), whole(step(theirs, h, mask, **ALL)))


def test_safetensors_takes_the_state(tmp_path):
    (ours, theirs), path = classifiers(), tmp_path / "model.safetensors"
    nn.init.normal_(theirs.pool.ws2.weight)
    safetensors.torch.save_file(theirs.state_dict(), path)
    safetensors.torch.load_model(ours, path)
    safetensors.torch.save_file(ours.state_dict(), path)
    assert_same_step(ours, theirs, *batch())
