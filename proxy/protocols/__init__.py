"""The other ways to make a call. Each unwraps a request, and hands it to the one gate."""
