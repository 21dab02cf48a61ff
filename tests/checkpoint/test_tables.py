"""The generated tables of families, against their generator and against real models."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from xlarray.checkpoint.models import architectures, families
from xlarray.checkpoint.models.fit import Stored, best_fit

from tiny_models import QUIET, torch, transformers

pytestmark = QUIET
ROOT = Path(__file__).parents[2]
# It patches transformers, so it runs in a process of its own.
REGENERATE = """
import json, transformers
from tools.families import __main__ as main, roles
from xlarray.checkpoint.models.families import table
usual = dict.fromkeys(table().linear, "linear") | dict.fromkeys(table().gates, "gate")
rows = {}
for family in "llama", "mixtral", "gpt2", "falcon", "llava", "bert", "gpt_oss":
    models = [roles.build(family, name) for name in roles.classes_by_family()[family]]
    surveys = [roles.survey(model) for model in models]
    rows[family] = roles.family_row(surveys, models[0].base_model_prefix, usual)
traced = main.traced(transformers.MixtralConfig)["rows"]
print(json.dumps([rows, traced]))
"""


def expanded(node):
    if isinstance(node, int):
        return expanded(architectures.table()["modules"][node])
    return {k: expanded(part) for k, part in node.items()} if isinstance(node, dict) else node


@pytest.mark.slow
def test_the_tables_are_what_the_generator_makes():
    done = subprocess.run(
        [sys.executable, "-c", REGENERATE], cwd=ROOT, capture_output=True, text=True, check=True
    )
    rows, traced = json.loads(done.stdout)
    assert families.table().version == transformers.__version__
    assert rows == {family: families.table().rows[family] for family in rows}
    assert traced == {
        name: expanded(architectures.table()["architectures"][name]) for name in traced
    }
    assert "MixtralForCausalLM" in traced


def varied(fields, generator, key=""):
    if isinstance(fields, dict):
        return {name: varied(value, generator, str(name)) for name, value in fields.items()}
    if type(fields) is bool and ("bias" in key or "norm" in key or "tie" in key):
        return generator.random() < 0.5
    if type(fields) is int and ("intermediate" in key or "vocab_size" in key):
        return fields + 128 * generator.randrange(3)
    return min(fields, 16) if type(fields) is int and key.endswith("_experts") else fields


def language_models():
    names = transformers.models.auto.modeling_auto
    found = (
        names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return sorted((names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES | found).items())


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
def test_no_language_models_own_tensors_are_refused(share):
    from transformers.core_model_loading import revert_weight_conversion

    generator, refused, checked, noticed = random.Random(share), {}, 0, 0
    for family, name in language_models()[share::4]:
        try:
            kind = getattr(transformers, name)
            config = kind.config_class.from_dict(varied(kind.config_class().to_dict(), generator))
            with torch.device("meta"):
                model = kind._from_config(config)
            state = {
                k: x for k, x in model.state_dict().items() if k not in model.all_tied_weights_keys
            }
            state = revert_weight_conversion(model, state)
        except Exception:  # transformers cannot build it from its defaults
            continue
        fields = json.loads(model.config.to_json_string()) | {"architectures": [name]}
        tensors = {key: Stored(tuple(x.shape)) for key, x in state.items()}
        if fit := best_fit(fields, tensors):
            if fit.faults:
                refused[family] = fit.describe(fit.faults)
            del tensors[generator.choice(sorted(tensors))]
            checked, noticed = checked + 1, noticed + bool(best_fit(fields, tensors).faults)
    assert refused == {}
    assert noticed > 0.85 * checked > 40
