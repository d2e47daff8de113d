"""Select, then attend, for a step's decodes and prefills. It knows no engine.

An engine describes each step once, as segments. Every layer then writes its caches, and passes
those segments to `select` and to an `attend_*` function.
"""

from dsa_backend.serving.layer import attend_and_project, attend_grouped, attend_latent, select
from dsa_backend.serving.segment import Segment

__all__ = ["Segment", "attend_and_project", "attend_grouped", "attend_latent", "select"]
