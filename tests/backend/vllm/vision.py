"""Puts a small vision tower before a text model's checkpoint, and shows an engine a picture.

The tower is vLLM's own, with random weights. The oracle starts from what it gave the text model.
"""

import base64
import json
from unittest import mock

import torch
from PIL import Image

_PATCH, _SIDE = 4, 64
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_channels": 3}
_TOWER |= {"num_attention_heads": 1, "patch_size": _PATCH}
_HUNYUAN_KINDS = ("image_start", "image", "image_end", "image_newline", "video_start", "video")
_HUNYUAN_TOKENS = dict(zip((*_HUNYUAN_KINDS, "video_end"), b"{|}~^`_", strict=True))
_PIXTRAL_TOKENS = {"image": 10, "break": 12, "end": 13}
ENGINE = {"model_loader_extra_config": {"enable_weights_track": False}}
ENGINE |= {"limit_mm_per_prompt": {"image": 1, "video": 0}, "enforce_eager": True}


def wrap(folder):
    (_wrap_mistral if (folder / "params.json").exists() else _wrap_hunyuan)(folder)
    return folder


def _wrap_hunyuan(folder):
    config = {"model_type": "hy_v4_vl", "architectures": ["HYV4VLForConditionalGeneration"]}
    config["text_config"] = json.loads((folder / "config.json").read_text())
    config["vision_config"] = _TOWER | {"max_image_size": _SIDE}
    config |= {f"{kind}_token_id": token for kind, token in _HUNYUAN_TOKENS.items()}
    sizes = {"patch_size": _PATCH, "min_pixels": 64, "max_pixels": _SIDE**2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))


def _wrap_mistral(folder):
    tower = _TOWER | {"image_size": _SIDE, "rope_theta": 1e4}
    tower["image_token_id"] = _PIXTRAL_TOKENS["image"]
    fields = json.loads((folder / "params.json").read_text()) | {"vision_encoder": tower}
    sizes = {"default_vocab_size": fields["vocab_size"], "default_num_special_tokens": 20}
    codes = (base64.b64encode(bytes([rank])).decode() for rank in range(256))
    tokenizer = {
        "config": sizes | {"pattern": ".", "num_vocab_tokens": 256, "version": "v3"},
        "vocab": [{"rank": n, "token_bytes": x, "token_str": None} for n, x in enumerate(codes)],
        "multimodal": {"image_patch_size": _PATCH, "max_image_size": _SIDE},
    }
    (folder / "params.json").write_text(json.dumps(fields))
    (folder / "tekken.json").write_text(json.dumps(tokenizer))


def run(engine, prompt):
    """The picture goes after the prompt's first three tokens."""
    (model,) = engine.llm.apply_model(lambda model: model)
    generator, body, seen = torch.Generator().manual_seed(0), model.language_model.model, []
    for name, weight in model.named_parameters():
        if not name.startswith("language_model"):
            noise = torch.randn(weight.shape, generator=generator)
            weight.data.copy_(noise * weight[0].numel() ** -0.5 if weight.ndim > 1 else noise)
    if hasattr(model, "visual"):
        rows, columns = 40, 56
        marks = [_HUNYUAN_TOKENS[kind] for kind in _HUNYUAN_KINDS[:3]]
    else:
        rows, columns = 20, 28
        image, line_break, end = _PIXTRAL_TOKENS.values()
        marks = [*(([image] * 7 + [line_break]) * 5)[:-1], end]
    pixels = torch.randint(256, (rows, columns, 3), generator=generator, dtype=torch.uint8)
    text = [token for token in prompt if token not in _HUNYUAN_TOKENS.values()]
    request = {"prompt_token_ids": text[:3] + marks + text[3:]}
    request["multi_modal_data"] = {"image": Image.fromarray(pixels.numpy())}

    def note(_, arguments, options):
        embeddings = options["inputs_embeds"] if len(arguments) < 4 else arguments[3]
        seen.append((embeddings.cpu().clone(), arguments[1].cpu().clone()))

    with (
        body.register_forward_pre_hook(note, with_kwargs=True),
        mock.patch.dict(engine.job, prompts=[prompt]),
    ):
        engine.llm.reset_prefix_cache()
        (result,) = engine._generate(inputs=[request])
    embeddings, positions = zip(*seen, strict=True)
    return result | {"embeddings": torch.cat(embeddings), "positions": torch.cat(positions, -1)}


@torch.no_grad()
def expected(model, result):
    """The log-probabilities at each new token."""
    embeddings, positions = (result[x].to(model.device) for x in ("embeddings", "positions"))
    with mock.patch.object(model.model, "rotary_emb", _angles_of(model, positions)):
        hidden = model.model(inputs_embeds=embeddings[None].float()).last_hidden_state[0]
    return model.lm_head(hidden[-len(result["tokens"]) :]).log_softmax(1).cpu()


def _angles_of(model, positions):
    """Hunyuan turns a picture's tokens by their rows and columns, so they are not in order."""
    if positions.ndim == 1:
        return model.model.rotary_emb
    from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

    fields = {x: getattr(model.config, x) for x in ("rope_parameters", "qk_rope_head_dim")}
    angles = stock.HYV4VLRotaryEmbedding(stock.HYV4VLTextConfig(**fields)).to(model.device)
    forward = angles.forward
    angles.forward = lambda hidden, *_, **__: forward(hidden, positions[:, None])
    return angles
