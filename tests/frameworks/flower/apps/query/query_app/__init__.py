"""Statistics of the nodes' data, with no model."""
