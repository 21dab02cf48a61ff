"""A *sink* consumes the values of a node: memory, several outputs, a hash or a comparison."""
