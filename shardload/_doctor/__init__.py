"""Why GPUs hang or starve: one check per file, and a benchmark on the user's own data."""
