"""The child processes that compile and run Wasm guests. The manager imports only `messages`."""
