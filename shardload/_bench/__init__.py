"""`shardload bench`: our loader beside torch's, on the user's own data."""
