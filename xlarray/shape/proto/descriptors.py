"""The messages of XLA's xla_data.proto and hlo.proto that we read and write, built without protoc.

They live in a private pool, so they cannot clash with TensorFlow's messages of the same names.
Enums are declared as the integers that they are on the wire.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from xlarray.kernels.formats import Kind
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, format_of

LITERAL_SHAPE, LITERAL_MEMBERS, LITERAL_SIZES = 1, 10, 34


def number_type(element_type: PrimitiveType) -> str | None:
    """Return the protobuf type of a type's field in LiteralProto, or None if that is bytes."""
    form = format_of(element_type).part
    if form.kind is Kind.BOOLEAN:
        return "bool"
    if form.bits < 32:
        return None
    if form.kind is Kind.FLOAT:
        return "float" if form.bits == 32 else "double"
    return f"uint{form.bits}" if form.kind is Kind.UNSIGNED else f"int{form.bits}"


def _literal_fields() -> dict[int, str]:
    fields = {
        LITERAL_SHAPE: "ShapeProto shape",
        LITERAL_MEMBERS: "repeated LiteralProto tuple_literals",
        LITERAL_SIZES: "repeated int32 dynamic_sizes",
    }
    for element_type in ARRAY_TYPES:
        kind = number_type(element_type)
        fields[element_type._proto_field] = (
            f"repeated {kind} {element_type}s" if kind else f"bytes {element_type}s"
        )
    return fields


_MESSAGES = {
    "TileProto": {1: "repeated int64 dimensions"},
    "LayoutProto": {
        1: "repeated int64 minor_to_major",
        6: "repeated TileProto tiles",
        7: "int64 element_size_in_bits",
        8: "int64 memory_space",
        9: "repeated int32 dim_level_types",
        10: "bytes physical_shape",
        11: "int32 index_primitive_type",
        12: "int32 pointer_primitive_type",
        15: "int64 dynamic_shape_metadata_prefix_bytes",
        16: "int64 tail_padding_alignment_in_elements",
        17: "repeated bytes split_configs",
    },
    "ShapeProto": {
        2: "int32 element_type",
        3: "repeated int64 dimensions",
        4: "repeated ShapeProto tuple_shapes",
        5: "LayoutProto layout",
        6: "repeated bool is_dynamic_dimension",
    },
    "ProgramShapeProto": {
        1: "repeated ShapeProto parameters",
        2: "ShapeProto result",
        3: "repeated string parameter_names",
    },
    "OpSharding": {
        1: "int32 type",
        2: "ShapeProto tile_shape",
        3: "repeated int64 tile_assignment_dimensions",
        4: "repeated int64 tile_assignment_devices",
        5: "repeated OpSharding tuple_shardings",
        6: "bool replicate_on_last_tile_dim",
        7: "repeated bytes metadata",
        8: "repeated int32 last_tile_dims",
        9: "repeated int64 iota_reshape_dims",
        10: "repeated int32 iota_transpose_perm",
        11: "bool is_shard_group",
        12: "int64 shard_group_id",
        13: "int32 shard_group_type",
        14: "NamedShardingProto named_sharding",
    },
    "NamedShardingProto": {
        2: "MeshProto mesh",
        3: "repeated DimensionSharding dim_shardings",
        5: "repeated AxisRefProto unreduced_axes",
        7: "repeated AxisRefProto manual_axes",
        8: "int32 reduction_op",
    },
    "DimensionSharding": {1: "repeated AxisRefProto axes"},
    "MeshProto": {
        1: "repeated MeshAxis axes",
        2: "repeated int64 device_ids",
        3: "IotaTransform iota_transform",
    },
    "MeshAxis": {1: "string name", 2: "int64 size"},
    "IotaTransform": {1: "repeated int64 sizes", 2: "repeated int64 order"},
    "AxisRefProto": {1: "int64 axis", 2: "SubAxis part"},
    "SubAxis": {1: "int64 pre_size", 2: "int64 size"},
    "LiteralProto": _literal_fields(),
}


def _all(declaration: str, names: str) -> dict[int, str]:
    """Declare fields of one type, numbered from 1."""
    return {number: f"{declaration} {name}" for number, name in enumerate(names.split(), 1)}


# Of hlo.proto, all that HLO text shows. Literals and shardings stay bytes, for their own readers.
# A field whose absence means something is declared as repeated, which shows whether it is there.
_MESSAGES |= {
    "HloSnapshot": {
        1: "HloProto hlo",
        2: "repeated bytes arguments",
        3: "bytes result",
    },
    "HloUnoptimizedSnapshot": {1: "HloModuleProto hlo_module", 2: "repeated HloInputs partitions"},
    "HloInputs": {1: "repeated bytes arguments"},
    "HloProto": {1: "HloModuleProto hlo_module", 3: "BufferAssignmentProto buffer_assignment"},
    "BufferAssignmentProto": {3: "repeated BufferAllocationProto buffer_allocations"},
    "BufferAllocationProto": {2: "int64 size", 8: "int64 color"},
    # A profile, from xplane.proto, as far as it holds modules.
    "XSpace": {1: "repeated XPlane planes"},
    "XPlane": {
        2: "string name",
        3: "repeated XLine lines",
        4: "repeated EventMetadataEntry event_metadata",
        5: "repeated StatMetadataEntry stat_metadata",
    },
    "XLine": {4: "repeated XEvent events"},
    "XEvent": {4: "repeated XStat stats"},
    "EventMetadataEntry": {2: "XEventMetadata value"},
    "XEventMetadata": {1: "int64 id", 2: "string name", 5: "repeated XStat stats"},
    "StatMetadataEntry": {2: "XStatMetadata value"},
    "XStatMetadata": {1: "int64 id", 2: "string name"},
    "XStat": {
        1: "int64 metadata_id",
        3: "uint64 uint64_value",
        4: "int64 int64_value",
        6: "bytes bytes_value",
    },
    "HloModuleProto": {
        1: "string name",
        3: "repeated HloComputationProto computations",
        4: "ProgramShapeProto host_program_shape",
        6: "int64 entry_computation_id",
        7: "HloScheduleProto schedule",
        8: "HloInputOutputAliasProto input_output_alias",
        12: "repeated bytes spmd_output_sharding",
        14: "repeated bytes spmd_parameters_shardings",
        15: "DeviceAssignmentProto device_assignment",
        17: "StackFrameIndexProto stack_frame_index",
        18: "HloBufferDonorProto buffer_donor",
        19: "FrontendAttributes frontend_attributes",
        22: "repeated bytes payloads",
    },
    "HloComputationProto": {
        1: "string name",
        2: "repeated HloInstructionProto instructions",
        5: "int64 id",
        6: "int64 root_id",
        7: "bool is_fusion_computation",
        8: "string execution_thread",
    },
    "DeviceAssignmentProto": _all("int64", "replica_count computation_count"),
    "HloInstructionProto": {
        1: "string name",
        2: "string opcode",
        3: "ShapeProto shape",
        7: "OpMetadata metadata",
        8: "bytes literal",
        9: "int64 parameter_number",
        11: "string fusion_kind",
        13: "int64 tuple_index",
        14: "repeated int64 dimensions",
        15: "Window window",
        16: "ConvolutionDimensionNumbers convolution_dimension_numbers",
        17: "repeated SliceDimensions slice_dimensions",
        18: "int32 exponent_bits",
        19: "int32 mantissa_bits",
        20: "repeated int64 dynamic_slice_sizes",
        21: "PaddingConfig padding_config",
        22: "bytes outfeed_config",
        23: "int32 distribution",
        24: "float epsilon",
        25: "int64 feature_index",
        26: "int64 channel_id",
        27: "bytes infeed_config",
        28: "string custom_call_target",
        29: "ShapeProto outfeed_shape",
        30: "DotDimensionNumbers dot",
        31: "int32 fft_type",
        32: "repeated int64 fft_length",
        33: "GatherDimensionNumbers gather",
        34: "repeated int64 gather_slice_sizes",
        35: "int64 id",
        36: "repeated int64 operand_ids",
        37: "repeated int64 control_predecessor_ids",
        38: "repeated int64 called_computation_ids",
        40: "repeated bytes sharding",
        43: "bytes backend_config",
        47: "bool is_host_transfer",
        48: "ScatterDimensionNumbers scatter",
        49: "repeated ReplicaGroup replica_groups",
        50: "int64 feature_group_count",
        51: "PrecisionConfig precision_config",
        52: "repeated SourceTarget source_target_pairs",
        54: "repeated bytes domain_entry_sharding",
        55: "repeated bytes domain_exit_sharding",
        56: "bool constrain_layout",
        57: "repeated ShapeProto operand_shapes_with_layout",
        58: "int64 batch_group_count",
        59: "TriangularSolveOptions triangular_solve",
        60: "bool is_stable",
        61: "ParameterReplication parameter_replication",
        62: "CholeskyOptions cholesky",
        63: "string comparison_direction",
        65: "bool custom_call_has_side_effect",
        66: "int64 delta",
        67: "bool indices_are_sorted",
        68: "FrontendAttributes frontend_attributes",
        69: "bool unique_indices",
        70: "int32 rng_algorithm",
        71: "bool use_global_device_ids",
        72: "string comparison_type",
        74: "repeated Alias output_operand_aliasing",
        75: "int32 padding_type",
        76: "int32 custom_call_schedule",
        77: "int32 custom_call_api_version",
        79: "string async_execution_thread",
        80: "repeated int32 cross_program_prefetch_index",
        81: "int64 k",
        82: "StatisticsViz statistics_viz",
        85: "bool largest",
        87: "CollectiveDeviceListProto listed_groups",
        88: "OriginalValueProto original_value",
        89: "bool is_composite",
        90: "RaggedDotDimensionNumbers ragged_dot",
        91: "ResultAccuracy result_accuracy",
        92: "IotaReplicaGroupListProto iota_groups",
        93: "MeshAxesReplicaGroupListProto mesh_groups",
        94: "bool is_reverse",
        95: "int64 num_carries",
        96: "int32 is_associative",
        97: "int32 convolution_kind",
        99: "Payload backend_config_payload",
        100: "bool has_dynamic_root",
    },
    "ReplicaGroup": {1: "repeated int64 replica_ids"},
    "CollectiveDeviceListProto": {1: "repeated ReplicaGroup replica_groups"},
    "IotaReplicaGroupListProto": {
        **_all("int64", "count size"),
        3: "repeated int64 sizes",
        4: "repeated int32 order",
    },
    "MeshAxesReplicaGroupListProto": {1: "MeshProto mesh", 2: "repeated AxisRefProto axes"},
    "SourceTarget": _all("int64", "source target"),
    "FrontendAttributes": {1: "repeated MapEntry entries"},
    "MapEntry": _all("string", "key value"),
    "PrecisionConfig": {1: "repeated int32 operand_precision", 2: "int32 algorithm"},
    "TriangularSolveOptions": {
        **_all("bool", "left_side lower unit_diagonal"),
        4: "int32 transpose_a",
    },
    "CholeskyOptions": {1: "bool lower"},
    "ParameterReplication": {1: "repeated bool leaves"},
    "ResultAccuracy": {1: "int32 mode", 2: "Tolerance tolerance"},
    "Tolerance": {**_all("double", "atol rtol"), 3: "int64 ulps"},
    "StatisticsViz": {1: "int64 index", 2: "repeated Statistic statistics"},
    "Statistic": {1: "string name", 2: "double value"},
    "OriginalValueProto": {1: "repeated OriginalElement elements", 2: "bool is_synthetic_call"},
    "OriginalElement": {1: "repeated int64 path", 2: "OriginalArray array"},
    "OriginalArray": {1: "string name", 2: "repeated int64 path"},
    "HloScheduleProto": {1: "repeated SequencesEntry sequences"},
    "SequencesEntry": {1: "int64 computation_id", 2: "InstructionSequence sequence"},
    "InstructionSequence": {1: "repeated int64 instruction_ids"},
    "HloInputOutputAliasProto": {1: "repeated Alias entries"},
    # Both AliasEntryProto and OutputOperandAliasing, which has no kind.
    "Alias": {
        1: "repeated int64 result_path",
        2: "int64 number",
        3: "repeated int64 path",
        4: "int32 kind",
    },
    "HloBufferDonorProto": {1: "repeated BufferDonorEntryProto entries"},
    "BufferDonorEntryProto": {1: "int64 number", 2: "repeated int64 path"},
    # One of the two is set, and repeated fields tell which.
    "Payload": {1: "repeated bytes value", 2: "repeated int64 id"},
    "OpMetadata": {
        **_all("string", "op_type op_name source_file"),
        4: "int32 source_line",
        12: "string deduplicated_name",
        15: "int32 stack_frame_id",
        16: "string scheduling_name",
        17: "int32 source_end_line",
        18: "int32 source_column",
        19: "int32 source_end_column",
    },
    "StackFrameIndexProto": {
        **_all("repeated string", "file_names function_names"),
        3: "repeated FileLocation file_locations",
        4: "repeated StackFrame stack_frames",
    },
    "FileLocation": _all("int32", "file_name_id function_name_id line column end_line end_column"),
    "StackFrame": _all("int32", "file_location_id parent_frame_id"),
    "SliceDimensions": _all("int64", "start limit stride"),
    "PaddingConfig": {1: "repeated PaddingConfigDimension dimensions"},
    "PaddingConfigDimension": _all("int64", "low high interior"),
    "Window": {1: "repeated WindowDimension dimensions"},
    "WindowDimension": _all("int64", "size stride low high rhs_dilate lhs_dilate rhs_reversal"),
    "ConvolutionDimensionNumbers": {
        3: "int64 kernel_i",
        4: "int64 kernel_o",
        6: "repeated int64 kernel_spatial",
        7: "int64 input_b",
        8: "int64 input_f",
        9: "int64 output_b",
        10: "int64 output_f",
        11: "repeated int64 input_spatial",
        12: "repeated int64 output_spatial",
    },
    # These fields have the names that HLO text gives them.
    "DotDimensionNumbers": _all(
        "repeated int64", "lhs_contracting_dims rhs_contracting_dims lhs_batch_dims rhs_batch_dims"
    ),
    "RaggedDotDimensionNumbers": {
        1: "DotDimensionNumbers dot",
        2: "repeated int64 lhs_ragged_dims",
        3: "repeated int64 rhs_group_dims",
    },
    "GatherDimensionNumbers": {
        **_all("repeated int64", "offset_dims collapsed_slice_dims start_index_map"),
        4: "int64 index_vector_dim",
        5: "repeated int64 operand_batching_dims",
        6: "repeated int64 start_indices_batching_dims",
    },
    "ScatterDimensionNumbers": {
        1: "repeated int64 update_window_dims",
        2: "repeated int64 inserted_window_dims",
        3: "repeated int64 scatter_dims_to_operand_dims",
        4: "int64 index_vector_dim",
        5: "repeated int64 input_batching_dims",
        6: "repeated int64 scatter_indices_batching_dims",
    },
}


def _build() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="xla_data.proto", package="xla", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in sorted(fields.items()):
            *repeated, kind, name = declaration.split()
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".xla.{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"xla.{name}"))
        for name in _MESSAGES
    }


MESSAGES = _build()
