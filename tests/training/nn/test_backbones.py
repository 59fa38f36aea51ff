import pytest
import safetensors.torch
import timm
import torch

from pcir.errors import InputError
from pcir_training.detectors import registered
from pcir_training.nn.backbones import Backbone

VIT = "vit_tiny_patch16_224.augreg_in21k"


@pytest.mark.parametrize(
    ("saved", "arguments", "named", "surplus"),
    [
        ("resnet34", {}, "resnet18", "layer1.2.bn1.weight"),
        ("seresnet18", {}, "resnet18", "layer1.0.se.fc1.weight"),
        ("vit_tiny_patch16_224", {"depth": 13}, VIT, "blocks.12.attn.proj"),
    ],
)
def test_the_weights_of_a_larger_network_are_refused(tmp_path, saved, arguments, named, surplus):
    file = tmp_path / "larger.safetensors"
    safetensors.torch.save_file(timm.create_model(saved, **arguments).state_dict(), file)
    with pytest.raises(InputError, match=f"does not hold weights for {named}: it has {surplus}"):
        Backbone(named, 32, file).trunk([2])


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", VIT])
def test_a_file_may_have_a_head_of_its_own(tmp_path, name):
    state = timm.create_model(name, num_classes=0).state_dict()
    heads = {f"{head}.0.weight": torch.ones(2, 2) for head in ("fc", "head", "projector")}
    torch.save(state | heads, file := tmp_path / "encoder.pth")
    stem = next(weight for weight in state.values() if weight.ndim == 4)
    loaded = Backbone(name, 32, file).trunk([2]).parameters()
    assert any(torch.equal(weight, stem) for weight in loaded)


def test_reverse_distillation_takes_a_backbone_by_its_name_on_the_hub():
    backbone = Backbone("timm/resnet18.a1_in1k", 32, restoring=True)
    detector = registered("reverse-distillation").load()(backbone, 1).eval()
    assert detector(torch.rand(2, 3, 32, 32)).score.shape == (2,)
