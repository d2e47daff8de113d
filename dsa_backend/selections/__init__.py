"""The keys that a sequence's tokens selected, as engines return them and training replays them.

It knows no engine. See docs/rollouts.md.
"""

from dsa_backend.selections.coding import Coding
from dsa_backend.selections.log import Log
from dsa_backend.selections.sequence import Selections

__all__ = ["Coding", "Log", "Selections"]
