"""Where elements lie: tiles, offsets and padding."""
