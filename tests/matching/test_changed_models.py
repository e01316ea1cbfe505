"""A model whose modules were replaced, wrapped or renamed for training, so that no class runs it as it is stored."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrizations, prune

import fsdpconv
from tests.support.common import IDS, edit_json, load_strictly, read_json, real_warnings, save_dcp
from tests.support.zoo import small_model


def with_base(base, trained=None, **changes):
    small_model(base, **changes).save_pretrained("base")
    return small_model(trained or base, **changes)


def renamed(model, old, new):
    return {name.replace(old, new): tensor for name, tensor in model.state_dict().items()}


def refused(pattern, code, **options):
    with pytest.raises(fsdpconv.Error, match=pattern) as refusal:
        fsdpconv.convert("ckpt", "out", model="base", **options)
    assert refusal.value.code == code


@pytest.mark.parametrize("wrapper", ["", "net."])
@pytest.mark.parametrize(
    ("base", "trained", "head", "stored"),
    [
        ("LlamaForCausalLM", None, "lm_head.", "lm_head.0."),
        ("LlamaForCausalLM", None, "lm_head.weight", "lm_head.weight_orig"),
        ("LlamaForCausalLM", None, "lm_head.", "output."),
        ("LlavaForConditionalGeneration", None, "lm_head.", "lm_head.0."),
        ("BertForSequenceClassification", None, "classifier.", "fc."),
        ("BertForMaskedLM", "BertForSequenceClassification", "classifier.", "classifier.1."),
        ("BertModel", "BertForSequenceClassification", "classifier.", "classifier.1."),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "score.", "score.1."),
        ("GPT2LMHeadModel", "GPT2ForSequenceClassification", "score.", "score.1."),
    ],
)
def test_a_head_under_another_name_is_not_left_unused(base, trained, head, stored, wrapper):
    model = with_base(base, trained)
    save_dcp({wrapper + name: tensor for name, tensor in renamed(model, head, stored).items()})
    refused(f"only without {wrapper}{stored}", "class")
    fsdpconv.convert("ckpt", "out", model="base", rename=[f"{stored}={head}"])
    with torch.no_grad():
        assert torch.equal(load_strictly("out", type(model))(input_ids=IDS).logits, model(input_ids=IDS).logits)


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_that_holds_where_the_config_names_no_class_of_todays(architectures):
    save_dcp(renamed(with_base("LlamaForCausalLM", tie_word_embeddings=False), "lm_head.", "lm_head.1."))
    edit_json("base/config.json", architectures=architectures)
    refused(r"lm_head\.1\.weight", "class")


@pytest.mark.parametrize("options", [{}, {"fill_missing": True}])
@pytest.mark.parametrize("is_tied", [False, True])
def test_neither_the_embedding_nor_the_bases_head_takes_a_trained_heads_place(is_tied, options):
    model = with_base("LlamaForCausalLM", tie_word_embeddings=is_tied)
    save_dcp(model.model.state_dict(prefix="model.") | {"head.weight": torch.rand_like(model.lm_head.weight)})
    refused(r"only without head\.weight", "class", **options)


@pytest.mark.parametrize(
    "options", [{"set_config": {"architectures": ["LlamaModel"]}}, {"allow": "class"}, {"exclude": "score.*"}]
)
def test_the_bare_model_can_be_asked_for(options):
    model = with_base("LlamaForCausalLM", "LlamaModel", tie_word_embeddings=False)
    save_dcp(model.state_dict(prefix="backbone.") | {"score.0.weight": torch.rand(1, 32)})
    fsdpconv.convert("ckpt", "out", model="base", **options)
    with torch.no_grad():
        assert torch.equal(transformers.AutoModel.from_pretrained("out")(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize(("kind", "extra"), [("LlamaModel", "v_head.weight"), ("LlamaForCausalLM", "score.0.weight")])
def test_a_module_beside_a_whole_model_is_only_warned_of(kind, extra):
    model = with_base("LlamaForCausalLM", kind, tie_word_embeddings=False)
    save_dcp(model.state_dict(prefix="net.") | {extra: torch.rand(1, 32)})
    assert extra in real_warnings(fsdpconv.convert("ckpt", "out", model="base"))[0]
    assert read_json("out/config.json")["architectures"] == [kind]


def test_a_classifier_on_a_pooler_is_not_taken_for_one_without():
    model = with_base("RobertaForMaskedLM", "RobertaModel")
    save_dcp(model.state_dict(prefix="roberta.") | torch.nn.Linear(32, 3).state_dict(prefix="classifier."))
    refused(r"only without roberta\.pooler", "class")


def with_an_old_base(kind):
    """In early releases of transformers every classifier had a pooler, and many are still published with it."""
    model = with_base(kind)
    pooler = torch.nn.Linear(32, 32).state_dict(prefix=f"{model.base_model_prefix}.pooler.dense.")
    save_file(load_file("base/model.safetensors") | pooler, "base/model.safetensors", {"format": "pt"})
    return model


def test_the_unused_pooler_of_a_base_does_not_hinder_a_merge_or_its_own_conversion():
    model = with_an_old_base("RobertaForSequenceClassification")
    fsdpconv.convert("base", "copy")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained("ckpt")
    fsdpconv.convert("ckpt", "out", model="base", lora="merge")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    with torch.no_grad():
        torch.testing.assert_close(merged(IDS).logits, model(IDS).logits)


def test_a_sequence_classifier_that_was_started_from_an_old_token_classifier_is_not_taken_for_one():
    with_an_old_base("BertForTokenClassification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    save_dcp(model.state_dict())
    refused(r"only without bert\.pooler", "class")
    fsdpconv.convert("ckpt", "out", model="base", set_config={"architectures": ["BertForSequenceClassification"]})
    with torch.no_grad():
        assert torch.equal(load_strictly("out", type(model))(IDS).logits, model(IDS).logits)


def test_a_changed_pooler_is_not_taken_for_none():
    model = with_base("BertModel")
    parametrizations.weight_norm(model.pooler.dense)
    save_dcp(model.state_dict())
    refused(r"pooler\.dense\.parametrizations", "unexpected")


@pytest.mark.parametrize(
    ("kind", "part", "stored", "code"),
    [
        ("WhisperForConditionalGeneration", "model.encoder.", "audio.", "class"),
        ("LlavaForConditionalGeneration", "multi_modal_projector.", "mm_projector.", "names"),
        ("LlavaForConditionalGeneration", "model.vision_tower.", "vision_encoder.", "names"),
    ],
)
def test_a_renamed_part_is_named_in_the_refusal(kind, part, stored, code):
    save_dcp(renamed(with_base(kind), part, stored))
    refused(stored, code)


def test_a_tower_with_a_head_can_be_chosen():
    whole = with_base("CLIPModel")
    whole.config.vision_config.projection_dim = whole.config.projection_dim
    whole.save_pretrained("base")
    save_dcp({name: tensor for name, tensor in whole.state_dict().items() if name.startswith("vis")})
    refused("lacks", "missing")
    fsdpconv.convert("ckpt", "out", model="base", set_config={"architectures": ["CLIPVisionModelWithProjection"]})
    tower = load_strictly("out", transformers.CLIPVisionModelWithProjection)
    assert torch.equal(tower.visual_projection.weight, whole.visual_projection.weight)


def test_a_pruned_layer_does_not_lose_its_mask():
    model = with_base("LlamaForCausalLM")
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    save_dcp(model.state_dict())
    refused("weight_mask", "unexpected", rename=["weight_orig=weight"])


@pytest.mark.parametrize("name", ["mlp.up_proj.mask", "self_attn.head_mask", "mlp.freqs", "mlp.norm.running_mean"])
def test_a_name_like_a_buffers_does_not_excuse_a_tensor_inside_the_model(name):
    save_dcp(with_base("LlamaForCausalLM").state_dict() | {f"model.layers.0.{name}": torch.rand(32)})
    refused(name, "unexpected")
