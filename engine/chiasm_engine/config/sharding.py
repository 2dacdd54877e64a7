"""Which part of each dimension a tensor-parallel rank holds. Shards may be uneven."""

from collections.abc import Sequence
from typing import NamedTuple

from chiasm_engine.config.shapes import (
    FLOAT_BYTES,
    Heads,
    LanguageShape,
    LatentKV,
    PagedKV,
    RecurrentState,
    ceil_div,
)
from chiasm_engine.errors import StartupError


class Shard(NamedTuple):
    """The stretch from `start` to `stop` of a dimension that has `whole` elements."""

    start: int
    stop: int
    whole: int

    @classmethod
    def of(cls, dimension: "int | Shard") -> "Shard":
        return dimension if isinstance(dimension, Shard) else cls(0, dimension, dimension)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, width: int) -> "Shard":
        return Shard(self.start * width, self.stop * width, self.whole * width)

    def covering(self, unit: int) -> "Shard":
        """The units of that many elements which this stretch touches."""
        return Shard(self.start // unit, ceil_div(self.stop, unit), ceil_div(self.whole, unit))


def even_shard(whole: int, rank: int, ranks: int, unit: int = 1) -> Shard:
    """In whole units, as far as there is one for each rank. The first ranks get the spare ones."""
    if whole % unit or whole // unit < ranks:
        unit = 1
    each, spare = divmod(whole // unit, ranks)
    start, stop = (place * each + min(place, spare) for place in (rank, rank + 1))
    return Shard(start * unit, stop * unit, whole)


class HeadShards(NamedTuple):
    query: Shard
    kv: Shard

    def heads(self, dim: int) -> Heads:
        return Heads(self.query.size, self.kv.size, dim)


def head_shards(heads: Heads, rank: int, ranks: int) -> HeadShards:
    """A rank takes whole KV heads with all their queries, or else a part of one KV head's queries.

    Either way its KV heads serve equally many queries, which is what the kernels need.
    """
    group = heads.query // heads.kv
    if ranks <= heads.kv:
        kv = even_shard(heads.kv, rank, ranks)
        return HeadShards(kv.times(group), kv)
    teams = (even_shard(ranks, head, heads.kv) for head in range(heads.kv))
    head, team = next((head, team) for head, team in enumerate(teams) if rank < team.stop)
    within, first = even_shard(group, rank - team.start, team.size), head * group
    return HeadShards(
        Shard(first + within.start, first + within.stop, heads.query),
        Shard(head, head + 1, heads.kv),
    )


class CacheCosts(NamedTuple):
    """The bytes that each kind of layer state takes on the first rank, which has the most."""

    token: int  # in the layers that keep every token
    sliding_token: int = 0
    sequence: int = 0  # of recurrent state


def cache_costs(
    shape: LanguageShape, value_bytes: int | Sequence[int] = FLOAT_BYTES, ranks: int = 1
) -> CacheCosts:
    """`value_bytes` is for all layers, or for each."""
    token = sliding_token = sequence = 0
    by_layer = [value_bytes] * shape.layers if isinstance(value_bytes, int) else value_bytes
    for state, each in zip(shape.states, by_layer, strict=True):
        match state:
            case PagedKV(heads, window):
                size = 2 * head_shards(heads, 0, ranks).kv.size * heads.dim * each
                token += 0 if window else size
                sliding_token += size if window else 0
            case LatentKV(width):  # the same on every rank
                token += width * each
            case RecurrentState(count, head_sizes):
                sequence += even_shard(count, 0, ranks).size * sum(head_sizes) * FLOAT_BYTES
    return CacheCosts(token, sliding_token, sequence)


def check_ranks(shape: LanguageShape, ranks: int) -> None:
    divided = {"attention heads": shape.heads.query, "MLP rows": shape.mlp_width}
    for state in shape.states:
        if isinstance(state, RecurrentState):
            divided["recurrent heads"] = state.heads
    if shape.experts:
        divided["rows in an expert"] = shape.experts.width
    for name, count in divided.items():
        if ranks > count:
            raise StartupError(
                f"--tensor-parallel-size {ranks} is more than the model's {count} {name}"
            )
