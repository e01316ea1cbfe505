"""The oracle is the trained model's embeddings."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fsdpconv
from tests.support import zoo
from tests.support.common import on_gloo, read_folder, save_dcp, snapshot
from tests.support.peft_runs import shake

pytestmark = pytest.mark.filterwarnings("ignore")
SENTENCES = ["a b c", "c c a b b a b c a"]


def embeddings(model):
    model = SentenceTransformer(model, device="cpu") if isinstance(model, str) else model
    return model.encode(SENTENCES, convert_to_tensor=True)


@pytest.fixture
def model():
    zoo.small_model("BertModel").save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("bert")
    parts = [
        modules.Transformer("bert", max_seq_length=6),
        modules.Pooling(32, "cls"),
        modules.Dense(32, 8),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=parts, device="cpu").save("base", create_model_card=False)
    return SentenceTransformer("base", device="cpu")


@pytest.mark.parametrize("start", ["0.model.", "loss.model.0.auto_model."])
def test_pooling_and_the_trained_dense_module_come_along(start, model):
    wrapper = start.partition("0.")[0]
    state = shake(model).state_dict()
    save_dcp({wrapper + name.replace("0.model.", start.removeprefix(wrapper), 1): t for name, t in state.items()})
    assert fsdpconv.convert("ckpt", "out", model="base").warnings == []
    assert torch.equal(embeddings("out"), embeddings(model)) and not torch.equal(embeddings("base"), embeddings(model))
    assert fsdpconv.diff("ckpt", "out", model="base").equal
    assert set(fsdpconv.push("out", "me/model", dry_run=True).files) == set(snapshot("out"))


def test_check_and_diff_read_the_modules_files(model):
    shutil.copytree("base", "copy")
    assert fsdpconv.check("copy").ok and fsdpconv.diff("base", "copy").equal
    save_file(
        {name: t * torch.nan for name, t in read_folder("base/2_Dense").items()}, "copy/2_Dense/model.safetensors"
    )
    assert not fsdpconv.check("copy").ok and not fsdpconv.diff("base", "copy").equal


def test_the_transformer_alone_keeps_the_bases_modules(model):
    save_dcp(shake(model[0]).auto_model.state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert torch.equal(embeddings("out"), embeddings(model))


def test_a_classifier_that_was_started_from_it_gets_no_modules(model):
    save_dcp(transformers.BertForSequenceClassification.from_pretrained("base").state_dict())
    fsdpconv.convert("ckpt", "out", model="base")
    assert not Path("out/modules.json").exists()


@pytest.mark.parametrize("mode", ["merge", "adapter"])
def test_lora(mode, model):
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query", "value"]))
    save_dcp(shake(model).state_dict())
    fsdpconv.convert("ckpt", "out", model="base", lora=mode, lora_alpha=6)
    torch.testing.assert_close(embeddings("out"), embeddings(model))


@pytest.mark.parametrize(("base", "width"), [("bert", 8), ("base", 9)])
def test_a_module_that_the_base_does_not_describe_is_refused(base, width, model):
    model[2] = modules.Dense(32, width)
    save_dcp(model.state_dict())
    with pytest.raises(fsdpconv.Error, match=r"SentenceTransformer\.save"):
        fsdpconv.convert("ckpt", "out", model=base)
    fsdpconv.convert("ckpt", "without", model="bert", exclude="2.*", allow="modules")
    assert read_folder("without").keys() == read_folder("bert").keys()
    model.save("as-trained", create_model_card=False)
    fsdpconv.convert("ckpt", "out", model="as-trained")
    assert torch.equal(embeddings("out"), embeddings(model))


def test_a_router_is_refused_and_its_state_dict_loads(model):
    routed = SentenceTransformer(
        modules=[modules.Router.for_query_document([model[0]], [model[0]]), model[1]], device="cpu"
    )
    routed.save("routed", create_model_card=False)
    save_dcp(shake(routed).state_dict())
    with pytest.raises(fsdpconv.UnsupportedError, match="to-torch --names stored"):
        fsdpconv.convert("ckpt", "out", model="routed")
    fsdpconv.to_torch("ckpt", "state.pt", names="stored")
    (fresh := SentenceTransformer("routed", device="cpu")).load_state_dict(torch.load("state.pt"))
    assert torch.equal(embeddings(fresh), embeddings(routed))


@pytest.mark.network
def test_minilm_after_a_sharded_training_step():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(name, device="cpu")

    def train(rank):
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model[0].auto_model.encoder.layer, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        first, second = model(model.preprocess(SENTENCES))["sentence_embedding"]
        (first @ second).backward()
        optimizer.step()
        dcp.save({"model": get_model_state_dict(model)}, checkpoint_id="ckpt")
        gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if rank == 0:
            torch.save(gathered, "gathered.pt")

    on_gloo(2, train)
    assert fsdpconv.convert("ckpt", "out", model=name).warnings == []
    untrained = embeddings(model)
    model.load_state_dict(torch.load("gathered.pt"))
    assert torch.equal(embeddings("out"), embeddings(model)) and not torch.equal(embeddings(model), untrained)


def test_a_student_gets_its_own_modules_and_not_its_teachers(model):
    teacher = SentenceTransformer("base", device="cpu")
    save_dcp(torch.nn.ModuleDict({"a_teacher": teacher, "student": shake(model)}).state_dict())
    with pytest.raises(fsdpconv.AmbiguousError, match=r"--include 'student\.\*'"):
        fsdpconv.convert("ckpt", "out", model="base")
    assert fsdpconv.convert("ckpt", "out", model="base", include="student.*").warnings == []
    assert torch.equal(embeddings("out"), embeddings(model))


def test_a_module_that_the_checkpoint_lacks_is_taken_from_the_base_only_on_request(model):
    model.save("as-trained", create_model_card=False)
    save_dcp({name: tensor for name, tensor in model.state_dict().items() if not name.startswith("2.")})
    with pytest.raises(fsdpconv.AmbiguousError, match="--fill-missing"):
        fsdpconv.convert("ckpt", "out", model="as-trained")
    fsdpconv.convert("ckpt", "out", model="as-trained", fill_missing=True)
    assert torch.equal(embeddings("out"), embeddings(model))
