"""Reading shards, and turning them into loaders. Nothing is imported here, since preprocessing must not load torch."""
