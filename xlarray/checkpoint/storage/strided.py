"""Tensors that lie in one file, with strides."""

from xlarray.checkpoint.storage.files import MAX_EXPANDED_BYTES, File, check_size
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import FileSource, plain_shape
from xlarray.literal.stored import live_view
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def dense_in(file: File, shape: Shape, start: int) -> FileSource:
    """Return a dense tensor at `start`. The caller has checked that its bytes are in the file."""
    return FileSource(shape.element_type, live_view(shape, shape.dimensions), file, start)


def strided_in(storage: File, element_type: PrimitiveType, view: View) -> FileSource:
    """Return a strided tensor, after checking the offset and non-negative strides a file claims."""
    shape = plain_shape(element_type, view.dimensions)  # which refuses impossible dimensions
    if not view.count:
        return dense_in(storage, Shape(element_type, view.dimensions), 0)
    if (end := view.byte_span.stop) > storage.size:
        raise InvalidValueError(
            f"{shape} with offset {view.offset:,} and strides {list(view.strides)} reaches to "
            f"byte {end:,}, but its storage has {storage.size:,}"
        )
    if (size := -(-view.count * view.stored_bits // 8)) > storage.size:
        check_size(size, MAX_EXPANDED_BYTES, f"written out, the repeated {shape}")
    # The stride of an axis of size 1 may be anything.
    pairs = zip(view.dimensions, view.strides, strict=True)
    strides = tuple(stride if size > 1 else 0 for size, stride in pairs)
    return FileSource(element_type, view._replace(strides=strides), storage)
