"""All trainers. The first that is recognised is taken, so each stands before those that it is built on."""

from fsdpconv.names.trainer import Trainer
from fsdpconv.names.trainers.litgpt import LITGPT
from fsdpconv.names.trainers.megatron import MEGATRON, MS_SWIFT
from fsdpconv.names.trainers.meta import GPT_FAST, LINGUA, META
from fsdpconv.names.trainers.nanogpt import NANOGPT
from fsdpconv.names.trainers.nanotron import NANOTRON
from fsdpconv.names.trainers.olmo_core import OLMO_CORE
from fsdpconv.names.trainers.prime_rl import AUTO_EP, PRIME_RL
from fsdpconv.names.trainers.torchtitan import TORCHTITAN
from fsdpconv.names.trainers.torchtune import TORCHTUNE

TRAINERS = (
    MEGATRON,
    MS_SWIFT,
    NANOTRON,
    OLMO_CORE,
    TORCHTUNE,
    LITGPT,
    NANOGPT,
    TORCHTITAN,
    PRIME_RL,
    AUTO_EP,
    Trainer("Lightning", saved=lambda files: "pytorch-lightning_version" in files.keys),
    Trainer("OLMo", saved=lambda files: "modules" in files.keys),
    Trainer(
        "Composer", saved=lambda files: any(path[:2] == ("state", "timestamp") for path in files.checkpoint.values)
    ),
    LINGUA,
    Trainer(
        "verl",
        saved=lambda files: files.has(r"model_world_size_\d+_rank_\d+\.pt|(fsdp|transformer)_config\.json|dist_ckpt"),
    ),
    Trainer("NeMo Automodel", saved=lambda files: files.has(r"fqn_to_file_index_mapping\.json")),
    Trainer("NeMo", saved=lambda files: files.has("context")),
    Trainer("Megatron Bridge", saved=lambda files: files.has(r"run_config\.yaml")),
    Trainer("transformers' Trainer", saved=lambda files: files.has(r"trainer_state\.json")),
    Trainer("accelerate", saved=lambda files: files.has(r"pytorch_model_fsdp(_\d+|\.bin)|random_states_\d+\.pkl")),
    Trainer("fairseq2", saved=lambda files: files.has(r"sdp_\d+\.pt")),
    GPT_FAST,
    META,
)
