"""A quick, generic comparison of shapes with the config. It skips what it does not recognise."""

import re

from fsdpconv.errors import DamagedError
from fsdpconv.model import roles
from fsdpconv.model.config import Config
from fsdpconv.notes import Notes
from fsdpconv.tensors.lazy import Shape, Tensors
from fsdpconv.text import some

_NORM = re.compile(
    r"(input_layernorm|post_attention_layernorm|(^|model\.)norm|ln_1|ln_2|ln_f|final_layer_?norm|output\.LayerNorm)\.weight$"
)
_MATRIX = re.compile(r"(^|\.)(embed_tokens|wte|lm_head|[qkvo]_proj|query_key_value|c_attn)\.weight$")
_OWN_WIDTH = ("word_embed_proj_dim", "embedding_size", "embedding_dim", "input_embedding_size", "embedding_rank")
_OWN_ROWS = ("padded_vocab_size", "additional_vocab_size", "cross_attention_layers", "num_codebooks", "ngram")


def refuse_fragments(tensors: Tensors) -> None:
    """Refuse the 1-D pieces that parameters are while FSDP1 has them sharded."""
    flattened = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) == 1 and ((not tensor.numel and name.endswith(".weight")) or _MATRIX.search(name))
    ]
    if flattened:
        raise DamagedError(
            f"{flattened[0]} has the shape {list(tensors[flattened[0]].shape)}: these are one rank's flattened "
            "fragments, as left by saving the inner model under FSDP's use_orig_params=True (or DeepSpeed ZeRO-3). "
            "The other ranks' values are not in this file. Next time call state_dict() on the FSDP wrapper, on every "
            "rank, and pass the result to save_pretrained(state_dict=...)."
        )


def reconcile(tensors: Tensors, config: Config, notes: Notes, *, shapes_inferred: bool) -> Config:
    """Refuse shapes that contradict the config, except for a resized vocabulary, which is patched."""
    embedding = roles.main_embedding(tensors)
    if embedding and len(tensors[embedding].shape) != 2:
        embedding = None
    width = config.number("hidden_size", "n_embd", "d_model")
    if any(config.text.get(field) not in (None, width) for field in _OWN_WIDTH):
        return config
    if width and (name := _of_another_width(tensors, embedding, width)):
        raise _contradiction(name, tensors, config, f"the hidden size is {width}", shapes_inferred)
    vocabulary = config.number("vocab_size")
    if not embedding or not vocabulary or any(field in config.text for field in _OWN_ROWS):
        return config
    if name := _of_another_vocabulary(tensors, embedding, config, shapes_inferred):
        raise _contradiction(name, tensors, config, f"vocab_size is {vocabulary}", shapes_inferred)
    rows = tensors[embedding].shape[0]
    if rows < vocabulary:
        notes.warn(f"The vocabulary shrank from {vocabulary:,} to {rows:,}. Check that the tokenizer fits it.")
    return config if rows == vocabulary else config.with_vocabulary(rows)


def _contradiction(name: str, tensors: Tensors, config: Config, claim: str, shapes_inferred: bool) -> DamagedError:
    cause = (
        "These files store no global shape, so the last rank's files are probably missing: find them, or those "
        "shards are lost."
        if shapes_inferred
        else "Either the config is another model's (check --model), or one rank's to_local() shards were saved "
        "as if whole, and the rest is lost. Save with torch.distributed.checkpoint next time."
    )
    return DamagedError(
        f"{name} has the shape {list(tensors[name].shape)}, but config.json from {config.origin} says {claim}. {cause}"
    )


def _of_another_width(tensors: Tensors, embedding: str | None, width: int) -> str | None:
    if embedding and tensors[embedding].shape[1] != width:
        return embedding
    return next((name for name, shape in _main_norms(tensors, embedding).items() if shape != (width,)), None)


def _of_another_vocabulary(tensors: Tensors, embedding: str, config: Config, shapes_inferred: bool) -> str | None:
    """A tensor whose rows differ from the config's vocabulary in a way that no resize explains."""
    rows, width = tensors[embedding].shape
    vocabulary = config.number("vocab_size") or 0
    heads = [name for name in tensors if roles.is_head(name) and tensors[name].shape[1:] == (width,)]
    disagreeing = [name for name in heads if tensors[name].shape[0] != rows]
    if rows == vocabulary:
        is_causal = any(name.endswith("ForCausalLM") for name in config.architectures)
        return "lm_head.weight" if is_causal and "lm_head.weight" in disagreeing else None
    is_a_shard = rows < vocabulary and (shapes_inferred or _has_narrow_mlp(tensors, config))
    states_width = config.number("hidden_size", "n_embd", "d_model") is not None
    return embedding if disagreeing or is_a_shard or not states_width else None


def _main_norms(tensors: Tensors, embedding: str | None) -> dict[str, Shape]:
    """The norms of the stack that the embedding feeds."""
    scope = re.sub(r"(embeddings\.)?\w+\.weight$", "", embedding or "")
    return {
        name: tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(scope) and _NORM.search(name) and roles.is_language_part(name)
        if embedding or name.startswith("model.layers.")
        if re.fullmatch(r"((\w+\.)?(layers|layer|h)\.\d+\.(attention\.)?(output\.)?)?\w+\.weight", name[len(scope) :])
        or not embedding
    }


def _has_narrow_mlp(tensors: Tensors, config: Config) -> bool:
    """Tensor-parallel shards have whole norms and a short vocabulary, as a pruned model does, but narrow layers too."""
    inner = config.number("intermediate_size")
    return inner is not None and any(
        t.shape[0] < inner for n, t in tensors.items() if n.endswith(".0.mlp.up_proj.weight")
    )


def warn_of_gaps(tensors: Tensors, config: Config, notes: Notes) -> None:
    """from_pretrained fills absent weights with random values, and raises nothing."""
    layers = {roles.layer_of(name) for name in tensors} - {None}
    expected = config.number("num_hidden_layers", "n_layer") or 0
    if layers and (absent := [n for n in range(min(expected, 10_000)) if n not in layers]):
        notes.warn(
            f"config.json has {expected} layers, but the weights lack layer {some(absent)}: those would load as random."
        )
    embedding = roles.main_embedding(tensors)
    has_head = any(map(roles.is_head, tensors))
    match = re.match(r"(\w+\.)+?(?=model\.embed_tokens|transformer\.wte)", embedding or "")
    if match and "language_model" not in match[0] and config.text is config.fields:
        notes.warn(
            f"The names start with '{match[0]}', under which transformers would load random weights. "
            f"Remove the prefix with --rename '^{re.escape(match[0])}='."
        )
    if any(name.endswith("ForCausalLM") for name in config.architectures):
        if embedding and not has_head and config.fields.get("tie_word_embeddings") is False:
            notes.warn("There is no lm_head.weight and config.json does not tie it: it would load as random.")
        if has_head and not embedding and not any("embed" in name or "wte" in name for name in tensors):
            notes.warn("There is a head but no token embedding, which transformers 4 cannot load.")
