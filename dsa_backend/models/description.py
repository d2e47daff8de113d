"""What engines and trainers know of a model's layers, so that they never test its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["latent", "compressed", "grouped", "blocked", "delta"]
# How a dense model differs from Llama, beyond what Llama's configuration can say.
Trait = Literal["QKV bias", "query-key norms", "experts"]


@dataclass(frozen=True)
class Rotary:
    """Which channels of a head RoPE turns."""

    width: int
    interleaved: bool  # pairs are neighbours; otherwise channel i pairs with i + width / 2
    at_end: bool = False  # the head's last channels; otherwise its first


@dataclass(frozen=True)
class Indexer:
    heads: int
    width: int
    top_k: int
    rotary: Rotary | None


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One attention layer.

    | Kind | A cached row |
    |---|---|
    | latent | a latent, which is also the value, and then its rotary part (MLA) |
    | compressed | a key that is also its value, for a token of the window or a block of tokens |
    | grouped | a key and a value for each KV head (GQA) |
    | blocked | the same, and the indexer selects whole blocks of rows |
    | delta | none: the layer keeps a recurrent state (KDA) |
    """

    kind: Kind
    heads: int
    kv_heads: int = 1
    key_width: int
    value_width: int
    rotary: Rotary | None = None
    compression: int | None = 1  # the tokens in a row outside the window; None if it has no rows
    window: int = 0  # the latest tokens, which a query sees besides those rows
    sink: bool = False
    indexer: Indexer | None = None  # the layer's own
    block: int = 1  # the tokens in each of the indexer's `top_k` choices
    indices_from: int | None = None  # the earlier layer whose selection it shares
    cache_from: int | None = None  # the earlier layer whose rows it reads
    # What else it computes that others of its kind do not. An engine that builds the layer from
    # its modules must know each of these, or refuse it by name.
    extras: tuple[str, ...] = ()

    @property
    def is_sparse(self) -> bool:
        return self.indexer is not None or self.indices_from is not None


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # as people write it
    kind: Kind  # of the layers that set it apart from a dense model
    # The first family with such layers, unless they are the plainest of their kind. An engine has
    # one implementation for all the families of a lineage.
    lineage: str | None = None
    model_types: tuple[str, ...]  # transformers', then any other that vLLM has for it
    architectures: tuple[str, ...]  # the main model's, then others whose name tells the family
    describe: Callable[[Any], tuple[Layer, ...]]  # takes a transformers configuration
    # Vision wrappers that leave its attention causal, and whose text model's type tells the family.
    # One that tells the family itself, like Kimi K3.1's around a Kimi Linear, is an architecture.
    wrappers: tuple[str, ...] = ()
    converted_from: str | None = None  # the model type of the dense original
    traits: tuple[Trait, ...] = ()  # of that original
    # What transformers' model always does, so that a configuration that it saved need not say it.
    implied: Mapping[str, Any] = field(default_factory=dict, compare=False)


def delta_layer(heads: int, width: int, extras: tuple[str, ...] = ()) -> Layer:
    """Kimi Delta Attention."""
    return Layer(
        kind="delta",
        heads=heads,
        kv_heads=heads,
        key_width=width,
        value_width=width,
        compression=None,
        extras=extras,
    )


def index_sources(indexer_types: Sequence[str], layers: int) -> list[int | None]:
    """Return each layer's `indices_from`: a "shared" one uses the latest "full" one's selection."""
    if len(indexer_types) != layers or not set(indexer_types) <= {"full", "shared"}:
        raise ValueError(
            f'indexer_types must say "full" or "shared" for each of the {layers} layers, '
            f"not {indexer_types}"
        )
    if indexer_types[0] != "full":
        raise ValueError("the model's first layer has no indexer of its own")
    sources: list[int | None] = []
    for number, kind in enumerate(indexer_types):
        if kind == "full":
            latest = number
        sources.append(None if kind == "full" else latest)
    return sources
