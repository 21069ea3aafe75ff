"""From shards, or any torch data set, to batches on the device."""
