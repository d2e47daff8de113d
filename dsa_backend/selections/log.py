"""Collects a request's rows from the steps of an engine."""

import numpy as np
from numpy.typing import NDArray

from dsa_backend.selections.coding import Coding


class Log:
    """A position's latest row counts, since an earlier one may be a rejected draft token's."""

    def __init__(self, coding: Coding, layers: int) -> None:
        self._coding, self._layers = coding, layers
        self._rows: dict[int, NDArray[np.uint8]] = {}
        self._settled = 0

    def write(self, start: int, rows: NDArray[np.uint8]) -> None:
        """Copy [tokens, layers, row_bytes], for the positions from `start` on."""
        for position in range(max(start, self._coding.first_token), start + len(rows)):
            if position >= self._settled or position not in self._rows:
                self._rows[position] = rows[position - start].copy()

    def settle(self, tokens: int) -> None:
        """Keep these rows if they are computed again. The next tokens were sampled with them."""
        self._settled = tokens

    def read(self, tokens: int) -> list[NDArray[np.uint8]]:
        """Each layer's rows for the first `tokens` positions."""
        coding = self._coding
        positions = range(coding.first_token, tokens)
        codes = np.zeros((self._layers, len(positions), coding.row_bytes), np.uint8)
        for number, position in enumerate(positions):
            if position in self._rows:
                codes[:, number] = self._rows[position]
        # A selection sets at least one bit.
        if len(missing := np.flatnonzero(~codes[:, :, coding.top_k :].any(2).all(0))):
            first, last = positions[missing[0]], positions[missing[-1]]
            raise LookupError(f"{len(missing)} tokens between {first} and {last} have none")
        return list(codes)
