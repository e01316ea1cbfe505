INSTRUCTIONS: str

def cast(
    source: memoryview, source_kind: int, target: memoryview, target_kind: int, portably: bool = ..., /
) -> bool: ...
def copy(
    source: memoryview,
    source_steps: tuple[int, int],
    target: memoryview,
    row_step: int,
    shape: tuple[int, int],
    size: int,
    /,
) -> None: ...
def has_non_finite(data: memoryview, exponents: int, portably: bool = ..., /) -> bool: ...
def zero_runs(data: memoryview, size: int, least: int, /) -> list[tuple[int, int]]: ...
def mean(terms: memoryview, kind: int, weights: memoryview, divisor: float, target: memoryview, /) -> None: ...
