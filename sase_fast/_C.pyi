# Named tuples are read by position. FIELDS has the names that csrc/ops/*/args.h lists.
FIELDS: dict[str, list[str]]
DTYPES: dict[str, int]

def pool_forward(settings: object, inputs: object, outputs: object, threads: int, /) -> None: ...
def pool_backward(
    settings: object,
    inputs: object,
    outputs: object,
    grad_outputs: object,
    grads: object,
    threads: int,
    /,
) -> None: ...
def recurrent_forward(
    settings: object, inputs: object, outputs: object, threads: int, /
) -> None: ...
def recurrent_backward(
    settings: object,
    inputs: object,
    outputs: object,
    grad_outputs: object,
    grads: object,
    threads: int,
    /,
) -> None: ...
def linear_forward(settings: object, inputs: object, outputs: object, threads: int, /) -> None: ...
def linear_backward(
    settings: object,
    inputs: object,
    outputs: object,
    grad_outputs: object,
    grads: object,
    threads: int,
    /,
) -> None: ...

# The GEMM by itself, for its tests: csrc/gemm/standalone_args.h.
GEMM_FIELDS: list[str]
ARITHMETICS: list[str]

def gemm(args: object, /) -> None: ...
def peak_loop(steps: int, threads: int, bfloat16: bool, /) -> float: ...
def tf32_arithmetic() -> str: ...
def bfloat16_arithmetic() -> str: ...
def take_int16_counts() -> tuple[int, int]: ...  # multiply-adds in int16, and those that fell back
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def release_scratch() -> None: ...
def shares_torch_threads() -> bool: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
