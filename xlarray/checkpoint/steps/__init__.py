"""Functions from a checkpoint to a checkpoint. They check and plan, and read nothing."""
