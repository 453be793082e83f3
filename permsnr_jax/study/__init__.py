"""The stages of a run, and the hosts that share it."""
