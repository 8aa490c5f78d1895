"""Compile a graph block by block. Like blocks share one compilation, which torch caches on disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from spillover.graph.nodes import (
    copy_graph,
    image_dependent,
    is_constant,
    is_tensor,
    shape_for_one_image,
    value_of,
)
from spillover.graph.program import Block, Program, computations, extract
from spillover.graph.substitutes import substitute
from spillover.store.cache import own_folder

_FOLDER = "TORCHINDUCTOR_CACHE_DIR"
_SMALLEST_BLOCK = 5
# Fuse multiplications with sums, and keep a long formula in registers.
_CPU_OPTIONS: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "realize_opcount_threshold": 150,
    "realize_reads_threshold": 12,
}


def compile_program(source: Graph, device: torch.device, dtype: torch.dtype) -> Program:
    """Compilation itself happens during the first pass, which raises if it cannot be done."""
    graph, _ = copy_graph(source)
    if device.type == "cpu":
        substitute(graph, dtype)
    options = _CPU_OPTIONS if device.type == "cpu" else None
    shared: dict[object, Callable[..., Sequence[Any]]] = {}
    blocks = []
    for nodes in split(graph):
        block = extract(nodes)
        key = likeness(block)
        if key not in shared:
            shared[key] = torch.compile(block.run, dynamic=False, fullgraph=True, options=options)
        blocks.append(block._replace(run=shared[key]))
    return Program(graph, blocks)


@contextmanager
def compiled_code_kept() -> Iterator[None]:
    """Torch keeps compiled code among temporary files. Use the cache folder, unless the user named one."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    before = cache_dir()
    folder = (
        own_folder(f"compiled-{torch.__version__}") if Path(before) == Path(default_cache_dir()) else None
    )
    os.environ[_FOLDER] = str(folder.absolute()) if folder else before
    try:
        yield
    finally:
        os.environ[_FOLDER] = before


def likeness(block: Block) -> object:
    """Equal for blocks that can share a compilation. Torch's own guards have the last word."""
    inputs = [
        type(value_of(node)) if is_constant(node) else is_tensor(node) and shape_for_one_image(node)
        for node in block.inputs
    ]
    return block.run.__self__.code, tuple(inputs)  # type: ignore[attr-defined]


def split(graph: Graph) -> list[list[Node]]:
    """Cut wherever one tensor carries everything and then forks, as at the start of a residual block."""
    dependent = image_dependent(graph)
    unread: dict[Node, set[Node]] = {}
    blocks: list[list[Node]] = [[]]
    for node in computations(graph):
        blocks[-1].append(node)
        unread = {source: readers - {node} for source, readers in unread.items() if readers - {node}}
        readers = {user for user in node.users if user.op != "output"}
        if node in dependent and readers:
            forks = len(readers) > 1 and all(reader.target is not getitem for reader in readers)
            if forks and not unread and len(blocks[-1]) >= _SMALLEST_BLOCK:
                blocks.append([])
            unread[node] = readers
    return [block for block in blocks if block]
