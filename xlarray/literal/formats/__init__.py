"""A literal to and from XLA's text and LiteralProto."""
