"""How an array is divided among numbered devices."""
