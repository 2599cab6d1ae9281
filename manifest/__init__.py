"""What an app declares: its label, prices, access rules and routes. No network."""
