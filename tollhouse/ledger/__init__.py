"""Settlement: pulls fees from managers and turns them into credit."""
