"""The one path of a call, from its route to its fee."""
