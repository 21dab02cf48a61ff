"""What trainers save becomes a model: its names, its rows and its files."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

import llama_cpp
from model_files import contents, read, read_config, write
from tiny_models import QUIET, loaded, logits, saved, torch, transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder"), *QUIET]
peft, tokenizers = pytest.importorskip("peft"), pytest.importorskip("tokenizers")

NATIVE = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(\w)_proj": r"attention.w\1",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe": "feed_forward",
}


def make_base(family="llama", **config):
    saved("base", family, torch.float32, **config)
    return read("base/model.safetensors")


def assert_is_the_base(result):
    assert checkpoint.diff("base", result) == []
    assert sorted(contents(result)) == sorted(contents("base"))


@pytest.mark.parametrize(
    ("start", "layer"),
    [
        ("_orig_mod.", ""),
        ("module._orig_mod.", "._checkpoint_wrapped_module"),
        ("_forward_module.module.module.", "._fsdp_wrapped_module._orig_mod"),
        ("base_model.model.", ""),
    ],
)
def test_the_marks_of_wrappers_are_dropped(start, layer):
    marked = {start + re.sub(r"(\.[0-9])", rf"\1{layer}", n): x for n, x in make_base().items()}
    write("last.safetensors", marked | {"optimizer.state.0.exp_avg": np.ones((2, 2))})
    checkpoint.convert("last.safetensors", "supplied", config="base")
    assert_is_the_base("supplied")

    write("base/model.safetensors", marked)
    checkpoint.convert("base", "cast", element_type="f32")
    assert checkpoint.diff("cast", "supplied") == []
    checkpoint.convert("base", "copy")
    checkpoint.convert("base/model.safetensors", "file.safetensors", element_type="f32")
    assert list(xl.load("copy")) == list(xl.load("file.safetensors")) == list(xl.load("base"))


def test_marks_are_dropped_after_the_users_renaming_but_not_if_that_adds_them():
    write("last.safetensors", {f"state.module.{name}": x for name, x in make_base().items()})
    checkpoint.convert("last.safetensors", "model", config="base", rename={"state.*": "*"})
    assert_is_the_base("model")
    checkpoint.convert("base", "marked", rename={"*": "module._orig_mod.*"})
    assert all(name.startswith("module._orig_mod.") for name in xl.load("marked"))


def natively(tensors, pairs_neighbours):
    found = {}
    for name, x in tensors.items():
        if pairs_neighbours and re.search("[qk]_proj", name):
            x = x.reshape(-1, 2, 16, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        for pattern, native in NATIVE.items():
            name = re.sub(pattern, native, name)
        found[name] = x
    return found


@pytest.mark.parametrize(
    ("family", "config", "pairs_neighbours"),
    [("llama", {"attention_bias": True}, True), ("mixtral", {}, True), ("qwen3", {}, False)],
)
def test_native_names_and_rows_are_translated(family, config, pairs_neighbours):
    tensors = natively(make_base(family, **config), pairs_neighbours)
    write("step/consolidated.safetensors", tensors | {"rope.freqs": np.ones(16)})
    checkpoint.convert("step", "model", config="base")
    assert_is_the_base("model")


def test_native_rows_reach_a_gguf_through_the_users_renaming():
    tensors = make_base(vocab_size=260)
    tokenizer().save_pretrained("base")
    rotated = {name: x for name, x in tensors.items() if "k_proj" in name}
    others = {name: x for name, x in tensors.items() if name not in rotated}
    write("base/last.safetensors", others | natively(rotated, pairs_neighbours=True))
    rename = {"*.attention.wk.*": "model.*.self_attn.k_proj.*"}
    checkpoint.convert("base/last.safetensors", "last.gguf", rename=rename)
    checkpoint.convert("base/model.safetensors", "base.gguf")
    assert Path("last.gguf").read_bytes() == Path("base.gguf").read_bytes()


@pytest.mark.parametrize(
    ("family", "config"), [("cohere", {}), ("llama", {"partial_rotary_factor": 0.5})]
)
def test_native_rows_of_an_unknown_order_are_refused(family, config):
    write("last.safetensors", {n.replace("q_proj", "wq"): x for n, x in make_base(family).items()})
    Path("base/config.json").write_text(json.dumps(read_config("base") | config))
    rename = {"*.wq.*": "*.q_proj.*"}
    with pytest.raises(xl.Error, match="which of its rows are rotated together"):
        checkpoint.convert("last.safetensors", "model", config="base", rename=rename)
    checkpoint.convert("last.safetensors", "renamed.safetensors", rename=rename)
    checkpoint.convert("renamed.safetensors", "model", config="base")
    assert_is_the_base("model")


def touch(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("{}")


def test_what_only_resumes_training_stays_behind():
    make_base()
    touch("base", "scaler.pkl", "scheduler/scheduler_config.json", "trainer_state.json")
    kept = sorted(contents("base"))
    touch("base", "optimizer.pt", "scheduler.bin", "scaler.pt", "rng_state_3.pth", "latest")
    touch("base", "random_states_0.pkl", "global_step5/a.pt", "optimizer_0/__0_0.distcp")
    checkpoint.convert("base", "cast", element_type="bf16")
    assert sorted(contents("cast")) == kept
    checkpoint.convert("base/model.safetensors", "supplied", config="base")
    assert sorted(contents("supplied")) == [name for name in kept if "/" not in name]


@pytest.mark.parametrize("max_size", [None, "1MB"])
def test_a_step_folder_gives_files_that_transformers_finds(max_size):
    model = saved("base", "llama")
    touch("global_step5", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"module": model.state_dict()}, "global_step5/mp_rank_00_model_states.pt")
    checkpoint.convert("global_step5", "model", config="base", max_size=max_size)
    assert torch.equal(logits(loaded("model")), logits(loaded("base")))
    Path("base/model.safetensors").rename("base/last.safetensors")
    checkpoint.convert("base", "own", max_size=max_size)
    assert sorted(contents("own")) == sorted(contents("model"))


def tokenizer(eos="<|end|>", template="base"):
    by_bytes = tokenizers.pre_tokenizers.ByteLevel
    words = [*sorted(by_bytes.alphabet()), "ab"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [("a", "b")])
    )
    inner.pre_tokenizer = by_bytes(add_prefix_space=False)
    inner.add_special_tokens(["<|end|>", eos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=eos, chat_template=template
    )


def tune(family="llama", **settings):
    """Save a base, and an adapter with one more token, which ends a text."""
    make_base(family, vocab_size=258, eos_token_id=257, norm_topk_prob=True)
    tokenizer().save_pretrained("base")
    touch("base", "vocab.json", "added_tokens.json", "special_tokens_map.json")
    touch("base", "additional_chat_templates/tools.jinja")
    model = loaded("base")
    model.resize_token_embeddings(259, mean_resizing=False)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer("<|over|>", template=None).save_pretrained("adapter")
    options = Path("adapter/tokenizer_config.json")
    options.write_text(json.dumps(json.loads(options.read_text()) | {"chat_template": "tuned"}))
    return model


def test_an_adapters_tokenizer_replaces_the_bases_as_a_set():
    tune()
    checkpoint.convert("base", "merged", lora="adapter")
    found = transformers.AutoTokenizer.from_pretrained("merged")
    assert (found.chat_template, found.eos_token_id) == ("tuned", 258)
    assert sorted(contents("merged")) == [
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    ]
    merged = loaded("merged")
    assert (merged.config.eos_token_id, merged.generation_config.eos_token_id) == (258, [258, 257])

    Path("adapter/generation_config.json").write_text('{"eos_token_id": 3}')
    checkpoint.convert("base", "own", lora="adapter")
    assert loaded("own").generation_config.eos_token_id == 3


def test_the_tokenizer_of_the_adapter_with_new_tokens_counts():
    tune()
    peft.get_peft_model(loaded("base"), peft.LoraConfig()).save_pretrained("other")
    tokenizer().save_pretrained("other")
    for at, adapters in enumerate([["adapter", "other"], ["other", "adapter"]]):
        checkpoint.convert("base", f"merged{at}", lora=adapters)
        assert transformers.AutoTokenizer.from_pretrained(f"merged{at}").chat_template == "tuned"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_gguf_is_the_same_whenever_the_adapter_is_merged(family):
    tune(family, trainable_token_indices=[258, 3])
    Path("adapter/generation_config.json").write_text('{"top_k": 7}')
    checkpoint.convert("base", "direct.gguf", lora="adapter")
    checkpoint.convert("base", "merged", lora="adapter")
    checkpoint.convert("merged", "after.gguf", metadata={"general.name": "Base"})
    checkpoint.convert("base", "base.gguf")
    checkpoint.convert("base.gguf", "before.gguf", lora="adapter")
    fields = llama_cpp.read("direct.gguf")[0]
    assert fields["tokenizer.ggml.tokens"][258] == "<|over|>"
    keys = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "general.sampling.top_k"
    assert [fields[key] for key in keys] == ["tuned", 258, 7]
    for other in "after.gguf", "before.gguf":
        assert checkpoint.diff("direct.gguf", other) == []
        bos = {"tokenizer.ggml.bos_token_id": None}  # the tokenizer has none
        assert llama_cpp.read(other)[0] | bos == fields | bos


def test_updated_experts_are_quantised_in_the_same_pass():
    tune("qwen3_moe", trainable_token_indices=[258, 3])
    checkpoint.convert("base", "direct", lora="adapter", quantize="fp8_dynamic")
    checkpoint.convert("base", "merged", lora="adapter")
    checkpoint.convert("merged", "after", quantize="fp8_dynamic")
    assert contents("direct") == contents("after")


def test_an_adapter_in_a_models_folder_is_applied_once():
    model = tune()
    checkpoint.convert("base", "merged", lora="adapter")
    for name, data in contents("adapter").items():
        Path("base", name).write_bytes(data)
    checkpoint.convert("base", "same", lora="base")
    with pytest.warns(RuntimeWarning, match="left out its own 'adapter_model.safetensors'"):
        checkpoint.convert("base", "other", lora="adapter")
    for result in "same", "other":
        assert not list(Path(result).glob("adapter*"))
        torch.testing.assert_close(logits(loaded(result)), logits(model), atol=1e-4, rtol=0)
