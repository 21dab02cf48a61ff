"""Reading shapes from text, and explaining them in words."""
