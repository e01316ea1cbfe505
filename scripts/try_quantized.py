"""What FP8 costs real models, as their loss on a passage before and after. Downloads them.

python -m scripts.try_quantized
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import fsdpconv
from tests.support.published import SMOL, download

PASSAGE = (Path(fsdpconv.__file__).parent / "checks/running/passage.txt").read_text()


def masked_loss(model: Any, tokenizer: Any) -> float:
    """Each token is hidden once, with every seventh at a time."""
    ids = tokenizer(PASSAGE, return_tensors="pt", truncation=True).input_ids.repeat(7, 1)
    hidden = torch.arange(ids.shape[1]) % 7 == torch.arange(7)[:, None]
    return float(model(ids.where(~hidden, tokenizer.mask_token_id), labels=ids.where(hidden, -100)).loss)


def continuation_loss(model: Any, tokenizer: Any) -> float:
    """Of the second half, given the first."""
    ids = tokenizer(PASSAGE, return_tensors="pt", truncation=True).input_ids
    first, second = ids.chunk(2, 1)
    return float(model(input_ids=first, labels=second).loss)


def in_transformers(kind: Any, loss: Callable[[Any, Any], float]) -> Callable[[Path], float]:
    @torch.no_grad()
    def measure(folder: Path) -> float:
        model = kind.from_pretrained(folder, dtype=torch.float32).float().eval()
        return loss(model, transformers.AutoTokenizer.from_pretrained(folder))

    return measure


def under_check(folder: Path) -> float:
    run = fsdpconv.check(folder, run=True).run
    assert run is not None
    return run.loss


MODELS = {
    "FacebookAI/roberta-base": in_transformers(transformers.AutoModelForMaskedLM, masked_loss),
    "google/flan-t5-base": in_transformers(transformers.AutoModelForSeq2SeqLM, continuation_loss),
    SMOL: under_check,
}


def losses(name: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        fsdpconv.convert(source := Path(download(name)), out, quantize="fp8", fsync=False)
        return MODELS[name](source), MODELS[name](Path(out))


if __name__ == "__main__":
    for name in MODELS:
        before, after = losses(name)
        print(f"{name}: {before:.4f} -> {after:.4f} ({after / before - 1:+.2%})")
        assert abs(after / before - 1) < 0.03
