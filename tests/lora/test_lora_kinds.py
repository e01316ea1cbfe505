"""LoRA beyond a Llama's attention. The oracle is the output of the model that PEFT trained."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fsdpconv
from tests.support import zoo
from tests.support.common import (
    IDS,
    assert_same,
    edit_json,
    language_model,
    load_strictly,
    logits,
    read_folder,
    read_json,
    real_warnings,
    save_dcp,
)
from tests.support.families import EXPERTS, FAMILIES
from tests.support.peft_runs import QV, SETTINGS, shake, train

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCES = ["whole", "alone"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
CONFIGS = peft.tuners.lora.config


def outputs(model):
    extra = {"decoder_input_ids": IDS} if getattr(model.config, "is_encoder_decoder", False) else {}
    with torch.no_grad():
        return model.eval()(input_ids=IDS, **extra)[0]


def assert_close(model, trained):
    torch.testing.assert_close(outputs(model), outputs(trained), atol=2e-4, rtol=1e-4)


def assert_both_routes(source, trained, prepare=lambda base: base, **options):
    kind = type(trained.get_base_model())
    options = {"model": "base"} | (options or {"lora_config": SETTINGS})
    fsdpconv.convert(source, "merged", lora="merge", **options)
    assert read_json("merged/config.json")["architectures"] == [kind.__name__]
    assert_close(load_strictly("merged", kind), trained)
    result = fsdpconv.convert(source, "adapter", lora="adapter", **options)
    assert real_warnings(result) == [] and result.verdict.startswith(f"PEFT opens this on {kind.__name__}")
    base = getattr(transformers, read_json("base/config.json")["architectures"][0]).from_pretrained("base")
    assert_close(peft.PeftModel.from_pretrained(prepare(base), "adapter"), trained)


MIXTURES = {
    "usual targets": (FAMILIES["qwen3_moe"], {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "all-linear": (FAMILIES["mixtral"], {"target_modules": "all-linear"}),
    "dense and shared layers too": (FAMILIES["deepseek_v3"], {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "only a square stack": (
        lambda: language_model("qwen3_moe", num_experts=3, **EXPERTS | {"moe_intermediate_size": 16}),
        {"target_modules": [], "target_parameters": STACKS[1:], "use_rslora": True},
    ),
    "transposed and square": (
        lambda: language_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16),
        {"target_modules": [], "target_parameters": STACKS[1:]},
    ),
    "transposed": (
        lambda: language_model("gpt_oss", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16),
        {"target_modules": QV, "target_parameters": STACKS, "rank_pattern": {"down_proj": 2}},
    ),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_experts_merge_under_their_published_names_and_export(mixture, source):
    base, settings = MIXTURES[mixture]
    assert_both_routes(source, train(base(), **settings))
    assert read_folder("merged").keys() == read_folder("base").keys()
    assert_same(read_folder("adapter"), read_folder("saved"))


def test_large_experts_merge_alike_for_any_threads():
    base = language_model(
        "qwen3_moe", num_experts=3, hidden_size=704, num_hidden_layers=1, **EXPERTS | {"moe_intermediate_size": 500}
    )
    trained = train(base, target_modules=[], target_parameters=STACKS)
    for threads in (1, 4):
        fsdpconv.convert("alone", f"out{threads}", model="base", lora="merge", lora_config=SETTINGS, threads=threads)
    assert_same(read_folder("out1"), read_folder("out4"))
    torch.testing.assert_close(dict(load_strictly("out1").state_dict()), dict(trained.merge_and_unload().state_dict()))


@pytest.mark.parametrize("mode", ["merge", "adapter"])
def test_experts_need_the_config_that_peft_saved(mode):
    train(FAMILIES["qwen3_moe"](), target_modules="all-linear")
    with pytest.raises(fsdpconv.AmbiguousError, match=r"target_parameters.*--lora-config"):
        fsdpconv.convert("whole", "out", model="base", lora=mode, lora_alpha=7)


def test_an_adapter_for_each_expert_as_transformers_4_trained_them():
    FAMILIES["mixtral"]().save_pretrained("base")
    name = "model.layers.1.block_sparse_moe.experts.2.w3"
    down, up = torch.randn(2, 16), torch.randn(8, 2)
    save_dcp({f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up})
    fsdpconv.convert("ckpt", "out", model="base", lora="merge", lora_alpha=4)
    wanted = read_folder("base")
    wanted[f"{name}.weight"] += 2 * up @ down
    torch.testing.assert_close(read_folder("out"), wanted)


def with_added_tokens(base):
    base.resize_token_embeddings(41, mean_resizing=False)
    return base


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ENDS}, {"trainable_token_indices": [40, 4, 38]}], ids=str)
def test_added_tokens(settings, tied, source):
    trained = train(language_model(tie_word_embeddings=tied), with_added_tokens, target_modules=QV, **settings)
    assert_both_routes(source, trained, with_added_tokens)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("indices", [[5, 3], {"embed_tokens": [5, 3], "lm_head": [7]}], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_trainable_tokens(tied, indices, source):
    trained = train(language_model(tie_word_embeddings=tied), target_modules=QV, trainable_token_indices=indices)
    assert_both_routes(source, trained)
    with pytest.raises(fsdpconv.AmbiguousError, match="trainable_token_indices"):
        fsdpconv.convert(source, "out", model="base", lora="merge", lora_alpha=7)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForMaskedLM", {"target_modules": ["query", "word_embeddings"]}),
        ("BartForConditionalGeneration", {"target_modules": QV, "modules_to_save": ["lm_head"]}),
        ("T5ForConditionalGeneration", {"target_modules": ["q", "lm_head"]}),
        ("GPTBigCodeForCausalLM", {"target_modules": ["c_proj"]}),
        ("GPT2LMHeadModel", {"target_modules": ["c_proj"]}),
    ],
)
def test_ties_and_transposes_are_the_models_own(name, settings, source):
    assert_both_routes(source, train(zoo.small_model(name), **settings))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("options", [{"lora_config": SETTINGS}, {"lora_alpha": 7}], ids=str)
@pytest.mark.parametrize(("head", "task"), [("Sequence", "SEQ_CLS"), ("Token", "TOKEN_CLS")])
def test_a_classifier_from_a_language_model(head, task, options, source):
    def with_head(_):
        return getattr(transformers, f"LlamaFor{head}Classification").from_pretrained("base", num_labels=3)

    assert_both_routes(
        source, train(language_model(), with_head, target_modules=QV, task_type=task), with_head, **options
    )
    assert read_json("adapter/adapter_config.json")["task_type"] == task


@pytest.mark.parametrize("source", SOURCES)
def test_a_wrapper_around_the_peft_model(source):
    trained = train(language_model(), target_modules=QV, alpha_pattern={r"^model\.layers\.0.*": 2})
    state = trained.state_dict() if source == "whole" else read_folder("saved")
    save_dcp({"state_dict": {f"policy.{name}": tensor for name, tensor in state.items()}})
    assert_both_routes("ckpt", trained)


def test_an_adapter_that_was_put_straight_into_a_wrapped_model():
    base = language_model()
    base.save_pretrained("base")
    base.add_adapter(peft.LoraConfig(r=3, lora_alpha=7, target_modules=QV))
    save_dcp({"state_dict": torch.nn.ModuleDict({"net": shake(base)}).state_dict()})
    fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_alpha=7)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load_strictly("base"), "out")), logits(base))


def test_what_was_unfrozen_by_hand_stays_in_the_adapter():
    trained = train(language_model(attention_bias=True), target_modules=QV, bias="all")
    trained.get_base_model().model.norm.weight.data += 1
    save_dcp(trained.state_dict())
    fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_alpha=7)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load_strictly("base"), "out")), logits(trained))


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 1}, {"head_dim": 8}], ids=str)
def test_an_adapter_for_another_model_is_refused(changes):
    train(language_model(), target_modules=QV)
    language_model(**changes).save_pretrained("other")
    with pytest.raises(fsdpconv.Error, match="Check --model"):
        fsdpconv.convert("alone", "out", model="other", lora_alpha=7)
    assert not fsdpconv.check("alone", model="other").ok


def test_qlora_merges_into_the_unquantized_weights():
    trained = train(language_model(), target_modules=QV)
    state = trained.state_dict()
    for name in [name for name in state if re.search(r"_proj\.(base_layer\.)?weight", name)]:
        state[name] = torch.zeros(state[name].numel() // 2, 1, dtype=torch.uint8)
        state |= {f"{name}.absmax": torch.ones(4), f"{name}.quant_state.bitsandbytes__nf4": torch.ones(9).byte()}
    save_dcp(state)
    with pytest.raises(fsdpconv.SourceError, match=r"quantized.*--model"):
        fsdpconv.convert("ckpt", "out", lora_alpha=7)
    result = fsdpconv.convert("ckpt", "out", model="base", lora_alpha=7)
    assert any("are quantized, so LoRA was merged into those of" in note for note in result.notes)
    assert_close(load_strictly("out"), trained)


VARIANTS = {
    "alora_invocation_tokens": [5, 6],
    "layer_replication": [(0, 2), (1, 2)],
    "kasa_config": CONFIGS.KasaConfig(),
    "use_bdlora": CONFIGS.BdLoraConfig(target_modules_bd_a=["v_proj"], target_modules_bd_b=["q_proj"], nblocks=2),
}


@pytest.mark.parametrize("option", VARIANTS)
def test_a_variant_that_cannot_be_merged_is_exported(option):
    trained = train(language_model(), r=4, target_modules=QV, task_type="CAUSAL_LM", **{option: VARIANTS[option]})
    with pytest.raises(fsdpconv.UnsupportedError, match=f"{option}.*--lora adapter"):
        fsdpconv.convert("whole", "out", model="base", lora_config=SETTINGS)
    fsdpconv.convert("whole", "out", model="base", lora_config=SETTINGS, lora="adapter")
    assert_close(peft.PeftModel.from_pretrained(load_strictly("base"), "out"), trained)


def test_an_unknown_field_stops_a_merge_only_if_it_is_set():
    train(language_model(), target_modules=QV)
    edit_json(SETTINGS, use_something_new=False)
    fsdpconv.convert("whole", "first", lora_config=SETTINGS)
    edit_json(SETTINGS, use_something_new=True)
    with pytest.raises(fsdpconv.UnsupportedError, match="use_something_new"):
        fsdpconv.convert("whole", "second", lora_config=SETTINGS)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "config",
    [
        peft.AdaLoraConfig(target_modules=QV, total_step=5),
        peft.IA3Config(target_modules=QV, feedforward_modules=[]),
        peft.OFTConfig(target_modules=QV, oft_block_size=4),
        peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_other_methods_never_pass_for_a_model(config, source):
    model = peft.get_peft_model(language_model(), config)
    save_dcp(model.state_dict() if source == "whole" else peft.get_peft_model_state_dict(model))
    with pytest.raises(fsdpconv.UnsupportedError, match=r"not PEFT's LoRA.*--lora keep"):
        fsdpconv.convert("ckpt", "out")
    assert fsdpconv.convert("ckpt", "out", lora="keep").complete


@pytest.mark.parametrize("rank", [0, 2])
def test_check_finds_adapters_that_one_rank_alone_trained(rank):
    train(language_model(), target_modules=QV)
    assert fsdpconv.check("saved").ok
    tensors = {name: tensor.clone() for name, tensor in read_folder("saved").items()}
    for name, tensor in tensors.items():
        for other, shard in enumerate(tensor.chunk(4)):
            shard *= other == rank or "lora_B" not in name
    save_file(tensors, Path("saved/adapter_model.safetensors"))
    (finding,) = fsdpconv.check("saved").findings
    assert finding.severity == "damage" and f"rank {rank} of 4" in finding.message


@pytest.mark.parametrize("alone", [False, True])
def test_peft_on_a_part_of_the_model_keeps_the_path_to_it(alone):
    model = language_model()
    model.save_pretrained("base")
    model.model = shake(peft.get_peft_model(model.model, peft.LoraConfig(r=3, lora_alpha=7, target_modules=QV)))
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if "lora_" in name or not alone})
    assert real_warnings(fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_alpha=7)) == []
    assert_close(peft.PeftModel.from_pretrained(load_strictly("base"), "out"), model)


def test_a_peft_model_that_was_wrapped_twice():
    trained = train(language_model(), target_modules=QV)
    save_dcp({f"base_model.model.{name}": tensor for name, tensor in trained.state_dict().items()})
    assert_both_routes("ckpt", trained)


def test_added_tokens_in_a_model_with_a_bias_for_each():
    def grown(base):
        base.resize_token_embeddings(60, mean_resizing=False)
        return base

    assert_both_routes("alone", train(zoo.small_model("BartForConditionalGeneration"), grown, target_modules=QV), grown)


@pytest.mark.parametrize("whole", [False, True])
def test_a_tied_embedding_whose_last_rows_were_trained_by_hand(whole):
    trained = train(language_model(tie_word_embeddings=True, vocab_size=400), target_modules=QV)
    trained.get_input_embeddings().weight.requires_grad_().data[-2:] += 1
    save_dcp({name: p.detach() for name, p in trained.named_parameters() if p.requires_grad or whole})
    assert_both_routes("ckpt", trained, lora_alpha=7)


@pytest.mark.parametrize("other", ["v", "model"])
def test_the_advice_on_several_adapters_works_whatever_they_are_named(other):
    model = train(language_model(), target_modules=QV, modules_to_save=["lm_head"])
    model.add_adapter(other, peft.LoraConfig(target_modules=QV, modules_to_save=["lm_head"]))
    save_dcp(model.state_dict())
    with pytest.raises(fsdpconv.UnsupportedError) as refusal:
        fsdpconv.convert("ckpt", "out", lora_alpha=7)
    globs = re.findall(r"--exclude '(.*?)'", str(refusal.value))
    fsdpconv.convert("ckpt", "out", lora="adapter", lora_alpha=7, exclude=globs)
    assert_same(read_folder("out"), read_folder("saved"))


@pytest.mark.parametrize("source", SOURCES)
def test_multihead_attention(source):
    fields = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**fields, image_size=8, patch_size=4))
    trained, pixels = train(base, target_modules=["head.attention"]), torch.rand(1, 3, 8, 8)
    for mode in ("merge", "adapter"):
        assert fsdpconv.convert(source, mode, model="base", lora=mode, lora_config=SETTINGS).warnings == []
    adapted = peft.PeftModel.from_pretrained(type(base).from_pretrained("base"), "adapter")
    for model in (type(base).from_pretrained("merge"), adapted):
        torch.testing.assert_close(model(pixel_values=pixels)[1], trained(pixel_values=pixels)[1], atol=1e-4, rtol=0)


def test_the_tasks_class_is_kept_where_peft_saved_too_little():
    def with_head(_):
        return transformers.DebertaV2ForSequenceClassification.from_pretrained("base")

    train(zoo.small_model("DebertaV2ForMaskedLM"), with_head, target_modules=["query_proj"], task_type="SEQ_CLS")
    result = fsdpconv.convert("alone", "out", model="base", lora="merge", lora_config=SETTINGS, allow="missing")
    assert "pooler.dense" in result.warnings[0] and result.verdict.startswith("DebertaV2ForSequenceClassification")


@pytest.mark.parametrize("source", SOURCES)
def test_the_task_chooses_among_classes_with_the_same_tensors(source):
    def with_head(_):
        return transformers.ModernBertForTokenClassification.from_pretrained("base", num_labels=3)

    settings = {"target_modules": ["Wqkv"], "modules_to_save": ["head"], "task_type": "TOKEN_CLS"}
    assert_both_routes(source, train(zoo.small_model("ModernBertForMaskedLM"), with_head, **settings), with_head)


def test_a_merge_with_transformers_4s_names_brings_a_whole_module_to_its_place():
    """transformers 4 had `language_model.lm_head`, where 5 has `lm_head`."""
    trained = train(FAMILIES["llava"](), target_modules=r".*language_model.*q_proj", modules_to_save=["lm_head"])
    old = {
        "model.model.language_model.": "model.language_model.model.",
        "model.lm_head": "model.language_model.lm_head",
    }
    pattern = re.compile("|".join(old))
    save_dcp({pattern.sub(lambda m: old[m[0]], name): tensor for name, tensor in read_folder("saved").items()})
    fsdpconv.convert("ckpt", "out", model="base", lora="merge", lora_alpha=7)
    assert_close(load_strictly("out", type(trained.get_base_model())), trained)


def test_an_adapter_with_transformers_4s_names_is_compared_with_those_of_its_whole_base():
    trained = train(FAMILIES["llava"](), target_modules=r".*language_model.*q_proj")
    state = {f"base_model.model.{name}": tensor for name, tensor in read_folder("base").items()}
    for name, tensor in read_folder("saved").items():
        state[name.replace("model.model.language_model.", "model.language_model.model.")] = tensor
    save_dcp(state)
    result = fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_alpha=7)
    assert "of transformers 4" in result.verdict and len(read_folder("out")) == len(read_folder("saved"))
    fsdpconv.convert("ckpt", "merged", model="base", lora_alpha=7)
    assert_close(load_strictly("merged", type(trained.get_base_model())), trained)


@pytest.mark.parametrize("source", SOURCES)
def test_a_bare_model_that_a_wrapper_holds_as_its_model(source):
    def bare(_):
        return transformers.AutoModel.from_pretrained("base")

    trained = train(language_model(), bare, target_modules=QV, task_type="FEATURE_EXTRACTION")
    state = trained.state_dict() if source == "whole" else read_folder("saved")
    save_dcp({"state_dict": {f"model.{name}": tensor for name, tensor in state.items()}})
    fsdpconv.convert("ckpt", "out", model="base", lora="adapter", lora_config=SETTINGS)
    assert_close(peft.PeftModel.from_pretrained(bare(None), "out"), trained)


@pytest.mark.parametrize("source", ["whole", "alone"])
def test_an_adapter_on_the_head_with_modules_that_were_trained_whole(source):
    assert_both_routes(source, train(language_model(), target_modules=["lm_head"], modules_to_save=["down_proj"]))
