"""Fields, the manifest, and shard files: how a data set lies on disk. No torch here."""
