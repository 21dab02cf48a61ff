"""The machine runs a computation: its values, its steps, its control flow and its devices."""
