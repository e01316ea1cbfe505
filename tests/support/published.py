"""Published models, for the tests that are marked `network`."""

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

SMOL = "HuggingFaceTB/SmolLM2-135M"


def download(name):
    """A mirror of the Hub need not have every model, so its refusal skips the test. Any other failure fails it."""
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (403, 404):
            pytest.skip(f"The Hub answers {answer.response.status_code} for {name}.")
        raise
