"""A result with a config is that config's model, as transformers builds it, or is refused."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from plain_models import separated, write_random

import xlarray as xl
from xlarray import checkpoint

from model_files import read, read_config, read_ranks, write, write_model, write_ranks

pytestmark = pytest.mark.usefixtures("in_empty_folder")
UP = "model.layers.1.mlp.up_proj.weight"


def model_and_config(family="llama", peer=None, **changes):
    """Give the stored tensors, and leave a folder with nothing but the config."""
    if peer:
        peer.saved("model", family, peer.torch.float32, **changes)
    else:
        write_random("model", family, **changes)
    Path("settings").mkdir()
    shutil.copy("model/config.json", "settings")
    return read("model/model.safetensors")


def convert(tensors, target="out/", **options):
    write("step.safetensors", tensors)
    return checkpoint.convert("step.safetensors", target, **{"config": "settings"} | options)


def edit_config(without=(), **changes):
    config = {k: v for k, v in read_config("settings").items() if k not in without} | changes
    Path("settings/config.json").write_text(json.dumps(config))


def without(tensors, part):
    return {name: x for name, x in tensors.items() if part not in name}


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "gpt_neox", "mixtral", "deepseek_v3", "gpt_oss", "falcon", "olmo2", "bloom"],
)
def test_each_tensor_is_needed_with_its_dimensions(peer, family):
    tensors = model_and_config(family, peer)
    convert(tensors, dry_run=True)
    for name, x in tensors.items():
        if ".0." not in name.replace("experts.0.", ""):
            with pytest.raises(xl.Error, match="missing tensor"):
                convert({k: v for k, v in tensors.items() if k != name})
            with pytest.raises(xl.Error, match=re.escape(f"tensor '{name}' is [{len(x) - 1}")):
                convert(tensors | {name: x[1:]})
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "has no place for 'model.layers.1."),
        ({"num_hidden_layers": 10**15}, "missing tensor 'model.layers.2."),
        ({"attention_bias": True}, "missing tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ({"num_key_value_heads": 4}, r"k_proj.weight' is \[64,128\], .* needs \[128,128\]"),
        ({"vocab_size": 97}, r"is \[96,128\], .* needs \[97,128\]"),
        ({"model_type": "qwen3", "architectures": None}, "missing tensor '.*q_norm.weight'"),
    ],
)
def test_another_config_is_refused(changes, message):
    tensors = model_and_config()
    edit_config(**changes)
    with pytest.raises(xl.Error, match=message):
        convert(tensors)
    convert(tensors, by_names=True)


def test_weights_that_the_loader_would_skip_are_refused():
    tensors = model_and_config("qwen3")
    edit_config(model_type="llama", architectures=["LlamaForCausalLM"])
    with pytest.raises(xl.Error, match=r"no place for '.*k_norm.weight'"):
        convert(tensors)


def test_one_parameter_under_two_names_is_refused():
    tensors = model_and_config()
    tensors["norm.weight"] = tensors["model.norm.weight"] + 1
    with pytest.raises(xl.Error, match=r"'norm.weight' are one parameter .* --except"):
        convert(tensors)
    convert(tensors, exclude="norm.weight")
    assert checkpoint.diff("model", "out") == []


def test_what_published_models_have_or_lack_is_taken(peer):
    tensors = model_and_config("gpt2", peer)
    bare = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    convert(bare | {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.float32)})
    assert peer.torch.equal(peer.logits(peer.loaded("out")), peer.logits(peer.loaded("model")))


def test_a_layer_that_predicts_further_tokens_is_taken():
    tensors = model_and_config()
    extra = {f"model.layers.2.{name}.weight": tensors[UP] for name in ("eh_proj", "mlp.up_proj")}
    convert(tensors | extra)


@pytest.mark.filterwarnings("ignore:the config ties")
@pytest.mark.parametrize("value", [None, "8", -1, 2.5, [2], {"a": 1}, 1e300, True])
def test_a_config_may_leave_out_or_garble_any_key(peer, value):
    tensors = model_and_config("qwen3_moe", peer)
    config = read_config("settings")
    for key in config.keys() - {"model_type"}:
        Path("settings/config.json").write_text(json.dumps(config | {key: value}))
        try:
            convert(tensors, dry_run=True)
        except xl.Error as error:
            assert "config.json" in str(error)  # noqa: PT017


def test_a_size_that_is_left_out_has_its_default():
    tensors = model_and_config()
    edit_config(without=["num_hidden_layers"])
    with pytest.raises(xl.Error, match=r"missing tensor 'model.layers.2."):
        convert(tensors)


def test_a_key_of_an_earlier_release_may_stand_for_a_size(peer):
    tensors = model_and_config("bloom", peer)
    edit_config(without=["hidden_size"], n_embed=128)
    convert(tensors)
    assert peer.torch.equal(peer.logits(peer.loaded("out")), peer.logits(peer.loaded("model")))


def test_what_the_config_does_not_tell_is_settled_by_the_tensors(peer):
    tensors = model_and_config("qwen3_next", peer, num_hidden_layers=4)
    edit_config(without=["layer_types"])
    convert(tensors, dry_run=True)
    with pytest.raises(xl.Error, match=r"missing tensor '.*3.self_attn.k_proj.weight'"):
        convert(without(tensors, "3.self_attn.k_proj"))


def test_a_family_ties_as_transformers_does(peer):
    config = peer.transformers.T5Config(
        vocab_size=96, d_model=32, d_ff=32, num_layers=1, num_heads=2
    )
    peer.transformers.T5ForConditionalGeneration(config).save_pretrained("settings")
    edit_config(without=["tie_word_embeddings"])
    convert(read("settings/model.safetensors"))
    peer.loaded("out", peer.transformers.T5ForConditionalGeneration)


def test_a_classifier_needs_its_own_config():
    tensors = model_and_config(tie_word_embeddings=True)
    with pytest.raises(xl.Error, match=r"no place for 'score.weight'"):
        convert(tensors | {"score.weight": np.ones((3, 128), np.float32)})


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "w4a16"])
def test_codes_need_their_scales_and_their_scheme(scheme):
    model_and_config()
    checkpoint.convert("model", "small", quantize=scheme)
    tensors = dict(xl.load("small"))
    xl.save("whole.safetensors", tensors)
    checkpoint.convert("whole.safetensors", "out/", config="small")
    with pytest.raises(xl.Error, match=r"config.json does not say how|missing tensor"):
        checkpoint.convert("whole.safetensors", "plain/", config="settings")
    xl.save("lacking.safetensors", without(tensors, f"{UP}_scale"))
    with pytest.raises(xl.Error, match="give the whole folder"):
        checkpoint.convert("lacking.safetensors", "other/", config="small")


def test_an_older_config_gets_what_transformers_derives():
    tensors = model_and_config(num_key_value_heads=4)
    edit_config(without=["head_dim", "num_key_value_heads", "attention_bias", "mlp_bias"])
    convert(tensors, dry_run=True)
    name = "model.layers.0.self_attn.k_proj.weight"
    with pytest.raises(xl.Error, match=r"needs \[128,128\]"):
        convert(tensors | {name: tensors[name][:64]})


@pytest.mark.parametrize(
    "misname",
    [
        lambda name: f"policy.{name}",
        lambda name: name.replace("model.", "backbone.net."),
        lambda name: name.replace(".layers.", ".blocks.").replace(".mlp.", ".ffn."),
        lambda name: name.replace("lm_head", "output"),
    ],
)
def test_the_renames_in_a_refusal_work(misname):
    tensors = {misname(name): x for name, x in model_and_config().items()}
    with pytest.raises(xl.Error, match="the names fit with") as refusal:
        convert(tensors)
    words = shlex.split(str(refusal.value).partition("fit with")[2])
    convert(tensors, rename=dict(word.split("=") for word in words[1::2]))
    assert checkpoint.diff("model", "out") == []


def test_no_rename_is_guessed_among_tensors_of_one_size():
    tensors = model_and_config()
    swapped = {n.replace("up_proj", "a").replace("gate_proj", "b"): x for n, x in tensors.items()}
    with pytest.raises(xl.Error, match="missing tensor") as refusal:
        convert(swapped)
    assert "--rename" not in str(refusal.value)


def test_empty_tensors_name_their_cause():
    with pytest.raises(xl.Error, match="ZeRO-3"):
        convert({name: np.empty(0, np.float32) for name in model_and_config()})


def test_a_file_may_have_a_part_and_a_folder_that_is_only_cast_anything():
    tensors = model_and_config()
    convert(tensors, "part.safetensors", only=UP)
    with pytest.raises(xl.Error, match="missing tensor"):
        convert(tensors, only=UP)
    write("model/model.safetensors", without(tensors, UP))
    checkpoint.convert("model", "cast", element_type="bf16")
    checkpoint.split("model", "ranks", ways=2, rules={"*o_proj*": 1})
    checkpoint.merge("ranks", "merged")
    assert checkpoint.diff("model", "merged") == []


def test_experts_are_counted():
    tensors = separated(model_and_config("qwen3_moe"), "qwen3_moe")
    write("model/model.safetensors", without(tensors, ".experts.3."))
    with pytest.raises(xl.Error, match=r"is \[3,128,256\], .* needs \[4,128,256\]"):
        checkpoint.convert("model", "out", experts="stacked")
    more = {name.replace("experts.3", "experts.4"): x for name, x in tensors.items()}
    with pytest.raises(xl.Error, match=r"is loaded into .* needs \[4,"):
        convert(tensors | more)


@pytest.mark.parametrize(("family", "scheme"), [("llama4_text", "w8a16"), ("gpt_oss", "mxfp4")])
def test_a_quantised_model_fits_as_its_plain_one_does(peer, family, scheme):
    model_and_config(family, peer, **{"intermediate_size_mlp": 256} if "4" in family else {})
    checkpoint.convert("model", "small", quantize=scheme)
    checkpoint.convert("small", "out", config="settings")
    with pytest.raises(xl.Error, match=r"missing tensor '.*1.self_attn.q_proj.weight'"):
        checkpoint.convert("small", "other", config="settings", exclude="*1.self_attn.q_proj.w*")


def test_an_unknown_family_is_compared_with_its_own_weights():
    x = np.ones((4, 2), np.float32)
    write_model("settings", {"a": x, "b": x}, model_type="novel")
    convert({"a": 2 * x, "b": x})
    for tensors, message in ({"a": x}, "has a tensor 'b'"), ({"a": x, "b": x.T}, r"is \[2,4\]"):
        with pytest.raises(xl.Error, match=message):
            convert(tensors, "other/")
    Path("settings/model.safetensors").unlink()
    with pytest.raises(xl.Error, match=r"no weights to compare with; --by-names"):
        convert({"a": x}, "other/")
    convert({"a": x}, "other/", by_names=True)


@pytest.mark.filterwarnings("ignore:the config ties")
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_whole_of_a_tied_head_is_compared(is_tied):
    tensors = model_and_config(tie_word_embeddings=True, vocab_size=2000)
    head = tensors["model.embed_tokens.weight"].copy()
    head[-1, -1] += not is_tied
    convert(tensors | {"lm_head.weight": head})
    assert read_config("out")["tie_word_embeddings"] is is_tied


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [("deepseek_v3", "bf16", "bfloat16"), ("gpt_oss", "f16", "float16")],
)
def test_a_cast_spares_what_transformers_loads_in_f32(peer, family, kind, dtype):
    peer.saved("model", family, peer.torch.float32)
    checkpoint.convert("model", "out", element_type=kind)
    dtype = getattr(peer.torch, dtype)
    ours, theirs = (peer.loaded(folder, dtype=dtype).state_dict() for folder in ("out", "model"))
    precise = {name for name, x in theirs.items() if x.dtype == peer.torch.float32}
    assert precise
    assert {name for name, x in read("out/model.safetensors").items() if x.itemsize == 4} == precise
    peer.torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def other_tools_ranks(family, ways, **changes):
    model_and_config(family, **changes)
    checkpoint.split("model", "ours", ways=ways, auto=True)
    write_ranks("ranks", read_ranks("ours"))


def test_a_config_shows_whether_ranks_are_complete():
    other_tools_ranks("llama", 4, num_key_value_heads=4)
    rules = {"*o_proj*": 1, "*down_proj*": 1, "*_proj*": 0, "*embed*": 0, "lm_head*": 0}
    with pytest.raises(xl.Error, match="--ways 4"):
        checkpoint.merge("ranks", "out.safetensors", rules=rules)
    checkpoint.merge("ranks", "out.safetensors", rules=rules, config="settings")
    assert checkpoint.diff("model", "out.safetensors") == []
    Path("ranks/part3.safetensors").unlink()
    for ways in None, 3:
        with pytest.raises(xl.Error, match="is a rank missing"):
            checkpoint.merge("ranks", "out", rules=rules, config="settings", ways=ways)


def test_fused_weights_need_their_segments_and_the_refusal_has_them():
    other_tools_ranks("phi3", 2)
    rules = ["*o_proj*=1", "*down_proj*=1", "*_proj*=0", "*embed*=0", "lm_head*=0"]
    with pytest.raises(xl.Error, match="named like a fused weight") as refusal:
        checkpoint.merge("ranks", "out", rules=rules, config="settings")
    words = shlex.split(re.search("give (.*) if each rank", str(refusal.value))[1])
    checkpoint.merge("ranks", "out", rules=[*words[1::2], *rules], config="settings")
    assert checkpoint.diff("model", "out") == []


@pytest.mark.filterwarnings("ignore:every rank has all of .model.layers...,")
def test_one_shared_kv_head_is_never_cut(peer):
    peer.saved("falcon", "falcon", multi_query=True)
    with pytest.raises(xl.Error, match="would leave rank 1 empty"):
        checkpoint.split("falcon", "ranks", ways=2, rules={"*query_key_value*": 0})
    # Its config calls the heads by names of its own, and its layers have two kinds.
    config = peer.transformers.AutoConfig.for_model(
        "gemma4_text", vocab_size=96, vocab_size_per_layer_input=96, hidden_size=64,
        intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
        head_dim=16, global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True,
    )  # fmt: skip
    peer.transformers.AutoModelForCausalLM.from_config(config).save_pretrained("gemma")
    checkpoint.split("gemma", "ranks", ways=2, auto=True)
    whole, (_, second) = read("gemma/model.safetensors"), read_ranks("ranks")
    sliding, full = (f"model.layers.{layer}.self_attn.k_proj.weight" for layer in (0, 1))
    np.testing.assert_array_equal(second[sliding], whole[sliding][16:])
    np.testing.assert_array_equal(second[full], whole[full])
