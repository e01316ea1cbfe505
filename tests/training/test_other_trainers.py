"""--for torchtitan and --for megatron, against what those trainers save and compute."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import fsdpconv
from fsdpconv.training import megatron, torchtitan
from tests.support.common import CASES, FIXTURES, SIZES, assert_same, edit_json, language_model, on_gloo, read_folder
from tests.support.families import EXPERTS, FAMILIES, QWEN_TOWER, vision_model
from tests.support.training import read_dcp, use_real_trainers

pytestmark = pytest.mark.filterwarnings("ignore")
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
MIXTURE = EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 6}
ROUTED = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
MODELS = FAMILIES | {
    "qwen3": lambda: language_model("qwen3", tie_word_embeddings=True),
    "kimi_k2": FAMILIES["deepseek_v3"],
    "glm4_moe": lambda: language_model("glm4_moe", attention_bias=True, **ROUTED),
    "gpt_oss": lambda: language_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16),
    "qwen3_5_text": lambda: language_model("qwen3_5_text", **DELTA),
    "qwen3_5_moe_text": lambda: language_model("qwen3_5_moe_text", **DELTA | MIXTURE),
    "qwen3_5": lambda: vision_model("qwen3_5", SIZES | DELTA, QWEN_TOWER),
    "qwen3_5_moe": lambda: vision_model("qwen3_5_moe", SIZES | DELTA | MIXTURE, QWEN_TOWER),
    "dense layers among mixtures": lambda: language_model("qwen3_moe", num_experts=3, mlp_only_layers=[0], **EXPERTS),
}
PAIRS = [("torchtitan", family) for family in torchtitan.MODEL_TYPES]
PAIRS += [("megatron", family) for family in (*megatron.MODEL_TYPES, "dense layers among mixtures")]


def publish(family):
    (model := MODELS.get(family, lambda: language_model(family))()).save_pretrained("base")
    if family == "kimi_k2":
        edit_json("base/config.json", model_type=family)
    return model


@pytest.mark.parametrize(("target", "family"), PAIRS)
def test_there_and_back(target, family):
    publish(family)
    fsdpconv.to_dcp("base", "out", for_=target)
    assert not any(name.startswith("model.") for name in read_dcp("out/release" if target == "megatron" else "out"))
    fsdpconv.convert("out", "back")
    assert_same(read_folder("back"), read_folder("base"))


SAVED = ["deepseek-v3", "gemma2", "gpt-oss", "mixtral-ep2", "qwen2-moe-shared"]
SAVED = [CASES / f"megatron-{name}" for name in SAVED]
SAVED += [CASES / f"torchtitan-{name}" for name in ("deepseek-v3", "gpt-oss", "qwen3.5", "qwen3.5-moe")]
SAVED += sorted((FIXTURES / "torchtitan").glob("*-0.4.0"))


@pytest.mark.parametrize("case", SAVED, ids=lambda path: path.name)
def test_the_result_has_all_that_the_trainer_saves(case):
    target = "megatron" if "megatron" in case.name else "torchtitan"
    fsdpconv.convert(case / "ckpt", "published", model=case / "model")
    fsdpconv.to_dcp("published", "out", for_=target)
    saved, ours = (next(Path(folder).rglob(".metadata")).parent for folder in (case / "ckpt", "out"))
    wanted, found = read_dcp(saved), read_dcp(ours)
    assert_same({name: found[name] for name in wanted}, wanted)
    keys = [dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() for folder in (saved, ours)]
    assert keys[0] - keys[1] <= {"common_state/shard_0_1", "train_state.step"}


def test_megatron_gets_the_prediction_layer_as_one():
    case = CASES / "megatron-ranks-glm-4.5-tp2-pp2"
    fsdpconv.convert(case / "ckpt", "published", model=case / "model")
    fsdpconv.to_dcp("published", "out", for_="megatron")
    names = read_dcp("out/release")
    assert "mtp.layers.0.transformer_layer.mlp.router.weight" in names and not any("layers.2" in name for name in names)
    fsdpconv.convert("out", "back")
    assert_same(read_folder("back"), read_folder("published"))


MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8, "moe_token_dispatcher_type": "allgather"}
IN_MEGATRON = {
    "llama": ({}, {}, (2, 1, 1)),
    "qwen2": ({}, {"add_qkv_bias": True}, (1, 2, 1)),
    "qwen3": ({"tie_word_embeddings": True}, {"qk_layernorm": True}, (2, 1, 1)),
    "qwen3_moe": (EXPERTS | {"num_experts": 4, "norm_topk_prob": True}, MOE | {"qk_layernorm": True}, (1, 1, 2)),
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 8}, MOE, (1, 1, 2)),
}


@pytest.mark.parametrize("family", IN_MEGATRON)
def test_megatron_gives_the_published_logits(family):
    fields, settings, (tp, pp, ep) = IN_MEGATRON[family]
    (model := language_model(family, **fields)).save_pretrained("base")
    fsdpconv.to_dcp("base", "out", for_="megatron")

    def load(rank):
        use_real_trainers()
        import megatron_common as real

        real.stub_cuda()
        real.mpu.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
        config = real.translate_config(model.config, tp, pp, ep, **settings)
        gpt = real.GPTModel(
            config,
            real.get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
            40,
            16,
            pre_process=real.mpu.is_pipeline_first_stage(),
            post_process=real.mpu.is_pipeline_last_stage(),
            parallel_output=False,
            share_embeddings_and_output_weights=model.config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=model.config.rope_parameters["rope_theta"],
        )
        state = real.dist_checkpointing.load({"model": gpt.sharded_state_dict()}, "out/release")
        assert state["checkpoint_version"] == 3
        gpt.load_state_dict(state["model"])
        model.set_experts_implementation("eager")
        real.compare_logits(gpt, model)

    on_gloo(2, load)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_torchtitan_gives_the_published_logits(family):
    shutil.copytree(FIXTURES / f"torchtitan/{family}-0.4.0/model", "base")
    config = transformers.AutoConfig.from_pretrained("base")
    torch.manual_seed(0)
    config.initializer_range = 0.3
    (model := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained("base")
    fsdpconv.to_dcp("base", "out", for_="torchtitan")

    def load(rank):
        use_real_trainers()
        import torchtitan_models

        titan, forward = torchtitan_models.build_040(family)
        state = titan.eval().state_dict()
        dcp.load(state, checkpoint_id="out")
        titan.load_state_dict(state)
        ids = torch.arange(torchtitan_models.LENGTH) * 7 % config.vocab_size
        with torch.no_grad():
            error = 0.03 if family == "qwen3_moe" else 1e-4  # Its experts compute in bf16.
            torch.testing.assert_close(forward(ids), model(ids[None]).logits[0], atol=error, rtol=0)

    on_gloo(1, load)
