"""The agent: it lends one desktop, and takes it back for its owner."""
