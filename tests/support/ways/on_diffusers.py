"""The ways in the documentation of diffusers."""

import diffusers
import peft
import torch

from support.ways import Subject, Way

HALF = {"torch_dtype": torch.float16}
OVERFLOWING = "mid_block.resnets.0"


def unet():
    torch.manual_seed(0)
    model = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    model.get_submodule(OVERFLOWING).conv1.weight.data *= 3e5
    return model.half().requires_grad_(False)


def noise_from(model, dtype=torch.float16):
    image = torch.randn(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)).half()
    with torch.no_grad():
        return model(image.to(dtype), 10).sample.float().numpy()


class Model(Subject):
    layers = (OVERFLOWING,)

    def build(self):
        return unet()

    def output(self, model):
        return noise_from(model)

    def expected(self):
        return noise_from(unet().float(), torch.float32)


class Pipeline(Model):
    layers = (f"unet.{OVERFLOWING}",)

    def build(self):
        return diffusers.DDIMPipeline(unet(), diffusers.DDIMScheduler())

    def output(self, model):
        return noise_from(model.unet)


class Transformer(Subject):
    """With an adapter, which that kind of UNet cannot have."""

    layers = ("single_transformer_blocks.0",)

    def base(self):
        torch.manual_seed(0)
        sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
        model = diffusers.FluxTransformer2DModel(
            1, 4, 4, 0, 1, joint_attention_dim=4, pooled_projection_dim=4, **sizes
        )
        model.single_transformer_blocks[0].proj_mlp.weight.data *= 3e3
        model.single_transformer_blocks[0].proj_out.weight.data *= 3e4
        return model.half()

    def build(self):
        model = self.base()
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["proj_out"], lora_alpha=2))
        return model

    def output(self, model, dtype=torch.float16):
        torch.manual_seed(0)
        image, text = torch.randn(2, 1, 3, 4).half().to(dtype)
        places = torch.zeros(3, 3)
        with torch.no_grad():
            result = model(image, text, text[:, 0], torch.ones(1), places, places)
        return result.sample.float().numpy()

    def expected(self):
        return self.output(self.build().float(), torch.float32)


class Attending(Transformer):
    layers = ("single_transformer_blocks.0.attn.to_k",)

    def build(self):
        model = self.base()
        block = model.single_transformer_blocks[0]
        block.proj_mlp.weight.data /= 3e3
        block.proj_out.weight.data[:, 16:] = 0  # So only the attention counts.
        block.attn.to_k.weight.data *= 2e5
        return model


ATTENDING = Attending()
MODEL = Model()
PIPELINE = Pipeline()
ADAPTED = Transformer()


def save(model, folder):
    model.save_pretrained(folder)


def load_adapter(folder):
    model = ADAPTED.base()
    model.load_lora_adapter(folder, prefix=None, weight_name="pytorch_lora_weights.safetensors")
    return model


def fused(model, _):
    model.fuse_lora()
    model.unload_lora()
    return model


def with_fused_projections(model, _):
    model.fuse_qkv_projections()
    return model


def offloaded(model, _):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    return model


def save_average(model, folder):
    from diffusers.training_utils import EMAModel

    average = EMAModel(model.parameters(), model_cls=type(model), model_config=model.config)
    model.save_pretrained(folder / "model")
    average.save_pretrained(folder / "average")


WAYS = [
    Way(
        "A model's `save_pretrained`",
        MODEL,
        save,
        lambda folder: diffusers.UNet2DModel.from_pretrained(folder, **HALF),
        line=0,
    ),
    Way(
        "A pipeline's `save_pretrained`",
        PIPELINE,
        save,
        lambda folder: diffusers.DiffusionPipeline.from_pretrained(folder, **HALF),
        line=0,
    ),
    Way(
        "`EMAModel.save_pretrained`, beside the model's",
        MODEL,
        save_average,
        lambda folder: diffusers.UNet2DModel.from_pretrained(folder / "average", **HALF),
        line=0,
    ),
    Way("`from_pipe`", PIPELINE, lambda made, _: diffusers.DDPMPipeline.from_pipe(made, **HALF)),
    Way("A pipeline's `.to`", PIPELINE, lambda made, _: made.to(torch.float32).to(torch.float16)),
    Way("Offloading", MODEL, offloaded),
    Way("`fuse_qkv_projections`", ATTENDING, with_fused_projections),
    Way("`fuse_lora` and `unload_lora`", ADAPTED, fused),
    Way(
        "`save_lora_adapter` and `save_lora_weights`",
        ADAPTED,
        lambda model, folder: model.save_lora_adapter(folder),
        load_adapter,
        line=1,
    ),
]
