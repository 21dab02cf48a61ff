"""The tables of quantisation schemes: those that are read, and the presets that are written."""

from typing import NamedTuple

from xlarray.checkpoint.schemes.awq import Awq
from xlarray.checkpoint.schemes.bitsandbytes import Bitsandbytes
from xlarray.checkpoint.schemes.compressed_tensors import writing
from xlarray.checkpoint.schemes.compressed_tensors.reading import (
    ByteCodes,
    PackedFp4,
    PackedIntegers,
)
from xlarray.checkpoint.schemes.fp8 import BlockFp8, Fp8
from xlarray.checkpoint.schemes.gpt_oss import GptOss, Mxfp4
from xlarray.checkpoint.schemes.gptq import Gptq
from xlarray.checkpoint.schemes.modelopt import ModelOptFp4, ModelOptFp8
from xlarray.checkpoint.schemes.presets import Preset
from xlarray.checkpoint.schemes.weights import Weight


class Scheme(NamedTuple):
    kinds: tuple[type[Weight], ...]  # of weight. The first that finds one has it.
    side_file: str | None = None  # that declares it, besides or instead of config.json


# By the `quant_method` of a config.
SCHEMES = {
    "fp8": Scheme((Fp8,)),
    "fbgemm_fp8": Scheme((Fp8,)),
    "compressed-tensors": Scheme((PackedFp4, PackedIntegers, ByteCodes)),
    "gptq": Scheme((Gptq,), "quantize_config.json"),
    "awq": Scheme((Awq,), "quant_config.json"),
    "bitsandbytes": Scheme((Bitsandbytes,)),
    "modelopt": Scheme((ModelOptFp4, ModelOptFp8), "hf_quant_config.json"),
    "mxfp4": Scheme((GptOss,)),
}
# Where nothing is declared, names tell enough to keep a weight's parts together.
UNDECLARED = Scheme((Bitsandbytes, Awq, Gptq, PackedFp4, PackedIntegers, GptOss, ModelOptFp4, Fp8))

# By the name that `--quantize` takes.
PRESETS: dict[str, Preset] = {
    preset.name: preset for preset in (BlockFp8(), *writing.PRESETS, Mxfp4())
}
