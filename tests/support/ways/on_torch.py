"""The ways in PyTorch's own documentation, and in that of safetensors and of Accelerate."""

import copy

import accelerate
import huggingface_hub
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from support.ways import Subject, Way


def overflowing():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    net[0].weight.data *= 500
    net[1].weight.data *= 500
    return net


class Net(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.net = overflowing().half().requires_grad_(False)

    def forward(self, x):
        return self.net(x)


class Plain(Subject):
    layers = ("net.1",)

    def __init__(self):
        self.torch = torch  # These two are for the line about TorchScript.
        self.inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).half()

    def build(self):
        return Net()

    def output(self, model):
        with torch.no_grad():
            return model(self.inputs).float().numpy()

    def expected(self):
        return self.build().float()(self.inputs.float()).numpy()


PLAIN = Plain()


def with_weights(weights):
    model = Net()
    model.load_state_dict(weights)
    return model


def load_distributed(folder):
    weights = Net().state_dict()
    dcp.load(weights, checkpoint_id=folder / "dcp")
    return with_weights(weights)


def compiled(model, _):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def scripted(model, _):
    torch.jit.script(model)
    return model


def averaged(model, _):
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    return average


def with_checkpointing(model, _):
    apply_activation_checkpointing(model, check_fn=lambda layer: isinstance(layer, nn.Linear))
    return model


def exported(model, folder):
    program = torch.export.export(model, (PLAIN.inputs,), strict=False)
    torch.export.save(program, folder / "model.pt2")


def to_onnx(model, folder):
    torch.onnx.export(model.eval(), (PLAIN.inputs,), folder / "model.onnx", input_names=["x"])


def from_onnx(folder):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0])


WAYS = [
    Way("`copy.deepcopy`", PLAIN, lambda model, _: copy.deepcopy(model)),
    Way("`.to`, `.half` and `.float`", PLAIN, lambda model, _: model.float().to("cpu").half()),
    Way("`torch.compile`", PLAIN, compiled),
    Way("`DataParallel`", PLAIN, lambda model, _: nn.DataParallel(model)),
    Way("An `AveragedModel` that is made after the repair", PLAIN, averaged),
    Way("`apply_activation_checkpointing`", PLAIN, with_checkpointing),
    Way(
        "`torch.save(model)`",
        PLAIN,
        lambda model, folder: torch.save(model, folder / "model.pt"),
        lambda folder: torch.load(folder / "model.pt", weights_only=False),
        needs_halfstep=True,
    ),
    Way(
        "`torch.export.save`",
        PLAIN,
        exported,
        lambda folder: torch.export.load(folder / "model.pt2").module(),
    ),
    Way(
        "`torch.jit.trace`",
        PLAIN,
        lambda model, folder: torch.jit.trace(model, PLAIN.inputs).save(folder / "model.pt"),
        lambda folder: torch.jit.load(folder / "model.pt"),
    ),
    Way("`torch.onnx.export`", PLAIN, to_onnx, from_onnx),
    Way("`torch.jit.script`", PLAIN, scripted, line=0),
    Way("`torch.fx.symbolic_trace`", PLAIN, lambda model, _: torch.fx.symbolic_trace(model)),
    Way(
        "`torch.save(model.state_dict())`",
        PLAIN,
        lambda model, folder: torch.save(model.state_dict(), folder / "weights.pt"),
        lambda folder: with_weights(torch.load(folder / "weights.pt", weights_only=True)),
        line=0,
    ),
    Way(
        "`load_state_dict` into another model",
        PLAIN,
        lambda model, _: with_weights(model.state_dict()),
        line=0,
    ),
    Way(
        "`safetensors.torch.save_model`",
        PLAIN,
        lambda model, folder: safetensors.torch.save_model(model, str(folder / "weights")),
        lambda folder: with_weights(safetensors.torch.load_file(folder / "weights")),
        line=0,
    ),
    Way(
        "`torch.distributed.checkpoint.save`",
        PLAIN,
        lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder / "dcp"),
        load_distributed,
        line=0,
    ),
    Way(
        "`PyTorchModelHubMixin.save_pretrained`",
        PLAIN,
        lambda model, folder: model.save_pretrained(folder),
        Net.from_pretrained,
        line=0,
    ),
    Way(
        "Accelerate's `save_model` and `save_state`",
        PLAIN,
        lambda model, folder: accelerate.Accelerator(cpu=True).save_model(model, folder),
        lambda folder: with_weights(safetensors.torch.load_file(folder / "model.safetensors")),
        line=0,
    ),
]
