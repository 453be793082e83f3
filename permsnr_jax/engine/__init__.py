"""The mesh, the prefix tree, the pooled forward pass and sampling: tokens in, arrays out."""
