"""The nodes that turn values into codes and back, or that need a kernel of their own."""
