"""Tables made from a workdir, without a model."""
