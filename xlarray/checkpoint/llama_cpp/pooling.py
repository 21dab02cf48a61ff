"""Translates how a sentence-transformers model pools a text's tokens into one vector."""

from typing import Any

from gguf import Keys, PoolingType

from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.config import GgufModel
from xlarray.checkpoint.models.tokenizers import TokenizerFiles
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES
from xlarray.checkpoint.storage.json_files import json_value, read_json
from xlarray.errors import InvalidValueError
from xlarray.naming import naming
from xlarray.shape.arguments import brief

_MODULES = "modules.json"
# A module's config has the first of these as its `pooling_mode`, or the second as a flag.
_MODES = {
    PoolingType.MEAN: ("mean", "pooling_mode_mean_tokens"),
    PoolingType.CLS: ("cls", "pooling_mode_cls_token"),
    PoolingType.LAST: ("lasttoken", "pooling_mode_lasttoken"),
}
_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def read_pooling(files: TokenizerFiles) -> PoolingType | None:
    folder = files.home(_MODULES)
    if not (folder / _MODULES).exists():
        return None
    with naming(_MODULES):
        modules = json_value((folder / _MODULES).open().read_bytes(0, MAX_HEADER_BYTES), "this")
        if not isinstance(modules, list) or not all(isinstance(one, dict) for one in modules):
            raise InvalidValueError(f"this is a list of modules; got {brief(modules)}")
        kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
        if kinds not in ([*_PATHS], [*_PATHS][:2]):
            raise unsupported(
                f"llama.cpp only pools and normalises; the modules are {brief(kinds)}"
            )
        if (path := modules[1].get("path")) not in list(folder.list()):
            raise InvalidValueError(f"the pooling's folder {brief(path)} is missing")
    settings = read_json((folder / path / "config.json").open())
    flags = {_MODES[PoolingType.MEAN][1]: True} | settings  # a mean is on unless it is turned off
    modes = settings.get("pooling_mode") or [k for k in flags if "pooling_mode_" in k and flags[k]]
    for kind, (mode, flag) in _MODES.items():
        if modes in (mode, [mode], [flag]) and settings.get("include_prompt", True):
            return kind
    raise unsupported(
        f"llama.cpp takes all tokens' mean, the first or the last; {path} has {brief(settings)}"
    )


def pooling_files(model: GgufModel) -> dict[str, Any]:
    """Return the JSON of sentence-transformers' files, by their paths."""
    if (kind := model.scalar(Keys.LLM.POOLING_TYPE, PoolingType.NONE)) == PoolingType.NONE:
        return {}
    if kind not in list(_MODES):
        raise InvalidValueError(f"sentence-transformers has no pooling of the type {brief(kind)}")
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
        for at, (name, path) in enumerate(_PATHS.items())
    ]
    flags = {flag: own == kind for own, (_, flag) in _MODES.items()}
    width = {"word_embedding_dimension": model.count(Keys.LLM.EMBEDDING_LENGTH)}
    return {_MODULES: modules, f"{_PATHS['Pooling']}/config.json": width | flags}
