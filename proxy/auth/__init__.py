"""Who sent a request: tokens, the keys that sign them, and wallets' proofs."""
