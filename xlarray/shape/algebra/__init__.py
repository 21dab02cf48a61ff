"""Shapes made from other shapes, and the relations between them."""
