"""How a computation runs: its values, its steps, its control flow and its devices."""
