"""Runs the apps. It lives in the hub."""
