"""Builds the measured VM image. docs/deployment.md describes it."""
