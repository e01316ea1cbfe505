"""Hold the casts against torch for all 2**32 values of float32: AVX2, portable C and numpy. Takes a few minutes."""

import sys

import numpy as np
import torch

from fsdpconv.tensors import dtypes, kernels, numeric

STEP = 1 << 18


def main():
    wrong, out = 0, np.empty(STEP, np.int16)
    for dtype, kind in ((dtypes.F16, 1), (dtypes.BF16, 2)):
        paths = {"numpy": lambda source, target, dtype=dtype: numeric.cast(source, dtypes.F32, target, dtype)}
        for name, portably in ((kernels.native.INSTRUCTIONS, False), ("portable C", True)) if kernels.native else ():
            paths[name] = lambda source, target, rest=(kind, portably): kernels.native.cast(source, 0, target, *rest)
        for first in range(-(1 << 31), 1 << 31, STEP):
            values = torch.from_numpy(np.arange(first, first + STEP, dtype=np.int32).view(np.float32))
            expected, source = values.to(getattr(torch, dtype.torch)), values.numpy().data.cast("B")
            overflows = bool((expected.isinf() & values.isfinite()).any())
            for name, cast in paths.items():
                said, found = cast(source, out.data.cast("B")), torch.from_numpy(out)
                is_equal = torch.equal(found, expected.view(torch.int16))
                nans = None if is_equal else found.view(expected.dtype).isnan() & values.isnan()  # Any NaN will do.
                if said != overflows or not (is_equal or ((found == expected.view(torch.int16)) | nans).all()):
                    wrong += 1
                    print(f"{name} is wrong for {dtype} in the block from {first:#x}")
        print(f"To {dtype}: tried {', '.join(paths)}. {wrong} blocks are wrong.", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
