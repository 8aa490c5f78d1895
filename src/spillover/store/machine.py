"""The record of what a processor is fast at."""

from dataclasses import dataclass

from spillover.store.formats import Format


@dataclass(frozen=True)
class Abilities:
    packed: bool = False
    packed_bf16: bool = False
    exact_int8: bool = False
    fast_bf16: bool = False
    fast_int8: bool = False
    wide_vectors: bool = False


CPU = Format("record of a processor", Abilities, assumed=1)
