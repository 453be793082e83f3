"""Files, buckets and Orbax."""
