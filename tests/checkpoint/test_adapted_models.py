"""Each kind of adapter, on a whole model, against NumPy. In slow runs peft confirms NumPy."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.models.architectures import Architecture, architecture_for

from gguf_models import write_family, write_json
from model_files import read, read_config, write, write_model
from torch_files import save_torch

pytestmark = pytest.mark.usefixtures("in_empty_folder")

EMBEDDING, HEAD, LAYER = "model.embed_tokens", "lm_head", "model.layers.0"
QUERY, VALUE, UP = f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.v_proj", f"{LAYER}.mlp.up_proj"
TOKENS, PARAMETERS = "trainable_token_indices", "target_parameters"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
SIZES = {
    "vocab_size": 24, "hidden_size": 16, "intermediate_size": 12, "moe_intermediate_size": 12,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8,
    "num_local_experts": 3, "num_experts_per_tok": 2, "max_position_embeddings": 32,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "mlp_only_layers": [], "decoder_sparse_step": 1, "moe_layers": [0],
}  # fmt: skip


class Training:
    """Hold a base model, an adapter as peft saves it, and the weights that merging must give."""

    def __init__(self, rng, family="llama", is_tied=False, **config):
        self.rng, self.tensors = rng, {}
        self.config = {"model_type": family, "tie_word_embeddings": is_tied, **SIZES, **config}
        self.settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": []}
        model = architecture_for(self.config, "AutoModelForCausalLM")
        sizes = Architecture(model, self.config, [f"{LAYER}.x", "transformer.h.0.x"]).parameters
        self.base = {name: self.drawn(*sizes[name]) for name in sorted(sizes)}
        if is_tied:
            self.base.pop(f"{HEAD}.weight", None)
        self.expected = dict(self.base)

    def drawn(self, *sizes):
        return self.rng.standard_normal(sizes, np.float32) / 4

    def lora(self, module, rank=2, scale=3, inputs_first=False):
        weight = self.expected[f"{module}.weight"]
        is_embedding = module == EMBEDDING
        weight = weight.T if inputs_first or is_embedding else weight
        a, b = self.drawn(rank, weight.shape[1]), self.drawn(len(weight), rank)
        name = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        self.tensors |= {f"{module}.{name.format('A')}": a, f"{module}.{name.format('B')}": b}
        self.settings["target_modules"].append(module)
        weight = weight + scale * b @ a
        if self.settings.get("use_dora"):
            lengths = self.tensors[f"{module}.lora_magnitude_vector"] = 1 + self.drawn(len(b))
            weight *= (lengths / np.linalg.norm(weight, axis=1))[:, None]
        self.expected[f"{module}.weight"] = weight.T if inputs_first or is_embedding else weight

    def experts(self, module, parameters, a_spans_last_axis=True):
        """Adapt stacks in their declared order. peft wraps the module once more for each."""
        self.settings[PARAMETERS] = [f"experts.{name}" for name in reversed(parameters)]
        for depth, name in enumerate(reversed(parameters)):
            stack = self.expected[f"{module}.{name}"]
            count, rows, columns = (stack if a_spans_last_axis else stack.swapaxes(1, 2)).shape
            a, b = self.drawn(count * 2, columns), self.drawn(rows, 2 * count)
            wrapper = module + ".base_layer" * depth
            self.tensors |= {f"{wrapper}.lora_A.weight": a, f"{wrapper}.lora_B.weight": b}
            change = np.stack([b[:, at::count] @ a[2 * at : 2 * at + 2] for at in range(count)])
            change = change if a_spans_last_axis else change.swapaxes(1, 2)
            self.expected[f"{module}.{name}"] = stack + 3 * change

    def tokens(self, module, indices):
        table = self.expected[f"{module}.weight"]
        table = np.pad(table, [(0, max(0, max(indices) + 1 - len(table))), (0, 0)])
        table[indices] = rows = self.drawn(len(indices), table.shape[1])
        self.tensors[f"{module}.token_adapter.trainable_tokens_delta"] = rows
        self.expected[f"{module}.weight"] = table

    def replace(self, name, *sizes):
        self.tensors[name] = self.expected[name] = self.drawn(*sizes or self.expected[name].shape)

    def untie(self):
        self.expected[f"{HEAD}.weight"] = self.base[f"{EMBEDDING}.weight"]

    def store_as(self, form):
        self.base, self.expected = form(self.base), form(self.expected)

    def write_adapter(self, folder="adapter"):
        tensors = {f"base_model.model.{name}": x for name, x in self.tensors.items()}
        write(Path(folder, "adapter_model.safetensors"), tensors)
        write_json(folder, adapter_config=self.settings)

    def write(self):
        write_model("base", self.base, **self.config)
        self.write_adapter()

    @property
    def expected_config(self):
        config = dict(self.config)
        if f"{HEAD}.weight" in self.expected:
            config["tie_word_embeddings"] = False
        if f"{EMBEDDING}.weight" in self.expected:
            config["vocab_size"] = len(self.expected[f"{EMBEDDING}.weight"])
        return config


def assert_weights(folder, expected):
    found = read(Path(folder, "model.safetensors"))
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, atol=1e-5, err_msg=name)


def assert_merges(training):
    training.write()
    unties = training.expected.keys() != training.base.keys()
    with pytest.warns(RuntimeWarning, match="was tied") if unties else contextlib.nullcontext():
        checkpoint.convert("base", "merged", lora="adapter")
    assert_weights("merged", training.expected)
    assert read_config("merged") == training.expected_config


def assert_peft_agrees(training):
    from tiny_models import loaded, logits

    peft = pytest.importorskip("peft")
    training.write()
    write_model("expected", training.expected, **training.expected_config)
    base = loaded("base")
    base.resize_token_embeddings(training.expected_config["vocab_size"], mean_resizing=False)
    model = peft.PeftModel.from_pretrained(base, "adapter")
    np.testing.assert_allclose(logits(model).detach(), logits(loaded("expected")), atol=1e-5)


OF_PEERS = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(params=["xlarray", pytest.param("peft", marks=OF_PEERS)])
def check(request):
    return assert_merges if request.param == "xlarray" else assert_peft_agrees


def test_the_first_pattern_that_matches_gives_the_rank_and_alpha(rng, check):
    training = Training(rng)
    training.settings |= {
        "use_rslora": True,
        "rank_pattern": {r"0\..*v_proj": 4, "v_proj": 1},
        "alpha_pattern": {"proj": 50, "up_proj": 1},  # a pattern matches whole words
    }
    training.lora(QUERY, scale=6 / 2**0.5)
    training.lora(VALUE, rank=4, scale=6 / 2)
    training.lora(UP, scale=1 / 2**0.5)
    check(training)


def test_a_bias_is_scaled_like_its_update(rng, check):
    training = Training(rng, attention_bias=True)
    training.settings["lora_bias"] = True
    training.lora(VALUE)
    change = training.tensors[f"{VALUE}.lora_B.bias"] = training.drawn(8)
    training.expected[f"{VALUE}.bias"] = training.base[f"{VALUE}.bias"] + 3 * change
    check(training)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_embedding_has_its_inputs_first(rng, check, use_dora):
    training = Training(rng)
    training.settings["use_dora"] = use_dora
    for module in EMBEDDING, UP, HEAD:
        training.lora(module)
    check(training)


@pytest.mark.parametrize("use_dora", [False, True])
def test_the_family_tells_which_weights_have_inputs_first(rng, check, use_dora):
    training = Training(rng, "gpt2", is_tied=True)
    training.settings |= {"use_dora": use_dora, "fan_in_fan_out": False}
    for module in "attn.c_attn", "attn.c_proj":  # the second is square
        training.lora(f"transformer.h.0.{module}", inputs_first=True)
    check(training)


@pytest.mark.usefixtures("without_advice")
@pytest.mark.parametrize("inputs_first", [False, True])
def test_fan_in_fan_out_tells_for_an_unknown_family(rng, inputs_first):
    training = Training(rng)
    training.config["model_type"] = "unheard_of"
    training.settings["fan_in_fan_out"] = inputs_first
    training.lora(QUERY, inputs_first=inputs_first)
    training.write()
    checkpoint.convert("base", "merged", lora="adapter", by_names=True)
    assert_weights("merged", training.expected)


@pytest.mark.parametrize("module", [EMBEDDING, HEAD])
def test_an_update_of_one_tied_module_leaves_the_other(rng, check, module):
    training = Training(rng, is_tied=True)
    training.untie()
    training.lora(module)
    check(training)


def test_saved_modules_replace_the_models_own(rng, check):
    training = Training(rng, is_tied=True)
    training.settings["modules_to_save"] = [HEAD, "input_layernorm"]
    training.untie()
    training.lora(UP)
    training.replace(f"{HEAD}.weight")
    training.replace(f"{LAYER}.input_layernorm.weight")
    check(training)


def test_equal_saved_modules_stay_tied_if_the_adapter_says_so(rng, check):
    training = Training(rng, is_tied=True)
    training.settings |= {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    training.lora(UP)
    training.replace(f"{EMBEDDING}.weight")
    training.tensors[f"{HEAD}.weight"] = training.tensors[f"{EMBEDDING}.weight"]
    check(training)


@pytest.mark.parametrize("size", [23, 27])
def test_saved_embeddings_set_the_number_of_tokens_and_take_their_updates(rng, check, size):
    training = Training(rng)
    for module in EMBEDDING, HEAD:
        training.replace(f"{module}.weight", size, 16)
    training.tensors[f"{HEAD}.base_layer.weight"] = training.tensors.pop(f"{HEAD}.weight")
    training.lora(HEAD)
    check(training)


@pytest.mark.parametrize(
    ("is_tied", "indices"), [(False, [7, 4, 5, 23, 0, 3, 8]), (True, [7, 4]), (True, [25, 9, 24])]
)
def test_trained_tokens_replace_or_add_their_rows(rng, check, is_tied, indices):
    training = Training(rng, is_tied=is_tied)
    training.settings[TOKENS] = indices
    training.lora(UP)
    training.tokens(EMBEDDING, indices)
    check(training)


def test_a_tied_head_with_other_trained_tokens_has_only_those(rng, check):
    training = Training(rng, is_tied=True)
    training.settings[TOKENS] = {"embed_tokens": [7, 4], HEAD: [5]}
    training.untie()
    training.lora(UP)
    training.tokens(EMBEDDING, [7, 4])
    training.tokens(HEAD, [5])
    check(training)


@pytest.mark.parametrize(
    ("is_tied", "indices", "message"),
    [(True, [25], "lacks rows"), (False, [24, 25], "no such rows .*lm_head")],
)
def test_added_tokens_need_all_their_rows(rng, is_tied, indices, message):
    training = Training(rng, is_tied=is_tied)
    training.settings[TOKENS] = indices
    training.tokens(EMBEDDING, indices)
    with pytest.raises(xl.Error, match=message):
        assert_merges(training)


def as_mixtral(weights):
    weights = {name.replace(".mlp.", ".block_sparse_moe."): x for name, x in weights.items()}
    module = f"{LAYER}.block_sparse_moe.experts"
    gate, up = np.split(weights.pop(f"{module}.gate_up_proj"), 2, axis=1)
    stacks = {"w1": gate, "w3": up, "w2": weights.pop(f"{module}.down_proj")}
    for part, stack in stacks.items():
        weights |= {f"{module}.{at}.{part}.weight": x for at, x in enumerate(stack)}
    return weights


def as_granite(weights):
    names = {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    }
    for loaded, stored in names.items():
        weights = {name.replace(loaded, stored): x for name, x in weights.items()}
    return weights


# The module of experts, whether lora_A spans the last axis of a loaded stack, and the files' form.
EXPERTS = {
    "qwen3_moe": ("mlp.experts", True, dict),
    "mixtral": ("mlp.experts", True, as_mixtral),
    "granitemoe": ("block_sparse_moe.experts", True, as_granite),
    "gpt_oss": ("mlp.experts", False, dict),
    "llama4_text": ("feed_forward.experts", True, dict),
}


@pytest.mark.parametrize("is_square", [False, True])
@pytest.mark.parametrize("family", EXPERTS)
def test_each_expert_gains_its_own_update(rng, check, family, is_square):
    module, a_spans_last_axis, form = EXPERTS[family]
    inner = 16 if is_square else 12
    training = Training(rng, family, intermediate_size=inner, moe_intermediate_size=inner)
    training.settings["peft_version"] = "0.19.1"
    parameters = ["down_proj"] if is_square else ["gate_up_proj", "down_proj"]
    training.experts(f"{LAYER}.{module}", parameters, a_spans_last_axis)
    training.store_as(form)
    check(training)


@pytest.mark.parametrize(
    ("family", "release", "inner", "a_spans_last_axis"),
    [
        ("mixtral", "0.18.1", 16, False),
        ("gpt_oss", "0.18.1", 16, False),
        ("gpt_oss", "0.19.0", 16, True),
        ("mixtral", "0.19.1", 12, False),
    ],
)
def test_the_shapes_or_else_the_release_tell_how_an_experts_update_lies(
    rng, family, release, inner, a_spans_last_axis
):
    training = Training(rng, family, intermediate_size=inner)
    training.settings["peft_version"] = release
    training.experts(f"{LAYER}.mlp.experts", ["down_proj"], a_spans_last_axis)
    training.store_as(EXPERTS[family][2])
    assert_merges(training)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_version": None}, "are square"),
        ({PARAMETERS: STACKS}, "has 1 updates, but the model has 2"),
        ({PARAMETERS: STACKS[:1]}, "3 experts of 32 outputs"),
        ({PARAMETERS: "down_proj"}, "a list of names"),
        ({"r": 4}, "has rank 2"),
    ],
)
def test_an_update_of_experts_that_is_in_doubt_is_refused(rng, changes, message):
    training = Training(rng, "mixtral", intermediate_size=16)
    training.experts(f"{LAYER}.mlp.experts", ["down_proj"])
    training.store_as(as_mixtral)
    training.settings |= {"peft_version": "0.19.1"} | changes
    with pytest.raises(xl.Error, match=message):
        assert_merges(training)


@pytest.mark.usefixtures("without_advice")
@pytest.mark.parametrize(("target", "use_dora"), [("merged.gguf", False), ("merged/", True)])
def test_an_adapter_of_granite_4_merges_into_its_gguf(rng, target, use_dora):
    training = Training(rng)
    weights = write_family("granitemoehybrid")
    training.expected = {name: x.astype(np.float32) for name, x in weights.items()}
    training.settings["use_dora"] = use_dora
    for module in "input_linear", "output_linear":
        training.lora(f"{LAYER}.shared_mlp.{module}")
    training.write_adapter()
    checkpoint.convert("model", "base.gguf", element_type="f32")
    checkpoint.convert("base.gguf", target, lora="adapter")
    stem = "blk.0.ffn_{}.weight" if target.endswith("gguf") else LAYER + ".mlp.{}_proj.weight"
    gate, up = np.split(training.expected[f"{LAYER}.shared_mlp.input_linear.weight"], 2)
    down, found = training.expected[f"{LAYER}.shared_mlp.output_linear.weight"], xl.load(target)
    for part, x in {"gate": gate, "up": up, "down": down}.items():
        np.testing.assert_allclose(np.asarray(found[stem.format(part)]), x, atol=1e-5)


STEP = "run/global_step5"


def state_of(training):
    """Give the state dict of peft's model, for an update of UP and a saved last norm."""
    state, trained = dict(training.base), training.tensors
    state[f"{UP}.base_layer.weight"] = state.pop(f"{UP}.weight")
    state["model.norm.original_module.weight"] = state.pop("model.norm.weight")
    state["model.norm.modules_to_save.default.weight"] = trained["model.norm.weight"]
    for factor in f"{UP}.lora_A", f"{UP}.lora_B":
        state[f"{factor}.default.weight"] = trained[f"{factor}.weight"]
    return {f"base_model.model.{name}": x for name, x in state.items()}


@pytest.fixture
def trained(rng):
    """Save a state with an adapter inside, and that adapter on its own."""
    training = Training(rng)
    training.settings["modules_to_save"] = ["model.norm"]
    training.lora(UP)
    training.replace("model.norm.weight")
    training.write()
    Path("run").mkdir()
    save_torch(f"{STEP}/state.pt", state_of(training))
    return training


@pytest.mark.parametrize("place", ["run", f"{STEP}/lora_adapter", "given"])
def test_the_settings_of_an_adapter_inside_are_found(trained, place):
    Path(place).mkdir(exist_ok=True)
    shutil.copy("adapter/adapter_config.json", place)
    checkpoint.convert(STEP, "merged", config="base", lora=place if place == "given" else ())
    assert_weights("merged", trained.expected)
    assert not list(Path("merged").rglob("*adapter*"))


def test_the_advice_for_an_adapter_inside_works(trained):
    globs = "*.lora_*", "*.modules_to_save.*"
    with pytest.raises(xl.Error, match="--lora FOLDER") as refusal:
        checkpoint.convert(STEP, "merged", config="base")
    assert all(f"--except '{glob}'" in str(refusal.value) for glob in globs)
    checkpoint.convert(STEP, "merged", config="base", lora="adapter")
    assert_weights("merged", trained.expected)
    checkpoint.convert(STEP, "plain", config="base", exclude=globs)
    assert_weights("plain", trained.base)


def test_another_adapter_does_not_stand_in_for_the_one_inside(trained):
    trained.tensors, trained.settings["modules_to_save"] = {}, None
    trained.lora(UP)
    trained.write_adapter("other")
    with pytest.raises(xl.Error, match="another adapter inside"):
        checkpoint.convert(STEP, "merged", config="base", lora="other")
    checkpoint.convert(STEP, "merged", config="base", lora=["other", "adapter"])
    assert_weights("merged", trained.expected)


def test_one_of_several_adapters_inside_must_be_chosen(trained):
    state = state_of(trained)
    state |= {name.replace(".default.", ".ref."): -x for name, x in state.items() if "_A." in name}
    save_torch("state.pt", state)
    with pytest.raises(xl.Error, match=r"--except '\*.ref\*'"):
        checkpoint.convert("state.pt", "merged", config="base", lora="adapter")
    checkpoint.convert("state.pt", "merged", config="base", lora="adapter", exclude="*.ref*")
    assert_weights("merged", trained.expected)


def test_an_adapter_is_not_made_a_model_by_a_config(trained):
    with pytest.raises(xl.Error, match="convert BASE DST --lora ADAPTER"):
        checkpoint.convert("adapter", "merged", config="base")
