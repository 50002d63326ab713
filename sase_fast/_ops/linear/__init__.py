"""A linear layer with its activation and dropout, in one kernel."""
