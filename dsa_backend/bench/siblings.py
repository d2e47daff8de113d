"""The benchmark's cases for Kimi Delta Attention and dynamic mask attention."""

from dsa_backend.bench.siblings_dynamic_mask import DynamicMaskShape
from dsa_backend.bench.siblings_kda import KdaShape

TARGETS = {"kda_prefill/h64/8k": 0.95, "kda_decode/h64/b128": 0.95, "dynamic_mask/32k": 4.0}

SHAPES: dict[str, KdaShape | DynamicMaskShape] = {
    "kda_prefill/h64/8k": KdaShape(64, 8192, decode=False),
    "kda_decode/h64/b128": KdaShape(64, 128, decode=True),
    "dynamic_mask/32k": DynamicMaskShape(32768),
    "stress/dynamic_mask/32k/rising": DynamicMaskShape(32768, rising=True),
}
