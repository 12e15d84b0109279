"""The FP8 and NVFP4 products alone, on the four large matrices of a Mamba and an MLP layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.common.packed_checkpoint import NVFP4_GROUP, draw_fp8, draw_nvfp4
from benchmarks.gpu_check.comparing import check_close
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import DTYPE, Workload, workload_of
from nemotron_h_vl.ops.packed_backends import select_packed_ops
from nemotron_h_vl.ops.packed_cuda import KERNEL_DTYPES, find_obstacle

E2M1_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
TOLERANCE = 0.01  # the matrix and the product are each rounded to bfloat16
CALLS = 32  # timed together
# Each differs from the default `Tiling` in this way.
OTHER_TILINGS = [
    {"programs": 256},
    {"programs": 512},
    {"programs": 2048},
    {"stages": 2},
    {"stages": 4},
    {"row_bytes": 64, "stages": 4},
    {"row_bytes": 256},
    {"rows": 32},
    {"rows": 32, "warps": 1, "programs": 2048},
    {"rows": 128, "programs": 512},
    {"rows": 128, "warps": 4, "programs": 512},
]
Matrix = tuple[Tensor, Tensor, Tensor | None]  # weight, scale, scale_2
Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def measure(job: Job, algorithm: str) -> None:
    work = workload_of(job)
    matrices = draw_matrices(work, algorithm)
    for dtype in KERNEL_DTYPES:
        if not job.is_rehearsal:
            obstacle = find_obstacle(work.device, dtype, algorithm == "NVFP4")
            job.check(f"The {algorithm} kernels run in {dtype}", obstacle is None, obstacle or "")
        check_products(job, algorithm, matrices, dtype)
    product = select_packed_ops(torch.empty(0, device=work.device)).product
    for tokens in (1, 16, 32):
        report_speed(job, f"{algorithm} times {tokens} token(s)", product, matrices, tokens)


def try_tilings(job: Job, algorithm: str) -> None:
    if job.is_rehearsal:  # a CPU cannot run Triton's kernels
        return
    job.require("triton")
    from nemotron_h_vl.ops.packed_triton import Tiling, multiply

    matrices = draw_matrices(workload_of(job), algorithm)
    for changes in [{}, *OTHER_TILINGS]:
        description = ", ".join(f"{name} {value}" for name, value in changes.items()) or "default"
        product = partial(multiply, tiling=Tiling(**changes))
        report_speed(job, f"{algorithm} tiling: {description}", product, matrices, tokens=1)


def draw_matrices(work: Workload, algorithm: str) -> list[Matrix]:
    """Together they are several times as large as the GPU's cache, so each is read from memory, as in the model."""
    sizes = work.config().llm_config
    inner = sizes.mamba_num_heads * sizes.mamba_head_dim
    projection = 2 * inner + 2 * sizes.n_groups * sizes.ssm_state_size + sizes.mamba_num_heads
    shapes = [
        (projection, sizes.hidden_size),
        (sizes.hidden_size, inner),
        (sizes.intermediate_size, sizes.hidden_size),
        (sizes.hidden_size, sizes.intermediate_size),
    ]
    draw = draw_nvfp4 if algorithm == "NVFP4" else draw_fp8
    torch.manual_seed(0)
    matrices = []
    for shape in shapes:
        tensors = {name: tensor.to(work.device) for name, tensor in draw(*shape, work.device).items()}
        matrices.append((tensors["weight"], tensors["weight_scale"], tensors.get("weight_scale_2")))
    return matrices


def check_products(job: Job, algorithm: str, matrices: list[Matrix], dtype: torch.dtype) -> None:
    for matrix in matrices:
        exact = in_float64(*matrix)
        rows, columns = exact.shape
        name = f"{algorithm}, {rows} x {columns}, {dtype}"
        for tokens in (1, 13, 100):  # a step, a batch and a prompt
            x = torch.randn(tokens, columns, device=exact.device, dtype=dtype)
            got = select_packed_ops(x).product(x, *matrix)
            check_close(job, f"{name}: {tokens} token(s) equal float64", got, x.double() @ exact.T, TOLERANCE)
        gradient = torch.randn(4, rows, device=exact.device, dtype=dtype)
        got = select_packed_ops(gradient).input_gradient(gradient, *matrix)
        check_close(job, f"{name}: the gradient equals float64", got, gradient.double() @ exact, TOLERANCE)


def in_float64(weight: Tensor, scale: Tensor, scale_2: Tensor | None) -> Tensor:
    """By torch's cast and a table, which share nothing with the kernels. A byte's low four bits come first."""
    if scale_2 is None:
        return weight.float().double().mul_(scale)
    codes = torch.stack([weight % 16, weight // 16], dim=-1).int()
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float64, device=weight.device)
    groups = torch.cat([magnitudes, -magnitudes])[codes].view(len(weight), -1, NVFP4_GROUP)
    return groups.mul_(scale.float()[..., None]).mul_(scale_2).flatten(1)


def report_speed(job: Job, name: str, product: Product, matrices: list[Matrix], tokens: int) -> None:
    """The rate at which the stored matrices are read. On a GPU in a graph, because launching takes the host longer."""
    work = workload_of(job)
    calls = []
    stored_bytes = 0
    for weight, scale, scale_2 in matrices:
        columns = weight.shape[1] if scale_2 is None else 2 * weight.shape[1]
        x = torch.randn(tokens, columns, device=work.device, dtype=DTYPE)
        calls.append(partial(product, x, weight, scale, scale_2))
        stored_bytes += weight.nbytes + scale.nbytes

    def multiply_all() -> None:
        for call in calls * CALLS:
            call()

    seconds = work.seconds(multiply_all if job.is_rehearsal else captured(multiply_all))
    job.figure(name, CALLS * stored_bytes / seconds / 1e9, "GB/s", job.machine["bandwidth"] / 1e9)


def captured(function: Callable[[], None]) -> Callable[[], None]:
    function()  # compiling cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay
