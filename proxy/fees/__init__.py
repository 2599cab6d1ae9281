"""The fee store, and what is stored with it: idempotency keys, receipts and blocked payers."""
