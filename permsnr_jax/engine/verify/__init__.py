"""Whether the devices at hand compute what a CPU does."""
