"""The oracle is a real pipeline's image."""

import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fsdpconv
from tests.support.common import randomize, read_folder, read_json, save_dcp, snapshot
from tests.support.peft_runs import shake

pytestmark = pytest.mark.filterwarnings("ignore")
TARGETS = ["to_q", "to_v", "to_out.0", "conv1"]


@pytest.fixture
def pipeline():
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    text = {
        "vocab_size": 20,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    made = diffusers.StableDiffusionPipeline(vae, encoder, None, unet, scheduler, None, None, None, False)
    made.save_pretrained("base")
    return made


def opened(folder="base", **components):
    return diffusers.StableDiffusionPipeline.from_pretrained(folder, tokenizer=None, **components)


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    prompt = pipeline.text_encoder.eval()(torch.arange(5)[None])[0]
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    return pipeline(prompt_embeds=prompt, generator=torch.Generator().manual_seed(0), **options).images


def are_alike(first, second):
    """Weights that are mapped from a file are aligned otherwise, and torch then sums in another order."""
    return torch.allclose(first, second, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", ["5GB", "40kB"])
@pytest.mark.parametrize("model", ["base", "base/unet"])
def test_a_trained_unet_gives_the_same_image(model, size, pipeline):
    untrained = image(pipeline)
    save_dcp({"model": torch.nn.ModuleDict({"net": shake(pipeline.unet)}).state_dict()})
    result = fsdpconv.convert("ckpt", "out", model=model, max_shard_size=size)
    assert result.warnings == [] and result.verdict.startswith("UNet2DConditionModel opens this")
    assert Path("out/config.json").read_bytes() == Path("base/unet/config.json").read_bytes()
    found = image(opened(unet=diffusers.UNet2DConditionModel.from_pretrained("out")))
    assert are_alike(found, image(pipeline)) and not are_alike(found, untrained)
    assert fsdpconv.check("out").ok and fsdpconv.diff("ckpt", "out").equal
    assert set(fsdpconv.push("out", "me/model", dry_run=True).files) == set(snapshot("out"))


@pytest.mark.parametrize("component", ["unet", "vae", "text_encoder"])
def test_overwriting_a_component_leaves_no_old_weights_in_force(component, pipeline):
    shutil.copytree("base", "copy")
    if component != "text_encoder":
        getattr(pipeline, component).save_pretrained(f"copy/{component}", max_shard_size="10kB")
        getattr(pipeline, component).save_pretrained(f"copy/{component}", variant="fp16")
    save_dcp(shake(getattr(pipeline, component)).state_dict())
    assert fsdpconv.convert("ckpt", f"copy/{component}", model="base", overwrite=True).warnings == []
    assert len(list(Path("copy", component).glob("*.safetensors"))) == 1
    assert are_alike(image(opened("copy")), image(pipeline))


def test_a_whole_pipeline_is_no_out_and_several_components_need_a_choice(pipeline):
    shutil.copytree("base", "copy")
    save_dcp(pipeline.unet.state_dict())
    with pytest.raises(fsdpconv.OutputError, match="one component"):
        fsdpconv.convert("ckpt", "copy", model="base", overwrite=True)
    save_dcp(torch.nn.ModuleDict({"unet": pipeline.unet, "vae": pipeline.vae}).state_dict(), "both")
    with pytest.raises(fsdpconv.AmbiguousError, match="--model base/unet"):
        fsdpconv.convert("both", "out", model="base")
    fsdpconv.convert("both", "out", model="base/unet", include="unet.*")
    assert read_folder("out").keys() == pipeline.unet.state_dict().keys()


def test_a_changed_config_is_compared_with_the_installed_diffusers(pipeline):
    wider = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config, in_channels=9, layers_per_block=2)
    save_dcp(wider.state_dict())
    with pytest.raises(fsdpconv.DamagedError, match="--set-config"):
        fsdpconv.convert("ckpt", "out", model="base/unet")
    assert not fsdpconv.convert(
        "ckpt", "out", model="base/unet", set_config={"in_channels": 9, "layers_per_block": 2}
    ).warnings
    torch.testing.assert_close(type(wider).from_pretrained("out").state_dict(), wider.state_dict())


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("model", ["base", "base/unet"])
def test_lora_loads_into_a_pipeline_with_its_alpha_and_merges(model, alone, pipeline):
    pipeline.unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=9, target_modules=TARGETS))
    shake(pipeline.unet)
    wanted = image(pipeline)
    save_dcp(peft.get_peft_model_state_dict(pipeline.unet) if alone else pipeline.unet.state_dict())
    assert fsdpconv.convert("ckpt", "adapter", model=model, lora="adapter", lora_alpha=9).warnings == []
    assert "0" not in read_json("adapter/adapter_config.json")["target_modules"]
    loaded = opened()
    loaded.load_lora_weights("adapter")
    assert are_alike(image(loaded), wanted)
    assert fsdpconv.check("adapter").ok
    assert set(fsdpconv.push("adapter", "me/model", dry_run=True).files) == set(snapshot("adapter"))
    # diffusers' own file is a source too, and brings its alpha.
    for number, (source, alpha) in enumerate([("ckpt", 9), ("adapter/pytorch_lora_weights.safetensors", None)]):
        Path("adapter/adapter_config.json").unlink(missing_ok=True)
        fsdpconv.convert(source, f"merged{number}", model=model, lora="merge", lora_alpha=alpha)
        merged = opened(unet=diffusers.UNet2DConditionModel.from_pretrained(f"merged{number}"))
        assert are_alike(image(merged), wanted)


def test_another_librarys_files_come_along_unchanged():
    """As LeRobot lays out a policy."""
    model = randomize(torch.nn.Sequential(torch.nn.Linear(4, 30), torch.nn.Linear(30, 2)))
    save_dcp(model.state_dict(), "step/pytorch_model_fsdp_0")
    statistics = "policy_preprocessor_step_3_normalizer_processor.safetensors"
    Path("step/config.json").write_text('{"type": "act", "dtype": "float32"}')
    Path("step/policy_preprocessor.json").write_text(f'{{"steps": [{{"state_file": "{statistics}"}}]}}')
    save_file({"action.mean": torch.rand(2, 2)}, f"step/{statistics}")
    assert fsdpconv.convert("step", "out", dtype="bf16", max_shard_size=100).warnings == []
    files = snapshot("out")
    assert files.pop("model.safetensors") and files.pop("model.safetensors.index.json")
    assert files == {name: data for name, data in snapshot("step").items() if "/" not in name}
    assert fsdpconv.diff("step", "out", dtype="bf16").equal
    assert statistics in fsdpconv.push("out", "me/model", dry_run=True).files


def test_only_what_load_lora_weights_adapts_gets_its_file(pipeline):
    """A pipeline's second denoiser has its adapter under the first one's name. A VAE has none."""
    shutil.copytree("base/unet", "base/unet_2")
    for name, model in (("unet_2", pipeline.unet), ("vae", pipeline.vae)):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["conv1"]))
        save_dcp(model.state_dict(), f"ckpt-{name}")
        fsdpconv.convert(f"ckpt-{name}", name, model=f"base/{name}", lora="adapter", lora_alpha=8)
    assert {name.partition(".")[0] for name in read_folder("unet_2")} == {"unet", "base_model"}
    assert not Path("vae/pytorch_lora_weights.safetensors").exists()


def test_an_adapter_with_whole_modules_opens_in_peft_or_merges(pipeline):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], modules_to_save=["conv_out"])
    save_dcp(shake(peft.get_peft_model(pipeline.unet, config)).state_dict())
    options = {"model": "base/unet", "lora_alpha": 6}
    assert (
        "PeftModel.from_pretrained, or use --lora merge"
        in fsdpconv.convert("ckpt", "out", lora="adapter", **options).warnings[0]
    )
    peft.PeftModel.from_pretrained((adapted := opened()).unet, "out")
    assert are_alike(image(adapted), image(pipeline))
    fsdpconv.convert("ckpt", "merged", lora="merge", **options)
    assert are_alike(image(opened(unet=diffusers.UNet2DConditionModel.from_pretrained("merged"))), image(pipeline))


def test_a_changed_config_is_not_excused_by_the_bases_weights(pipeline):
    save_dcp(pipeline.unet.state_dict())
    with pytest.raises(fsdpconv.DamagedError) as refusal:
        fsdpconv.convert("ckpt", "out", model="base/unet", set_config={"in_channels": 9})
    assert refusal.value.code == "shape"
