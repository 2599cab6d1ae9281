"""Tollhouse: the front door of a confidential VM, for AI tools that charge by the call."""
