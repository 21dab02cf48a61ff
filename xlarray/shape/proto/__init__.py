"""XLA's protobuf messages."""
