"""The subcommands of `tollhouse`, one module each."""
