"""The account page's files."""
