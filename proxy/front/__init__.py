"""A worker's first look at a request: which app, protocol or route of ours it is for."""
