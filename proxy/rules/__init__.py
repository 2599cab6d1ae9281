"""Who may call, and what a finished call costs. No I/O."""
