"""What is known about models: the role of each tensor, attention heads, and the config's type."""
