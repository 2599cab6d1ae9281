"""The manager that runs inside the enclave."""
