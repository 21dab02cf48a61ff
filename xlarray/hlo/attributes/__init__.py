"""Each attribute is declared here once, with its key in text, its syntax and its proto field.

The table in `opcodes.py` says which of them an opcode has.
"""

from xlarray.hlo.attributes import fields, groups, readers, writers
from xlarray.hlo.attributes.attribute import Attribute, Attributes, Syntax, as_text, enum
from xlarray.shape.sharding.hlo_sharding import read_sharding

_INTEGER = Syntax(readers.integer, str, int)
_INTEGERS: Syntax[tuple[int, ...]] = Syntax(readers.integers, writers.listed, tuple)
_FLAG = Syntax(readers.flag, writers.flag, bool)
_WORD = Syntax(readers.string, str, fields.word)
_STRING = Syntax(readers.string, writers.quoted, str)
_BYTES = as_text(lambda data: writers.quoted(data) if data else None)


def _axes(message: str, keys: str) -> tuple[Attribute[tuple[int, ...]], ...]:
    """Declare optional lists of axes, whose proto fields are named like their keys."""
    return tuple(Attribute(key, _INTEGERS, f"{message}.{key}", ()) for key in keys.split())


def _listed(message: str, keys: str) -> tuple[Attribute[tuple[int, ...]], ...]:
    """Declare lists of axes that XLA's parser requires even when they are empty."""
    return tuple(each._replace(default=None) for each in _axes(message, keys))


def _flags(keys: str, message: str = "") -> tuple[Attribute[bool], ...]:
    return tuple(Attribute(key, _FLAG, f"{message}{key}", False) for key in keys.split())


# Any instruction may have these.
SHARDING = Attribute("sharding", Syntax(read_sharding, str, fields.sharding), "sharding")
METADATA = Attribute(
    "metadata", Syntax(readers.fields, writers.metadata, fields.metadata), "metadata", {}
)
FRONTEND = Attribute(
    "frontend_attributes",
    Syntax(readers.fields, writers.frontend_attributes, fields.frontend_attributes),
    "frontend_attributes",
    {},
)
GENERAL: Attributes = (
    SHARDING,
    FRONTEND,
    Attribute("result_accuracy", as_text(fields.result_accuracy), "result_accuracy"),
    Attribute("statistics", as_text(fields.statistics), "statistics_viz"),
    Attribute("origin", as_text(fields.origin), "original_value"),
    METADATA,
)

# Elementwise operations and data movement.
COMPARE = (
    Attribute("direction", _WORD, "comparison_direction"),
    Attribute("type", _WORD._replace(take=fields.comparison_type), "comparison_type"),
)
REDUCE_PRECISION = tuple(
    Attribute(key, _INTEGER, key) for key in ("exponent_bits", "mantissa_bits")
)
DIMENSIONS = Attribute("dimensions", _INTEGERS, "dimensions")
OPTIONAL_DIMENSIONS = DIMENSIONS._replace(default=())
INFERRED_DIMENSION = Attribute(
    "inferred_dimension", _INTEGER._replace(take=fields.last), "dimensions", -1
)
IOTA_DIMENSION = Attribute("iota_dimension", _INTEGER._replace(take=fields.last), "dimensions")
SLICE = Attribute(
    "slice", Syntax(readers.ranges, writers.ranges, fields.ranges), "slice_dimensions"
)
DYNAMIC_SLICE_SIZES = Attribute("dynamic_slice_sizes", _INTEGERS, "dynamic_slice_sizes")
PADDING = Attribute(
    "padding",
    Syntax(readers.padding, writers.padding, fields.padding),
    "padding_config.dimensions",
    (),
)
PREFETCH_INDEX = Attribute(
    "cross_program_prefetch_index",
    _INTEGER._replace(take=fields.last),
    "cross_program_prefetch_index",
)
REPLICATION = Attribute(
    "parameter_replication", as_text(fields.flags), "parameter_replication.leaves"
)

# Products, reductions and indexing.
_DOT_AXES = "lhs_batch_dims lhs_contracting_dims rhs_batch_dims rhs_contracting_dims"
_ALGORITHMS = enum(
    "unset dot_any_f8_any_f8_f32 dot_any_f8_any_f8_f32_fast_accum dot_f16_f16_f16 dot_f16_f16_f32 "
    "dot_bf16_bf16_bf16 dot_bf16_bf16_f32 dot_bf16_bf16_f32_x3 dot_bf16_bf16_f32_x6 "
    "dot_tf32_tf32_f32 dot_tf32_tf32_f32_x3 dot_f32_f32_f32 dot_f64_f64_f64 dot_bf16_bf16_f32_x9"
)
_PRECISION = (
    Attribute(
        "operand_precision", as_text(fields.precisions), "precision_config.operand_precision"
    ),
    Attribute("algorithm", _ALGORITHMS, "precision_config.algorithm", "unset"),
)
DOT: Attributes = *_axes("dot", _DOT_AXES), *_PRECISION
RAGGED_DOT: Attributes = (
    *_axes("ragged_dot.dot", _DOT_AXES),
    *_axes("ragged_dot", "lhs_ragged_dims rhs_group_dims"),
    *_PRECISION,
)
WINDOW = Attribute(
    "window", Syntax(readers.window, writers.window, fields.window), "window.dimensions", ()
)
DIM_LABELS = Attribute(
    "dim_labels",
    Syntax(readers.convolution_axes, writers.convolution_axes, fields.convolution_axes),
    "convolution_dimension_numbers",
)
CONVOLUTION: Attributes = (
    WINDOW,
    DIM_LABELS,
    *(
        Attribute(key, _INTEGER._replace(take=lambda count: count or 1), key, 1)
        for key in ("feature_group_count", "batch_group_count")
    ),
    Attribute("convolution_kind", enum("unset fprop dgrad wgrad"), "convolution_kind", "unset"),
    *_PRECISION,
)
GATHER: Attributes = (
    *_listed("gather", "offset_dims collapsed_slice_dims start_index_map"),
    *_axes("gather", "operand_batching_dims start_indices_batching_dims"),
    Attribute("index_vector_dim", _INTEGER, "gather.index_vector_dim"),
    Attribute("slice_sizes", _INTEGERS, "gather_slice_sizes"),
    *_flags("indices_are_sorted"),
)
SCATTER: Attributes = (
    *_listed("scatter", "update_window_dims inserted_window_dims scatter_dims_to_operand_dims"),
    *_axes("scatter", "input_batching_dims scatter_indices_batching_dims"),
    Attribute("index_vector_dim", _INTEGER, "scatter.index_vector_dim"),
    *_flags("indices_are_sorted unique_indices"),
)
SORT: Attributes = DIMENSIONS, *_flags("is_stable")
TOP_K: Attributes = (
    Attribute("k", _INTEGER, "k"),
    Attribute("largest", _FLAG, "largest"),
    *_flags("is_stable"),
)
SCAN: Attributes = (
    DIMENSIONS,
    Attribute("num_carries", _INTEGER, "num_carries"),
    *_flags("is_reverse"),
    Attribute("is_associative", enum("unknown true false"), "is_associative", "unknown"),
)
FFT: Attributes = (
    Attribute("fft_type", enum("FFT IFFT RFFT IRFFT"), "fft_type"),
    Attribute("fft_length", _INTEGERS, "fft_length"),
)
CHOLESKY = _flags("lower", "cholesky.")
TRIANGULAR_SOLVE: Attributes = (
    *_flags("left_side lower unit_diagonal", "triangular_solve."),
    Attribute(
        "transpose_a",
        enum("TRANSPOSE_INVALID NO_TRANSPOSE TRANSPOSE ADJOINT"),
        "triangular_solve.transpose_a",
        "TRANSPOSE_INVALID",
    ),
)
BATCH_NORM: Attributes = (
    Attribute("epsilon", as_text("{:.9g}".format), "epsilon"),
    Attribute("feature_index", _INTEGER, "feature_index"),
)

# Random numbers.
DISTRIBUTION = Attribute("distribution", enum("rng_invalid rng_uniform rng_normal"), "distribution")
RNG_ALGORITHM = Attribute(
    "algorithm", enum("rng_default rng_three_fry rng_philox"), "rng_algorithm"
)
DELTA = Attribute("delta", _INTEGER, "delta")

# Tuples and calls.
INDEX = Attribute("index", _INTEGER, "tuple_index")
DOMAIN = Attribute("domain", as_text(fields.domain), "")
OPERAND_ALIASES = Attribute(
    "output_to_operand_aliasing",
    Syntax(readers.aliases, writers.aliases, fields.aliases),
    "output_operand_aliasing",
    (),
)
CALL = _flags("is_composite")
FUSION: Attributes = Attribute("kind", _WORD, "fusion_kind"), OPERAND_ALIASES
ASYNC: Attributes = (
    Attribute(
        "async_execution_thread",
        _STRING._replace(take=lambda name: name or "main"),
        "async_execution_thread",
        "main",
    ),
    OPERAND_ALIASES,
)
LAYOUT_CONSTRAINTS = Attribute(
    "operand_layout_constraints",
    Syntax(readers.shapes, writers.listed, fields.layout_constraints),
    "",
)
CUSTOM_CALL: Attributes = (
    *CONVOLUTION,
    Attribute("padding_type", enum("none PADDING_VALID PADDING_SAME"), "padding_type", "none"),
    Attribute("custom_call_target", _STRING, "custom_call_target"),
    LAYOUT_CONSTRAINTS,
    *_flags("custom_call_has_side_effect"),
    Attribute("literal", as_text(fields.literal), "literal"),
    OPERAND_ALIASES,
    Attribute(
        "schedule",
        enum("SCHEDULE_NONE SCHEDULE_LATEST SCHEDULE_EARLIEST"),
        "custom_call_schedule",
        "SCHEDULE_NONE",
    ),
    Attribute(
        "api_version",
        enum(
            "API_VERSION_ORIGINAL API_VERSION_ORIGINAL API_VERSION_STATUS_RETURNING "
            "API_VERSION_STATUS_RETURNING_UNIFIED API_VERSION_TYPED_FFI"
        ),
        "custom_call_api_version",
        "API_VERSION_ORIGINAL",
    ),
)

# Communication.
CHANNEL_ID = Attribute("channel_id", _INTEGER, "channel_id", 0)
TRANSFER: Attributes = CHANNEL_ID, *_flags("is_host_transfer")
REPLICA_GROUPS = Attribute(
    "replica_groups", Syntax(groups.read, str, groups.from_proto), "", groups.ReplicaGroups()
)
COLLECTIVE: Attributes = (
    CHANNEL_ID,
    REPLICA_GROUPS,
    *_flags("constrain_layout use_global_device_ids"),
)
DYNAMIC_ROOT = _flags("has_dynamic_root")
PAIRS = Attribute(
    "source_target_pairs",
    Syntax(readers.integer_lists, writers.integer_lists, fields.pairs),
    "source_target_pairs",
)
PERMUTE: Attributes = CHANNEL_ID, PAIRS, Attribute("slice_sizes", as_text(fields.slice_sizes), "")
INFEED_CONFIG = Attribute("infeed_config", _BYTES, "infeed_config")
OUTFEED_SHAPE = Attribute(
    "outfeed_shape", Syntax(readers.shape, str, fields.shape), "outfeed_shape"
)
OUTFEED: Attributes = OUTFEED_SHAPE, Attribute("outfeed_config", _BYTES, "outfeed_config")
