"""Prices and access rules in a Wasm component's WIT."""
