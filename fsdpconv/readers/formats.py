"""Every format that is read."""

from collections.abc import Sequence

from fsdpconv.readers.dcp.format import DCP
from fsdpconv.readers.deepspeed.format import DEEPSPEED
from fsdpconv.readers.format import Candidate
from fsdpconv.readers.megatron.format import MEGATRON_RANKS
from fsdpconv.readers.pickles.fairseq2 import FAIRSEQ2
from fsdpconv.readers.pickles.format import PICKLES
from fsdpconv.readers.safetensors.nanotron import NANOTRON
from fsdpconv.readers.safetensors.plain import SAFETENSORS
from fsdpconv.readers.safetensors.ranks import RANK_SAFETENSORS
from fsdpconv.storage.base import Place

# A format that knows its files by their whole names stands before one that goes by extension.
FORMATS = (DCP, DEEPSPEED, MEGATRON_RANKS, NANOTRON, FAIRSEQ2, RANK_SAFETENSORS, SAFETENSORS, PICKLES)


def candidates_in(folder: Place, names: list[str], subfolders: Sequence[str] = ()) -> list[Candidate]:
    """Offer the folder's files to each format in turn. No file ends in two candidates."""
    unclaimed = [name for name in names if not name.startswith("._")]  # macOS leaves these beside every file.
    candidates = []
    for format in FORMATS:
        found = format.claim(folder, unclaimed) + format.claim_subfolders(folder, list(subfolders))
        claimed = {name for candidate in found for name in candidate.claimed_names}
        unclaimed = [name for name in unclaimed if name not in claimed]
        candidates += found
    return candidates
