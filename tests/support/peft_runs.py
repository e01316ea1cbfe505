"""Runs of PEFT, saved as trainers save them."""

import peft
import torch

from tests.support.common import read_folder, save_dcp

QV = ["q_proj", "v_proj"]
SETTINGS = "saved/adapter_config.json"


def shake(model):
    """Stands for training."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter += torch.randn(parameter.shape, generator=generator).to(parameter.dtype) * 0.1
    return model.eval()


def train(base, prepare=lambda base: base, **settings):
    """Saves the base model, the whole PeftModel, and the adapter alone as the Trainer stores it."""
    base.save_pretrained("base")
    model = prepare(type(base).from_pretrained("base"))
    model = shake(peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings)))
    model.save_pretrained("saved")
    save_dcp({"model": model.state_dict()}, "whole")
    save_dcp({"model": read_folder("saved")}, "alone")
    return model
