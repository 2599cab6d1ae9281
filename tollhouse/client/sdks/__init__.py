"""Puts the client under a stock SDK: what the httpx transports and `tollhouse connect` share."""
