"""The layers' descriptions, against the modules that transformers builds."""

import dataclasses
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

from dsa_backend import models
from dsa_backend.models import families, support
from dsa_backend.vllm import adapters
from dsa_backend.vllm.support import family_of

_SHARING = {"indexer_types": ["full", "shared", "shared", "full", "shared"]}


def describe(model_type, **fields):
    return models.describe(AutoConfig.for_model(model_type, num_hidden_layers=5, **fields))


@pytest.mark.parametrize(
    "family",
    [family for family in models.all_families() if family.kind != "blocked"],  # see test_blocked.py
    ids=lambda family: family.model_types[0],
)
def test_a_description_fits_the_modules(family):
    model_type = family.model_types[0]
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    fields = {"sliding_window": None, "intermediate_size": 64} if family.converted_from else {}
    can_share = hasattr(CONFIG_MAPPING[model_type](), "indexer_types")
    config = AutoConfig.for_model(
        model_type, num_hidden_layers=5, **fields | _SHARING if can_share else {}
    )
    with torch.device("meta"):
        model = (AutoModelForCausalLM if family.converted_from else AutoModel).from_config(config)
    layers = models.describe(config)
    if can_share:
        sources = zip(layers, [None, 0, 0, None, 3], strict=True)
        assert all(
            layer.indices_from == source for layer, source in sources if layer.kind != "delta"
        )
    for layer, block in zip(layers, model.base_model.layers, strict=True):
        attention = block.self_attn
        compressor = getattr(attention, "compressor", None)
        indexer = getattr(compressor or attention, "indexer", None)
        assert (layer.indexer is None) == (indexer is None)
        assert layer.sink == hasattr(attention, "sinks")
        assert (layer.rotary is not None) == getattr(
            attention, "use_rope", hasattr(model.base_model, "rotary_emb")
        )
        if layer.kind == "compressed":
            assert layer.compression == getattr(compressor, "compress_rate", None)
            assert layer.window == attention.sliding_window
            assert layer.key_width == attention.kv_proj.out_features
        elif layer.kind == "latent":
            assert layer.key_width == attention.kv_a_proj_with_mqa.out_features
            assert layer.value_width == attention.kv_b_proj.in_features
            assert layer.heads == attention.num_heads
        else:
            assert layer.heads * layer.key_width == attention.q_proj.out_features
            assert layer.kv_heads * layer.value_width == attention.v_proj.out_features
    assert family.kind in {layer.kind for layer in layers}
    assert all(models.find_family(name) is family for name in family.architectures)
    with pytest.raises(dataclasses.FrozenInstanceError):
        layers[0].heads = 1


@pytest.mark.parametrize(
    ("model_type", "default"), [("deepseek_v32", False), ("glm_moe_dsa", True)]
)
def test_the_indexers_rotary_layout_has_a_default_in_each_family(model_type, default):
    assert describe(model_type)[0].indexer.rotary.interleaved == default
    other = describe(model_type, indexer_rope_interleave=not default)
    assert other[0].indexer.rotary.interleaved != default


@pytest.fixture
def add_family(tmp_path, monkeypatch, request):
    def add(source):
        (tmp_path / "further.py").write_text(source)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
        monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", dict(CONFIG_MAPPING._extra_content))
        request.addfinalizer(lambda: sys.modules.pop(f"{families.__name__}.further"))
        for cached in (models.all_families, models.register):
            cached.cache_clear()
            request.addfinalizer(cached.cache_clear)
        models.register()

    return add


def vllm_adapter(architecture, text_type="llama"):
    text = SimpleNamespace(model_type=text_type)
    model = SimpleNamespace(architecture=architecture, hf_text_config=text)
    return adapters.find(family_of(SimpleNamespace(model_config=model)))


def test_a_further_converted_family_is_one_file(add_family):
    with pytest.raises(ValueError, match="the model type ministral is not one of deepseek_v32"):
        describe("ministral")
    add_family(
        "from dsa_backend.models.grouped import converted_family\n"
        'FAMILY = converted_family("Ministral", "ministral", "MinistralForCausalLM")\n'
    )
    layers = describe("dsa_ministral", sliding_window=None)
    assert [layer.indexer.heads for layer in layers] == [8] * 5
    assert vllm_adapter("DsaMinistralForCausalLM") is vllm_adapter("DsaLlamaForCausalLM")


_COMPARE_ARCHITECTURES = """
import sys
from dsa_backend.models import families
families.__path__.append(sys.argv[1])
from dsa_backend.vllm.converted import models
further, relative = models.DsaFurtherForCausalLM, models.DsaQwen3MoeForCausalLM
assert (further.__bases__, further.traits) == (relative.__bases__, relative.traits)
assert further.__bases__ != models.DsaLlamaForCausalLM.__bases__
"""


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_a_further_converted_family_has_an_architecture_in_vllm(tmp_path):
    """In a process of its own, since importing vLLM patches PyTorch."""
    source = (Path(families.__file__).parent / "qwen3_moe.py").read_text()
    source = source.replace("qwen3_moe", "further").replace("Qwen3Moe", "Further")
    (tmp_path / "further.py").write_text(source)
    subprocess.run([sys.executable, "-c", _COMPARE_ARCHITECTURES, tmp_path], check=True)


@pytest.mark.parametrize(
    ("file", "model_type", "prefix", "relative"),
    [
        ("glm.py", "glm_moe_dsa", "GlmMoeDsa", "DeepseekV32ForCausalLM"),
        ("deepseek_v4.py", "deepseek_v4", "DeepseekV4", "DeepseekV4ForCausalLM"),
    ],
)
def test_a_renamed_copy_of_a_family_is_one_file(add_family, file, model_type, prefix, relative):
    config = AutoConfig.for_model(model_type, num_hidden_layers=5)
    expected, config.model_type = models.describe(config), "further"
    with pytest.raises(ValueError, match="does not support the model FurtherForCausalLM"):
        vllm_adapter("FurtherForCausalLM")
    source = (Path(families.__file__).parent / file).read_text()
    add_family(source.replace(model_type, "further").replace(prefix, "Further"))
    assert support.describe(config, "fine-tuning", ("latent", "compressed")) == expected
    assert vllm_adapter("FurtherForCausalLM") is vllm_adapter(relative)


_FURTHER = """
import dataclasses
from dsa_backend.models.families.{} import FAMILY
FAMILY = dataclasses.replace(
    FAMILY, name="Further", model_types=("further",), architectures=("FurtherForCausalLM",), {}
)
"""


@pytest.mark.parametrize(
    "file", ["hunyuan", "mistral_large4", "glm_next", "kimi_k31", "minimax_m3", "qwen4_exp"]
)
def test_a_further_family_of_a_lineage_is_one_file(add_family, file):
    first = importlib.import_module(f"{families.__name__}.{file}").FAMILY
    add_family(_FURTHER.format(file, ""))
    assert vllm_adapter("FurtherForCausalLM") is vllm_adapter(first.architectures[0])
    assert vllm_adapter("FurtherForCausalLM") is not vllm_adapter("DeepseekV32ForCausalLM")


def test_vllm_is_refused_a_lineage_that_it_does_not_know(add_family):
    add_family(_FURTHER.format("glm", 'lineage="Further"'))
    with pytest.raises(ValueError, match="does not support the model FurtherForCausalLM"):
        vllm_adapter("FurtherForCausalLM")


def test_a_vision_wrapper_around_a_dense_model_is_refused():
    with pytest.raises(ValueError, match="does not support the model PixtralForConditional"):
        vllm_adapter("PixtralForConditionalGeneration")


def test_a_wrapper_keeps_its_own_family_around_the_text_model_of_another():
    kimi = adapters.find(models.find_family("kimi_k31"))
    assert vllm_adapter("KimiK31ForConditionalGeneration", "kimi_linear") is kimi


def test_only_its_own_file_names_glm():
    """So the engines' and the trainer's tests of GLM are those of a family added in one file."""
    sources = Path(models.__file__).parents[1].rglob("*.py")
    naming = [x.name for x in sources if "glmmoedsa" in x.read_text().lower().replace("_", "")]
    # The other two only make checkpoints: the benchmark's, and toy ones.
    assert sorted(naming) == ["glm.py", "released.py", "small_model.py"]


def test_vllm_is_refused_a_family_without_sparse_attention():
    with pytest.raises(ValueError, match="does not support the model KimiLinearForCausalLM"):
        vllm_adapter("KimiLinearForCausalLM")
