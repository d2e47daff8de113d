import json
import random


def write_prompts(folder, lengths):
    draw = random.Random(0).randbytes
    path = folder / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt_token_ids": list(draw(n))}) for n in lengths))
    return path
