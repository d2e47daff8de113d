"""KDA as a `torch.nn.Module`."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from dsa_kernels.kda.call import RecipeOptions, make_recipe
from dsa_kernels.kda.ops import kda, kda_decode
from dsa_kernels.runtime import checks


class KimiDeltaAttention(nn.Module):
    """Holds the options of `kda` and, with `safe_gate`, its parameters `a_log` and `dt_bias`.

    `heads` and `key_dim` are the gate's last two sizes. Projections are the model's.
    """

    def __init__(
        self,
        heads: int,
        key_dim: int,
        *,
        scale: float | None = None,
        implementation: str | None = None,
        device: torch.device | str | None = None,
        **options: Unpack[RecipeOptions],
    ) -> None:
        super().__init__()
        checks.at_least("heads", heads, 1)
        checks.at_least("key_dim", key_dim, 1)
        self.heads, self.key_dim = heads, key_dim
        make_recipe(**options)  # refuses a bad combination before the first call
        self._options = {**options, "scale": scale, "implementation": implementation}
        self.a_log: nn.Parameter | None
        self.dt_bias: nn.Parameter | None
        for name, shape in ("a_log", (heads,)), ("dt_bias", (heads, key_dim)):
            zeros = torch.zeros(shape, dtype=torch.float32, device=device)
            self.register_parameter(name, nn.Parameter(zeros) if options.get("safe_gate") else None)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *more: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Takes those arguments of `kda` that the module does not hold."""
        return kda(q, k, v, gate, *more, **self._options_for(gate, options))

    @torch.no_grad()
    def decode(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *more: Tensor, **options: Any
    ) -> Tensor:
        """Likewise for `kda_decode`."""
        return kda_decode(q, k, v, gate, *more, **self._options_for(gate, options))

    def extra_repr(self) -> str:
        chosen = (f"{name}={value!r}" for name, value in self._options.items() if value)
        return ", ".join([f"heads={self.heads}", f"key_dim={self.key_dim}", *chosen])

    def _options_for(self, gate: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        checks.leading("gate", gate, (None, self.heads, self.key_dim), checks.FLOATS)
        return dict(**self._options, a_log=self.a_log, dt_bias=self.dt_bias, **given)
