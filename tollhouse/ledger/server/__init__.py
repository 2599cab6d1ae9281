"""The accounts API and the account page, which `tollhouse ledger serve` runs."""
