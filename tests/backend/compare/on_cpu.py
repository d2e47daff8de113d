"""`dsa-backend`, with what vLLM needs on a CPU. Spawned processes import this module too."""

import os
import sys

from dsa_backend.cli import main
from tests.backend.vllm import cpu_worker

cpu_worker.load_stand_ins("DsaLlamaForCausalLM")
os.environ["DSA_TEST_TRACE"] = os.devnull

if __name__ == "__main__":
    sys.exit(main())
