"""The selections of one forward pass, on their way out."""

from collections.abc import Sequence

from torch import Tensor

from dsa_backend import models
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.replay import sequences_of
from dsa_backend.selections import Coding, Selections


class Recording:
    def __init__(
        self, input_ids: Tensor | None, layout: Layout, layers: Sequence[models.Layer]
    ) -> None:
        self._sequences = sequences_of(input_ids, layout)
        self._coding = Coding.of(layers, layout.tokens.longest)
        self._codes: list[dict[int, Tensor]] = [{} for _ in self._sequences]

    def add(self, layer: int, indices: Tensor, starts: Tensor) -> None:
        """`indices` are rows of the packed keys, of which a token's own begin at its `starts`."""
        coding, lengths = self._coding, [len(ids) for ids in self._sequences]
        positions = (indices - starts[:, None]).clamp_(min=-1).split(lengths)
        for codes, own in zip(self._codes, positions, strict=True):
            # A batch's lists are narrower than top-k only if none of its tokens has a row.
            rows = own[coding.first_token :].reshape(-1, coding.top_k)
            codes[layer] = coding.encode(rows).cpu()

    def result(self) -> list[Selections]:
        pairs = zip(self._sequences, self._codes, strict=True)
        return [Selections(ids.clone(), self._coding, codes) for ids, codes in pairs]
