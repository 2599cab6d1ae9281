"""The management API, an aiohttp application in the hub."""
