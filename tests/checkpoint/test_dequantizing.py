"""What dequantising does beyond decoding each weight: a scheme's other tensors, and its config."""

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import assert_holds, read, read_config, write_model
from published import COLUMNS, ROWS, SAMPLES

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

MLP, OUT = "transformer.h.0.mlp", "out.safetensors"
NAME = f"{MLP}.c_proj.weight"
STALE = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def save(sample, others=(), family="gpt_bigcode", **section):
    tensors = sample.tensors(f"{MLP}.c_proj") | dict(others)
    write_model("model", tensors, model_type=family, quantization_config=sample.section | section)


def assert_gives(expected, **options):
    checkpoint.convert("model", OUT, dequantize=True, element_type="f32", overwrite=True, **options)
    assert_holds(OUT, expected)
    assert checkpoint.diff("model", OUT, dequantize=True, **options) == []


@pytest.fixture
def factors(rng):
    return np.exp2(rng.standard_normal(COLUMNS)).astype(np.float16)


@pytest.mark.parametrize("activation", ["act", "gelu_impl"])
def test_awqs_divisors_of_an_activation_go_into_the_next_matrix(rng, factors, activation):
    save(sample := SAMPLES["awq"](rng), {f"{MLP}.{activation}.scales": factors})
    assert_gives({NAME: sample.values / factors})
    assert_gives({NAME: sample.values / factors}, only=NAME)


def test_divisors_go_into_a_matrix_that_is_not_quantised(rng, factors):
    x, sample = rng.standard_normal((4, COLUMNS), np.float32), SAMPLES["awq"](rng)
    save(sample, {"h.1.mlp.act.scales": factors, "h.1.mlp.c_proj.weight": x})
    assert_gives({NAME: sample.values, "h.1.mlp.c_proj.weight": x / factors})


@pytest.mark.parametrize("name", ["modelopt nvfp4", "modelopt fp8", "modelopt fp8 blocks"])
def test_modelopts_factors_of_the_inputs_go_into_the_columns(rng, factors, name):
    save(sample := SAMPLES[name](rng), {f"{MLP}.c_proj.pre_quant_scale": factors})
    assert_gives({NAME: sample.values * factors})


def test_factors_are_cut_with_their_columns(rng, factors):
    save(sample := SAMPLES["modelopt nvfp4"](rng), {f"{MLP}.c_proj.pre_quant_scale": factors})
    checkpoint.split("model", "ranks", ways=2, rules=f"{NAME}=1")
    last = read("ranks/rank-00001-of-00002.safetensors")
    write_model("model", last, quantization_config=sample.section)
    assert_gives({NAME: (sample.values * factors)[:, COLUMNS // 2 :]})


@pytest.mark.parametrize(
    "stray",
    [
        f"{MLP}.c_proj.smooth_scale",
        f"{MLP}.c_proj.input_shift",
        f"{MLP}.c_proj.R4_input.weight",
        f"{MLP}.c_fc.pre_quant_scale",
        f"{MLP}.c_fc.input_quantizer._pre_quant_scale",
        f"{MLP}.novel.scales",
        "transformer.h.1.mlp.act.scales",
    ],
)
def test_a_tensor_of_a_scheme_that_goes_into_no_weight_is_refused(rng, factors, stray):
    save(sample := SAMPLES["awq"](rng), {stray: factors})
    with pytest.raises(xl.Error, match=stray):
        checkpoint.convert("model", OUT, dequantize=True)
    checkpoint.convert("model", OUT, dequantize=True, element_type="f32", exclude=stray)
    assert_holds(OUT, {NAME: sample.values})


def test_a_models_own_scales_stay(rng):
    names = "h.0.router.scale", "h.0.router.per_expert_scale", "codec.vector_quantizer.codebook"
    others = dict.fromkeys(names, np.ones(3, np.float32))
    save(sample := SAMPLES["awq"](rng), others)
    assert_gives({NAME: sample.values} | others)


def test_rotations_that_are_in_the_weights_do_no_harm(rng):
    uses = [{"location": "weight_input"}, {"location": "weight_output"}]
    transforms = {"config_groups": {"R1": {"apply": uses}}}
    save(sample := SAMPLES["packed"](rng), transform_config=transforms)
    assert_gives({NAME: sample.values})


@pytest.mark.parametrize("name", ["gptq", "awq", "nf4"])
def test_a_conv1d_has_its_inputs_first_again(rng, name):
    sample, cross = SAMPLES[name](rng), "transformer.h.0.crossattention.q_attn"
    save(sample, sample.tensors(cross) | sample.tensors("lm_head"), "gpt2")
    turned = dict.fromkeys([NAME, f"{cross}.weight"], sample.values.T)
    assert_gives(turned | {"lm_head.weight": sample.values})


def test_autogptqs_biases_of_zeros_go_where_the_family_has_none(rng):
    sample, zeros = SAMPLES["gptq"](rng), np.zeros(ROWS, np.float32)
    biases = {"self_attn.q_proj": zeros, "self_attn.o_proj": zeros, "mlp.up_proj": zeros + 1}
    tensors = {}
    for module, bias in biases.items():
        tensors |= sample.tensors(f"model.layers.0.{module}")
        tensors[f"model.layers.0.{module}.bias"] = bias
    write_model("model", tensors, model_type="qwen2", quantization_config=sample.section)
    checkpoint.convert("model", "plain", dequantize=True)
    left = {name.split(".")[-2] for name in xl.load("plain") if name.endswith(".bias")}
    assert left == {"q_proj", "up_proj"}


@pytest.mark.parametrize("options", [{}, {"dequantize": True}])
def test_a_stale_section_is_replaced(options):
    tensors = {"model.layers.0.mlp.up_proj.weight": np.ones((128, 128), np.float32)}
    write_model("model", tensors, model_type="llama", quantization_config=STALE)
    checkpoint.convert("model", "small", quantize="w8a16", **options)
    assert read_config("small")["quantization_config"]["quant_method"] == "compressed-tensors"
    checkpoint.convert("model", "plain", dequantize=True)
    assert read_config("plain") == {"model_type": "llama"}
    assert_holds("plain/model.safetensors", tensors)


@pytest.mark.parametrize(
    ("section", "others", "message"),
    [
        (STALE, {f"{NAME}_scale_inv": np.ones((1, 1))}, "weight_scale_inv.*--except"),
        ({"quant_method": "bitnet"}, {}, "'bitnet'.*take it out of config.json"),
        ({"quant_method": "compressed-tensors", "transform_config": [1]}, {}, "rotated"),
    ],
)
def test_a_section_that_may_not_be_stale_is_refused(section, others, message):
    write_model("model", {NAME: np.ones((128, 128))} | others, quantization_config=section)
    for options in {"dequantize": True}, {"quantize": "w8a16"}:
        with pytest.raises(xl.Error, match=message):
            checkpoint.convert("model", "out", **options)


@pytest.mark.parametrize("key", ["quantization", "quantization_config"])
def test_mlx_is_named(key):
    parts = {"weight": np.zeros((ROWS, 8), np.uint32), "scales": np.ones((ROWS, 1), np.float16)}
    tensors = {f"{MLP}.c_proj.{part}": x for part, x in parts.items()}
    write_model("model", tensors, **{key: {"group_size": 64, "bits": 4}})
    for target, options in (
        ("out", {"dequantize": True}),
        ("out", {"quantize": "fp8"}),
        ("a.gguf", {}),
    ):
        with pytest.raises(xl.Error, match="MLX"):
            checkpoint.convert("model", target, **options)
