"""The config file, and the request to load an app."""
